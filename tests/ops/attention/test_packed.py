"""`varlen_attn` and FlashAttention's ops, against each sequence's plain attention."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import AuxRequest, varlen_attn, varlen_attn_out

from tests.ops.attention import reference
from tests.support import DEVICE, assert_close, counting, sample

aten = torch.ops.aten


def starts(counts):
    return torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32).to(DEVICE)


def arrays(queries, keys):
    shapes = (sum(queries), 4, 8), (sum(keys), 2, 8), (sum(keys), 2, 8)
    return [sample(*shape, seed=i) for i, shape in enumerate(shapes)]


def with_gradients(function, inputs, device):
    leaves = [x.detach().to(device).requires_grad_() for x in inputs]
    out = function(*leaves)
    return out, *torch.autograd.grad(out, leaves, sample(*out.shape, seed=9).to(device))


def ours(queries, keys, window=(-1, -1), **options):
    lengths = starts(queries), starts(keys), max(queries), max(keys)
    return lambda *x: varlen_attn(*x, *lengths, window_size=window, enable_gqa=True, **options)


def theirs(queries, keys, window=(-1, -1)):
    before, after = (None if side < 0 else side for side in window)

    def attend(q, k, v):
        each = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
        return torch.cat([reference.attend(*own, before=before, after=after) for own in each])

    return attend


@pytest.mark.parametrize("window", [(-1, -1), (-1, 0), (40, 7)])
def test_results_and_gradients(window):
    queries, keys = [300, 0, 1, 20, 130], [300, 9, 50, 5, 270]
    inputs = arrays(queries, keys)
    found = with_gradients(ours(queries, keys, window), inputs, DEVICE)
    assert_close(found, with_gradients(theirs(queries, keys, window), inputs, "cpu"), atol=1e-4)


def test_one_sequences_nan_stays_in_it():
    counts = [30, 40, 50]
    inputs = arrays(counts, counts)
    clean = with_gradients(theirs(counts, counts), inputs, "cpu")
    for x in inputs:
        x[30:70] = torch.nan
    others = torch.cat([torch.arange(30), torch.arange(70, 120)])
    found = with_gradients(ours(counts, counts), inputs, DEVICE)
    assert_close([x.cpu()[others] for x in found], [x[others] for x in clean], atol=1e-4)


def test_batches_of_new_lengths_stop_compiling():
    def compare(*counts):
        inputs = arrays(counts, counts)
        found = with_gradients(ours(counts, counts, (-1, 0)), inputs, DEVICE)
        expected = with_gradients(theirs(counts, counts, (-1, 0)), inputs, "cpu")
        assert_close(found, expected, atol=1e-4)

    for counts in [(150, 61, 70), (99, 80, 31, 87), (45, 46, 47, 48, 119), (200, 30, 83)]:
        compare(*counts)
    with counting() as moved:
        compare(17, 160, 50, 64)
    assert moved["programs"] == 0


def test_pages_and_an_output_that_is_given():
    queries, used = [1, 9], [70, 20]
    q, k, v = arrays(queries, [96, 96])
    table = torch.tensor([[4, 1, 3], [0, -1, -1]], dtype=torch.int32)
    pages = [x.view(6, 32, 2, 8) for x in (k, v)]
    out = torch.empty(q.shape, device=DEVICE)
    _, totals = varlen_attn_out(
        out,
        *(x.to(DEVICE) for x in (q, *pages)),
        starts(queries),
        None,
        9,
        70,
        window_size=(-1, 0),
        enable_gqa=True,
        seqused_k=torch.tensor(used, dtype=torch.int32).to(DEVICE),
        block_table=table.to(DEVICE),
        return_aux=AuxRequest(lse=True),
    )
    k, v = (torch.cat([x[table[i]].flatten(0, 1)[:n] for i, n in enumerate(used)]) for x in pages)
    assert_close(out, theirs(queries, used, (-1, 0))(q, k, v))
    assert_close(totals[0, 0], (k[:70, 0] @ q[0, 0] / 8**0.5).logsumexp(0))


def test_starts_that_fall_raise():
    q, k, v = (x.to(DEVICE) for x in arrays([10], [10]))
    with pytest.raises(RuntimeError, match=r"cum_seq_q must rise from 0 to at most .* 10, got 4"):
        varlen_attn(q, k, v, starts([7, -3]), starts([5, 5]), 7, 5, enable_gqa=True).cpu()


def test_a_batch_with_dropout_drops_the_same_weights_in_both_passes():
    q, k = (sample(2, 300, 1, 8, seed=i).to(DEVICE) / 9 for i in range(2))
    v = torch.ones_like(k, requires_grad=True)
    out = aten._flash_attention_forward(q, k, v, None, None, 300, 300, 0.25, True, False)[0]
    out.sum().backward()
    assert 0.001 < out.std() < 0.2
    assert_close(v.grad.sum(1), out.sum(1))


@pytest.mark.parametrize("is_causal", [False, True])
def test_the_flash_op_that_ring_attention_calls(is_causal):
    inputs = [sample(2, 3, 20, 8, seed=i) for i in range(3)]
    found = with_gradients(
        lambda *x: aten._scaled_dot_product_flash_attention(*x, 0.0, is_causal)[0], inputs, DEVICE
    )
    expected = with_gradients(
        lambda *x: F.scaled_dot_product_attention(*x, is_causal=is_causal), inputs, "cpu"
    )
    assert_close(found, expected)
