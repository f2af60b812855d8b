"""Attention, the fused encoder layers and the recurrent cells."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.support import assert_matches_cpu, counting, sample


def attention_matches_formula(*inputs, **options):
    def run(device):
        leaves = [x.detach().to(device).requires_grad_() for x in inputs]
        if device == "cpu":
            with sdpa_kernel(SDPBackend.MATH):
                y = F.scaled_dot_product_attention(*leaves, **options)
        else:
            y = F.scaled_dot_product_attention(*leaves, **options)
            assert "Overrideable" in y.grad_fn.name()
        grads = torch.autograd.grad(y, leaves, sample(*y.shape, seed=9).to(device))
        return [x.contiguous() for x in (y, *grads)]

    assert_matches_cpu(run)


def test_grouped_causal_heads():
    q, k, v = sample(2, 6, 5, 4), sample(2, 2, 7, 4, seed=1), sample(2, 2, 7, 3, seed=2)
    attention_matches_formula(q, k, v, is_causal=True, enable_gqa=True, scale=0.3)


@pytest.mark.parametrize("hidden", [-torch.inf, torch.finfo(torch.float32).min])
def test_a_learnt_mask_with_a_row_hidden_throughout(hidden):
    mask = sample(1, 3, 5, 5, seed=3)
    mask[:, :, 1] = hidden
    attention_matches_formula(*(sample(2, 3, 5, 4, seed=seed) for seed in range(3)), mask)


def test_dropout_is_the_same_in_the_backward():
    torch.manual_seed(0)
    q = torch.zeros(1, 2, 64, 4, device="tpu")
    v = torch.eye(64).repeat(1, 2, 1, 1).to("tpu").requires_grad_()
    weights = F.scaled_dot_product_attention(q, q, v, dropout_p=0.25)
    weights.backward(v.detach())
    assert (weights == 0).float().mean().item() == pytest.approx(0.25, abs=0.02)
    assert weights.max().item() == pytest.approx(1 / 64 / 0.75)
    torch.testing.assert_close(v.grad.cpu(), weights.detach().mT.cpu())


def test_a_new_scale_or_dropout_rate_compiles_nothing():
    x = sample(1, 2, 3, 4).to("tpu")
    F.scaled_dot_product_attention(x, x, x, dropout_p=0.1, scale=0.5).cpu()
    with counting() as counts:
        F.scaled_dot_product_attention(x, x, x, dropout_p=0.2, scale=0.7).cpu()
    assert counts["programs"] == 0


@pytest.mark.parametrize(("norm_first", "activation"), [(False, "relu"), (True, "gelu")])
@torch.no_grad()
def test_encoder_inference_on_a_padded_batch(norm_first, activation):
    torch.manual_seed(0)
    options = dict(activation=activation, norm_first=norm_first, batch_first=True)
    layer = nn.TransformerEncoderLayer(8, 2, 16, **options)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=not norm_first).eval()
    x, padding = sample(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])

    def run(device):
        model = copy.deepcopy(encoder).to(device)
        return model(x.to(device), src_key_padding_mask=padding.to(device))[:, :3]

    assert_matches_cpu(run)


@pytest.mark.parametrize("average", [False, True])
@torch.no_grad()
def test_multi_head_inference_returns_weights(average):
    torch.manual_seed(0)
    layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()

    def run(device):
        x, future = sample(2, 5, 8).to(device), torch.ones(5, 5).triu(1).bool().to(device)
        model = copy.deepcopy(layer).to(device)
        qkv = torch._transform_bias_rescale_qkv(x.repeat(1, 1, 3), sample(24).to(device), 2)
        return *model(x, x, x, attn_mask=future, average_attn_weights=average), *qkv

    assert_matches_cpu(run)


@pytest.mark.parametrize(("kind", "bias"), [(nn.LSTM, True), (nn.GRU, True), (nn.GRU, False)])
def test_packed_sequences(kind, bias):
    torch.manual_seed(0)
    layer = kind(3, 4, bias=bias, bidirectional=True)

    def run(device):
        model, x = copy.deepcopy(layer).to(device), sample(3, 3, 3).to(device).requires_grad_()
        packed, _ = model(pack_padded_sequence(x, [2, 3, 1], enforce_sorted=False))
        y, _ = pad_packed_sequence(packed)
        return y, *torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    assert_matches_cpu(run)
