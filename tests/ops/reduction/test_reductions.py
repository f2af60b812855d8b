"""Reductions, scans, sorting and counting, on the inputs that OpInfo leaves out."""

import functools
import math

import pytest
import torch

from tests.support import DEVICE, assert_close, assert_matches_cpu, counting, sample, sync

NAN, INF = math.nan, math.inf
AWKWARD = torch.tensor(
    [
        [1.0, NAN, 3.0, -NAN, 3.0, -INF],
        [-INF, -INF, -INF, -INF, -INF, -INF],
        [0.0, -0.0, INF, 0.0, INF, -0.0],
        [NAN, NAN, NAN, NAN, NAN, NAN],
        [2.0, 2.0, -1.0, -1.0, 5.0, 5.0],
    ]
)


def integers(high, *shape, seed=0):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_infinities_and_ties(dtype):
    def run(device):
        x = AWKWARD.to(device, dtype)
        return [
            *x.max(1),
            *x.min(1),
            x.argmax(),
            *x.aminmax(dim=1),
            *x.cummax(1),
            *x.cummin(1),
            *x.sort(stable=True),
            *x.sort(stable=True, descending=True),
            x.topk(3).values,
            x.topk(3, largest=False).values,
            *x.median(1),
            x.nanmedian(1).values,
            x.median(),
            x.nanmedian(),
            x.nansum(1),
            x.logsumexp(1),
            x.logcumsumexp(1),
            x.softmax(1),
            torch.ops.aten._safe_softmax(x, 1),
        ]

    assert_matches_cpu(run)


def test_rows_as_long_as_a_vocabulary():
    def run(device):
        x = sample(2, 5000).to(device)
        ordered, order = x.sort(stable=True)
        counts = integers(7, 2, 5000).to(device)
        return [
            order,
            ordered.softmax(1).cumsum(1),
            *x.topk(50),
            *counts.cummax(1),
            counts.cumsum(1),
        ]

    assert_matches_cpu(run)


@pytest.mark.parametrize(("k", "largest"), [(6, True), (6, False), (2**18 + 1, False)])
def test_topk_of_a_row_that_is_searched_in_blocks(k, largest):
    x = sample(2, 2**21 + 9) if k == 6 else sample(1, 2**20 + 9)
    x[:, [3, 2**20, -2]] = 9.0 if largest else -9.0
    x[0, 77] = torch.nan
    values, positions = (y.cpu() for y in x.to(DEVICE).topk(k, largest=largest))
    assert_close(values, x.topk(k, largest=largest).values, rtol=0, atol=0)
    assert_close(x.gather(1, positions), values, rtol=0, atol=0)
    assert all(len(set(row)) == k for row in positions.tolist())


def test_16_bit_totals_are_rounded_once():
    ones = torch.ones(3000, dtype=torch.bfloat16, device="tpu")
    exact = torch.arange(1.0, 3001).bfloat16()
    assert torch.equal(ones.cumsum(0).cpu(), exact)
    assert ones.sum().item() == exact[-1]


def test_variance_survives_a_large_mean():
    x = sample(4, 300) + 3000
    torch.testing.assert_close(
        x.to("tpu").var(1).cpu(), x.double().var(1).float(), rtol=1e-4, atol=0
    )


def test_new_scalars_compile_nothing():
    x = sample(4, 6).to("tpu")

    def step(n):
        results = [x.norm(p=2.5 + n), x.var(correction=n), x.kthvalue(n), x.renorm(2, 0, 0.5 + n)]
        sync()
        return results

    step(2)
    with counting() as counts:
        step(3)
    assert counts["programs"] == 0


def test_gradient_clipping_reads_nothing():
    def run(device):
        weights = [torch.zeros(n, 3, device=device, requires_grad=True) for n in (2, 5)]
        for seed, weight in enumerate(weights):
            weight.grad = sample(*weight.shape, seed=seed).to(device)
        with counting() as counts:
            norm = torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        assert counts["host_reads"] == 0
        return [norm, *(weight.grad for weight in weights)]

    assert_matches_cpu(run)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.unique(return_inverse=True, return_counts=True),
        lambda x: x.unique(dim=0, return_inverse=True, return_counts=True),
        lambda x: x.unique_consecutive(return_inverse=True, return_counts=True),
        lambda x: [x.flatten().bincount(minlength=300)],
    ],
    ids=["unique", "unique_dim", "unique_consecutive", "bincount"],
)
def test_sizes_that_depend_on_data_read_one_count(op):
    def run(device):
        x = integers(3, 40, 3).to(device)
        with counting() as counts:
            results = op(x)
        assert counts["host_reads"] == (device != "cpu")
        return list(results)

    assert_matches_cpu(run)


def test_isin_searches_many_candidates():
    candidates = torch.cat([integers(300, 100, seed=1).float(), torch.full((120,), NAN)])
    x = torch.cat([integers(300, 200).float(), torch.tensor([NAN, INF])])
    assert torch.equal(
        torch.isin(x.to("tpu"), candidates.to("tpu")).cpu(), (x[:, None] == candidates).any(1)
    )


def test_histc_counts_integers():
    experts = integers(8, 100).int()
    counts = experts.to("tpu").histc(8, min=0, max=7)
    torch.testing.assert_close(counts.cpu(), experts.bincount(minlength=8).int())


def test_masked_softmax():
    def run(device):
        x = sample(2, 3, 4, 4).to(device).requires_grad_()
        shapes = [(4, 4), (2, 4), (2, 3, 4, 4)]
        masks = [
            (sample(*shape, seed=1) > 0).index_fill(-1, torch.tensor(0), False) for shape in shapes
        ]
        results = [
            torch._masked_softmax(x, mask.to(device), 3, kind) for kind, mask in enumerate(masks)
        ]
        return [*results, *torch.autograd.grad(results[2], x, sample(*x.shape, seed=2).to(device))]

    assert_matches_cpu(run)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (lambda x: x.bincount(), "non-negative"),
        (lambda x: torch.searchsorted(x, x, sorter=x), "out of range"),
        (lambda x: (x / 0).histc(), "not finite"),
        (lambda x: torch.segment_reduce(x.float(), "sum", lengths=x), "lengths"),
    ],
    ids=["bincount", "sorter", "histc", "segment_reduce"],
)
def test_bad_values_raise(op, message):
    with pytest.raises(RuntimeError, match=message):
        op(torch.tensor([1, -1, 3], device="tpu")).cpu()


@pytest.mark.parametrize("descending", [False, True])
def test_the_extremes_of_int32_sort_at_sizes_that_vary(descending):
    def run(device, size):
        x = torch.tensor([2**31 - 1, 0, -(2**31), -1, 7], dtype=torch.int32).repeat(3)[:size]
        return x.to(device).sort(stable=True, descending=descending)

    for size in range(9, 14):
        assert_matches_cpu(functools.partial(run, size=size))


@pytest.mark.parametrize(
    "total",
    [
        torch.sum,
        torch.nansum,
        torch.linalg.vector_norm,
        lambda x: x.mean((0, 2, 3)),
        lambda x: (x * (torch.arange(32, device=x.device) % 3)).var(),
        lambda x: torch.nn.functional.nll_loss(x[:, :1], torch.zeros_like(x[:, 0]).long()),
    ],
    ids=["sum", "nansum", "norm", "mean", "var", "nll_loss"],
)
def test_a_sum_over_many_short_dimensions_is_accurate(total):
    x = torch.full((32, 32, 32, 32), 0.1)
    assert_close(total(x.to(DEVICE)), total(x.double()).float(), rtol=2e-6, atol=0)
