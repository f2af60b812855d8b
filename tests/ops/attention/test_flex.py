"""Flex attention in blocks, against the plain formula on the CPU."""

import pytest
import torch
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

from tests.support import DEVICE, assert_close, live_bytes, sample

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def _forget_compiled_functions():
    torch.compiler.reset()


def plain(q, k, v, score_mod, mask_mod):
    """The functions get positions that broadcast, where flex attention maps them over each."""
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q @ k.mT * q.size(3) ** -0.5
    place = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    scores = score_mod(scores, *place).masked_fill(~mask_mod(*place), -torch.inf)
    # The gradient of a logsumexp of nothing would be NaN.
    is_empty = scores.isneginf().all(3)
    totals = scores.masked_fill(is_empty[..., None], 0).logsumexp(3)
    return torch._safe_softmax(scores, 3) @ v, totals.masked_fill(is_empty, -torch.inf)


def run(device, mask_of, shared, prepare=None, lengths=(300, 333), key_batch=2, block=128):
    shapes = (2, 4, lengths[0], 8), (key_batch, 2, lengths[1], 8), (key_batch, 2, lengths[1], 4)
    leaves = [sample(*s, seed=i).to(device).requires_grad_() for i, s in enumerate(shapes)]
    bias = sample(4, lengths[1], seed=7).to(device).requires_grad_()
    mask_mod = mask_of(device)

    def score_mod(score, b, h, i, j):
        return 3 * (score / 3).tanh() + bias[h, j]

    if device == "cpu":
        out, totals = plain(*leaves, score_mod, mask_mod)
    else:
        sizes = (None, None) if shared else (2, 4)
        mask = block and create_block_mask(mask_mod, *sizes, *lengths, device, BLOCK_SIZE=block)
        out, aux = prepare(flex_attention)(
            *leaves, score_mod, mask, enable_gqa=True, return_aux=AuxRequest(lse=True)
        )
        totals = aux.lse
    seeds = [sample(*x.shape, seed=8).to(device) for x in (out, totals)]
    return out, totals, *torch.autograd.grad([out, totals], [*leaves, bias], seeds)


def window(device):
    return lambda b, h, i, j: (i - j >= 5) & (i - j < 200)


def own_documents(device):
    documents = (sample(2, 333).abs().cumsum(1) // 90).int().to(device)
    return lambda b, h, i, j: (documents[b, i] == documents[b, j]) & (j < 100 * (h + 1))


def everything(device):
    return lambda b, h, i, j: i >= 0


@pytest.mark.parametrize(
    ("mask_of", "shared", "prepare", "options"),
    [
        (window, True, torch.compile, {}),
        (own_documents, False, lambda f: f, {"key_batch": 1, "block": 64}),
        (everything, True, torch.compile, {"lengths": (600, 1100), "block": None}),
    ],
    ids=["window", "a mask for each head", "no mask"],
)
def test_results_and_gradients(mask_of, shared, prepare, options):
    found = run(DEVICE, mask_of, shared, prepare, **options)
    assert_close(found, run("cpu", mask_of, shared, **options), rtol=1e-3, atol=2e-4)


def test_a_block_that_the_mask_leaves_out_is_never_read():
    q, k, v = (sample(1, 1, 256, 8, seed=i) for i in range(3))
    k[:, :, 128:] = v[:, :, 128:] = torch.nan
    counts, columns = torch.ones(1, 1, 2), torch.zeros(1, 1, 2, 2)
    mask = BlockMask.from_kv_blocks(counts.int().to(DEVICE), columns.int().to(DEVICE))
    out = torch.compile(flex_attention)(*(x.to(DEVICE) for x in (q, k, v)), block_mask=mask)
    first = [x[:, :, :128] for x in (k, v)]
    assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, *first))


def test_memory_is_linear_in_the_length():
    length = 8192
    x = sample(1, 2, length, 16).to(DEVICE).requires_grad_()
    diagonal = torch.arange(length // 128, dtype=torch.int32).view(1, 1, -1, 1)
    lists = torch.ones_like(diagonal[..., 0]), diagonal.expand(-1, -1, -1, length // 128)
    mask = BlockMask.from_kv_blocks(*(each.contiguous().to(DEVICE) for each in lists))
    before = live_bytes()
    torch.tpu.reset_peak_memory_stats()
    torch.compile(flex_attention)(x, x, x, block_mask=mask).sum().backward()
    assert x.grad.isfinite().all()
    assert torch.tpu.max_memory_allocated() - before < 20 * x.nbytes


def test_a_bad_index_in_a_score_function_raises():
    x, bias = sample(1, 1, 200, 8).to(DEVICE), torch.zeros(199, device=DEVICE)
    with pytest.raises(IndexError, match="199"):
        flex_attention(x, x, x, lambda s, b, h, i, j: s + bias[j]).cpu()
