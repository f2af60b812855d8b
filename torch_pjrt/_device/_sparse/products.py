"""Products of matrices. A sparse one picks rows of the other, and sums them into the result's."""

from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device._sparse.conversions import in_layout
from torch_pjrt._device._sparse.kernels import (
    COMPRESSED,
    COO,
    assign,
    compressed_parts,
    coo,
    entries,
    expect,
    is_dense,
    kernel,
    on_device,
    with_values,
)


def _expect_factors(a: Tensor, b: Tensor, rank: int = 2) -> None:
    expect(on_device(a, b) and a.dim() == b.dim() == rank and a.size(-1) == b.size(-2))
    expect(
        a.dtype == b.dtype != torch.bool and all(is_dense(x) or not x.dense_dim() for x in (a, b))
    )


def _sum_rows(count: int, rows: Tensor, terms: Tensor) -> Tensor:
    return terms.new_zeros((count, terms.size(1))).index_add_(0, rows, terms)


def _widened(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _by_dense(sparse: Tensor, dense: Tensor, transposes: bool = False) -> Tensor:
    # `index_select` and `index_add_` check the indices, unless there are no columns.
    indices, values = entries(sparse, checks=dense.numel() == 0)
    rows, columns = indices[int(transposes)], indices[int(not transposes)]
    terms = _widened(dense.index_select(0, columns)) * values[:, None]
    return _sum_rows(sparse.size(int(transposes)), rows, terms).to(dense.dtype)


@kernel("_sparse_sparse_matmul", [COO])
def _by_sparse(a: Tensor, b: Tensor) -> Tensor:
    """Each entry of `a` is paired with a whole row of `b`. The number of pairs is read."""
    _expect_factors(a, b)
    (rows, inner), left = entries(a)
    b = b if b.layout == torch.sparse_csr else in_layout(torch.sparse_csr, b)
    (_, columns), right = entries(b)
    offsets = compressed_parts(b)[0].long()
    counts = offsets.diff()[inner]
    own = torch.repeat_interleave(counts)
    firsts = offsets[inner] - (counts.cumsum(0) - counts)
    other = torch.arange(len(own), device=own.device) + firsts[own]
    indices = torch.stack([rows[own], columns[other]])
    return coo(indices, left[own] * right[other], (len(a), b.size(1))).coalesce()


@kernel("mm")
def _mm(a: Tensor, b: Tensor) -> Tensor:
    _expect_factors(a, b)
    if is_dense(b):
        return _by_dense(a, b)
    if is_dense(a):
        return _by_dense(b, a.t(), transposes=True).t().contiguous()
    expect(a.is_sparse == b.is_sparse)
    return in_layout(a.layout if a.is_sparse else torch.sparse_csr, _by_sparse(a, b))


@kernel("addmm")
def _addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    expect(is_dense(x) and is_dense(a) != is_dense(b) and on_device(x, a) and x.dtype == a.dtype)
    expect(torch.result_type(x, alpha) == torch.result_type(x, beta) == x.dtype)
    product = _mm(a, b)
    x, product = x.expand(product.shape), product if alpha == 1 else product * alpha
    return product if beta == 0 else product.add_(x, alpha=beta)


kernel("mm.out")(lambda a, b, *, out: assign(out, _mm(a, b)))
kernel("addmm.out")(lambda *args, out, **factors: assign(out, _addmm(*args, **factors)))
kernel("addmm_", [COO])(lambda x, *args, **factors: assign(x, _addmm(x, *args, **factors)))


@kernel("mv")
def _mv(a: Tensor, b: Tensor) -> Tensor:
    expect(is_dense(b) and b.dim() == 1)
    return _mm(a, b[:, None]).view(-1)


@kernel("addmv", [COMPRESSED])
def _addmv(x: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    expect(is_dense(x) and is_dense(b) and b.dim() == 1 >= x.dim())
    return _addmm(x.unsqueeze(-1), a, b[:, None], **factors).view(-1)


kernel("addmv.out", [COMPRESSED])(
    lambda *args, out, **factors: assign(out, _addmv(*args, **factors))
)


@kernel("bmm", [COO])
def _bmm(a: Tensor, b: Tensor) -> Tensor:
    _expect_factors(a, b, rank=3)
    expect(is_dense(b) and len(a) == len(b))
    (batches, rows, columns), values = entries(a)
    terms = _widened(b[batches, columns]) * values[:, None]
    sums = _sum_rows(len(a) * a.size(1), batches * a.size(1) + rows, terms)
    return sums.to(b.dtype).view(len(a), a.size(1), b.size(2))


@kernel("sparse_sampled_addmm", [COMPRESSED])
def _sampled(mask: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    _expect_factors(a, b)
    expect(is_dense(a) and is_dense(b) and on_device(mask, a) and mask.layout == torch.sparse_csr)
    expect(mask.shape == (len(a), b.size(1)) and mask.dtype == a.dtype)
    (rows, columns), values = entries(mask)
    dots = (_widened(a[rows]) * b.t()[columns]).sum(1) * alpha
    return with_values(mask, (dots if beta == 0 else dots + values * beta).to(a.dtype))


_EXTREMES = {"max": "amax", "amax": "amax", "min": "amin", "amin": "amin"}


def _row_counts(a: Tensor) -> Tensor:
    return a.crow_indices().diff().clamp(min=1)[:, None]


@kernel("_sparse_mm_reduce_impl", [COMPRESSED])
def _reduced_mm(a: Tensor, b: Tensor, reduce: str) -> tuple[Tensor, Tensor]:
    """Also gives the entry that won each extreme, or one past the last for an empty row."""
    _expect_factors(a, b)
    expect(a.layout == torch.sparse_csr and is_dense(b) and b.is_floating_point())
    expect(reduce in ("sum", "mean", *_EXTREMES))
    none = a.col_indices().new_empty(0)
    if reduce not in _EXTREMES:
        sums = _by_dense(a, b)
        return (sums if reduce == "sum" else sums / _row_counts(a)), none
    (rows, columns), values = entries(a)
    terms = b[columns] * values[:, None]
    targets = rows[:, None].expand_as(terms)
    best = b.new_zeros((len(a), b.size(1)))
    best.scatter_reduce_(0, targets, terms, _EXTREMES[reduce], include_self=False)
    numbers = torch.arange(len(values), device=b.device, dtype=none.dtype)[:, None]
    numbers = torch.where((terms == best[rows]) | terms.isnan(), numbers, len(values))
    return best, none.new_full(best.shape, len(values)).scatter_reduce_(0, targets, numbers, "amin")


@kernel("_sparse_mm_reduce_impl_backward", [COMPRESSED])
def _reduced_mm_backward(
    a: Tensor, grad: Tensor, b: Tensor, reduce: str, winners: Tensor, wanted: list[bool]
) -> tuple[Tensor | None, Tensor | None]:
    (rows, columns), values = entries(a)
    shares = (grad / _row_counts(a) if reduce == "mean" else grad)[rows]
    if reduce in _EXTREMES:
        numbers = torch.arange(len(values), device=b.device)[:, None]
        shares = torch.where(winners[rows] == numbers, shares, 0)
    return (
        with_values(a, (shares * b[columns]).sum(1)) if wanted[0] else None,
        _sum_rows(len(b), columns, shares * values[:, None]) if wanted[1] else None,
    )
