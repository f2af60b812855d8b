"""Attention over long sequences: in blocks, and on a TPU by a Pallas kernel."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, assert_close, counting, live_bytes, run_for_json, sample
from torch_pjrt._kernels import flash_attention


def attend(device, queries, keys, bias=None, **options):
    shapes = [(1, 2, queries, 8), (1, 1, keys, 8), (1, 1, keys, 4)]
    leaves = [sample(*shape, seed=i).to(device).requires_grad_() for i, shape in enumerate(shapes)]
    mask = None if bias is None else bias.detach().to(device).requires_grad_(bias.requires_grad)
    out = F.scaled_dot_product_attention(*leaves, mask, enable_gqa=True, **options)
    leaves += [mask] if mask is not None and mask.requires_grad else []
    return out, *torch.autograd.grad(out, leaves, sample(*out.shape).to(device))


def some_rows_hidden(fill):
    bias = sample(2100, 2300)
    bias[5], bias[:, 1000:2100] = fill, fill
    return bias


@pytest.mark.parametrize(
    ("queries", "keys", "options"),
    [
        (2560, 2048, {}),
        (2100, 2300, {"is_causal": True, "scale": 0.7}),
        (100, 43000, {}),
        (2100, 2300, {"bias": sample(1, 1, 1, 2300) > 0}),
        (2100, 2300, {"bias": some_rows_hidden(-torch.inf).requires_grad_()}),
        (2100, 2300, {"bias": sample(2, 1, 2300).requires_grad_()}),
    ],
    ids=["plain", "causal", "few queries", "key mask", "full bias", "broadcast bias"],
)
def test_blocks_match_the_cpu(queries, keys, options):
    found, expected = (attend(device, queries, keys, **options) for device in (DEVICE, "cpu"))
    assert_close(found, expected, atol=1e-4)


def test_lengths_that_vary_share_a_program():
    def compare(length):
        found, expected = (attend(d, length, length, is_causal=True) for d in (DEVICE, "cpu"))
        assert_close(found, expected, atol=1e-4)

    for length in (2101, 2207, 2150, 2303):
        compare(length)
    with counting() as moved:
        compare(2411)
    assert moved["programs"] == 0


def test_dropout_drops_the_same_weights_in_both_passes():
    query, key = (sample(1, 1, 2100, 8, seed=i).to(DEVICE) / 9 for i in range(2))
    value = torch.ones(1, 1, 2100, 1, device=DEVICE, requires_grad=True)
    out = F.scaled_dot_product_attention(query, key, value, dropout_p=0.25)
    grad = sample(1, 1, 2100, 1).to(DEVICE)
    out.backward(grad)
    assert_close(value.grad.sum(), (out * grad).sum(), atol=1e-3)  # Both sum weights * grad.
    assert out.mean().item() == pytest.approx(1, abs=2e-3)
    assert out.std().item() == pytest.approx((1 / 3 / 2100) ** 0.5, rel=0.1)


def test_memory_is_linear_in_the_length():
    def peak(length):
        before = live_bytes()
        torch.tpu.reset_peak_memory_stats()
        attend(DEVICE, length, length, is_causal=True)[1].cpu()
        return torch.tpu.max_memory_allocated() - before

    assert peak(8192) <= 2 * peak(4096) < 4096 * 4096 * 4 * 2


@pytest.mark.needs_libtpu
@pytest.mark.parametrize("pallas", [0, 1])
def test_32768_tokens_compile_for_one_v6e_chip(pallas):
    code = """
        import json, torch
        from torch_pjrt._tools.plan.estimation.figures import figures_of
        from torch_pjrt._device import _state
        from torch_pjrt._tools import journal

        _state.keep_journal(small_bytes=1 << 20)
        leaves = [torch.randn(2, 8, 32768, 128, dtype=torch.bfloat16, device="tpu") for _ in "qkv"]
        journal.take_launches()
        out = torch.nn.functional.scaled_dot_product_attention(
            *(x.requires_grad_() for x in leaves), is_causal=True
        )
        out.backward(out.detach())
        launches = journal.take_launches()
        peak = max(e.live_bytes + figures_of(e.program.text()).temporary_bytes for e in launches)
        print(json.dumps([peak, ["tpu_custom_call" in e.program.text() for e in launches]]))
    """
    env = {"TORCH_PJRT_PALLAS_ATTENTION": pallas, "TORCH_PJRT_CHECK_TARGET": "v6e-1"}
    peak, uses_kernel = run_for_json(code, env=env)
    assert uses_kernel == [bool(pallas)] * 2
    assert peak < 4 * 2**30


def test_the_pallas_kernel_when_interpreted_matches_the_cpu():
    import torch_pjrt

    forward = torch_pjrt.jax_op(
        "tests::flash",
        flash_attention.forward,
        schema="(bool causal, Tensor q, Tensor k, Tensor v) -> (Tensor, Tensor)",
    )
    tensors = ", ".join(f"Tensor {name}" for name in ("q", "k", "v", "grad", "out", "shift"))
    backward = torch_pjrt.jax_op(
        "tests::flash_backward",
        flash_attention.backward,
        schema=f"(bool causal, {tensors}) -> (Tensor, Tensor, Tensor)",
    )
    inputs = [sample(1, heads, 384, 64, seed=i) / 2 for i, heads in enumerate((4, 2, 2))]
    grad = sample(1, 4, 384, 64, seed=3)
    ours = [x.to(DEVICE) for x in inputs]
    out, shift = forward(True, *ours)
    found = out, *backward(True, *ours, grad.to(DEVICE), out, shift)
    leaves = [x.requires_grad_() for x in inputs]
    out = F.scaled_dot_product_attention(*leaves, is_causal=True, scale=1, enable_gqa=True)
    assert_close(found, (out, *torch.autograd.grad(out, leaves, grad)), atol=1e-4)
