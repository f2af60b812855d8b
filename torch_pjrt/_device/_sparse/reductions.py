"""Sums, norms and softmax."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device._sparse.conversions import as_coo, in_layout
from torch_pjrt._device._sparse.kernels import (
    COMPRESSED,
    COO,
    coo,
    entries,
    expect,
    is_dense,
    kernel,
    merged,
    values_at,
    values_of,
    with_values,
)


def _wrapped(x: Tensor, dims: Any) -> list[int]:
    dims = list(dims or range(x.dim()))
    expect(all(-x.dim() <= dim < x.dim() for dim in dims))
    wrapped = sorted({dim % x.dim() for dim in dims})
    expect(len(wrapped) == len(dims))
    return wrapped


@kernel("sum")
def _sum(x: Tensor, *, dtype: Any = None) -> Tensor:
    return (merged(x)[1] if x.dtype == torch.bool else values_of(x)).sum(dtype=dtype)


@kernel("sum.dim_IntList")
@kernel("_sparse_csr_sum.dim_dtype", [COMPRESSED])
def _sum_along(x: Tensor, dims: Any, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    expect(
        x.dim() > 0 and (x.is_sparse or (keepdim and x.layout == torch.sparse_csr and x.dim() == 2))
    )
    dims, count = _wrapped(x, dims), x.sparse_dim()
    indices, values = entries(x.coalesce() if x.is_sparse and x.dtype == torch.bool else x)
    inner = [dim - count + 1 for dim in dims if dim >= count]
    values = values.sum(inner, dtype=dtype) if inner else values[None].sum(0, dtype=dtype)
    rows = [indices[dim] for dim in range(count) if dim not in dims]
    shape = [size for dim, size in enumerate(x.shape) if dim not in dims]
    total = coo(torch.stack(rows) if rows else indices[:0], values, shape)
    total = total.coalesce() if rows or not x.is_sparse else values.sum(0, dtype=values.dtype)
    for dim in dims if keepdim else []:
        total = total.unsqueeze(dim)
    return total if x.is_sparse else in_layout(x.layout, total)


@kernel("_sparse_sum_backward", [COO])
def _sum_backward(grad: Tensor, x: Tensor, dims: list[int]) -> Tensor:
    x, dims = x.coalesce(), _wrapped(x, dims)
    indices, values = entries(x)
    rows = [indices[dim] for dim in range(len(indices)) if dim not in dims]
    expect(not rows or not is_dense(grad))
    spread = values_at(grad, torch.stack(rows) if rows else indices[:0])
    for dim in dims:
        spread = spread.unsqueeze(dim - len(indices) + 1) if dim >= len(indices) else spread
    return with_values(x, spread.expand_as(values).contiguous())


@kernel("linalg_vector_norm", [COO])
def _norm(
    x: Tensor, order: Any = 2, dims: Any = None, keepdim: bool = False, **dtype: Any
) -> Tensor:
    """The CPU lacks it, but `clip_grad_norm_` calls it."""
    expect(order >= 0 and not keepdim and len(_wrapped(x, dims)) == x.dim())
    values = values_of(x) if x.is_coalesced() else merged(x)[1]
    return torch.linalg.vector_norm(
        values if values.numel() else values.new_zeros(1), order, **dtype
    )


kernel("native_norm", [COO])(_norm)
kernel("native_norm.ScalarOpt_dim_dtype", [COO])(
    lambda x, order, dims, keepdim, dtype: _norm(
        x, 2 if order is None else order, dims, keepdim, dtype=dtype
    )
)
kernel("norm.ScalarOpt_dim", [COO])(
    lambda x, order, *rest: _norm(x, 2 if order is None else order, *rest)
)


def _along(x: Tensor, dim: int, values: Tensor, reduce: str) -> Tensor:
    """For each entry, the sum or the greatest of those that differ from it only along `dim`."""
    indices = entries(x)[0]
    if dim >= len(indices):
        function: Any = getattr(torch, reduce)
        return function(values, dim - len(indices) + 1, keepdim=True)
    # Numbering the groups by their order keeps the memory in step with the entries.
    places = indices.new_zeros(indices.size(1))
    for other in range(len(indices)):
        places = places if other == dim else places * x.size(other) + indices[other]
    groups = torch.searchsorted(places.sort().values, places)
    targets = groups.view(-1, *[1] * (values.dim() - 1)).expand_as(values)
    totals = torch.zeros_like(values).scatter_reduce_(
        0, targets, values, reduce, include_self=False
    )
    return totals[groups]


def _softmax(takes_log: bool, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    expect(x.is_floating_point() and x.dim() > 0 and not half_to_float)
    x, (dim,) = x.coalesce(), _wrapped(x, [dim])
    shifted = x._values() - _along(x, dim, x._values(), "amax")
    total = _along(x, dim, shifted.exp(), "sum")
    return with_values(x, shifted - total.log() if takes_log else shifted.exp() / total)


def _softmax_backward(takes_log: bool, grad: Tensor, out: Tensor, dim: int, _x: Tensor) -> Tensor:
    out, (dim,) = as_coo(out).coalesce(), _wrapped(out, [dim])
    indices, values = entries(out)
    given = values_at(grad, indices)
    if takes_log:
        return with_values(out, given - values.exp() * _along(out, dim, given, "sum"))
    return with_values(out, values * (given - _along(out, dim, given * values, "sum")))


for _name, _takes_log in (("_sparse_softmax", False), ("_sparse_log_softmax", True)):
    kernel(_name, [COO])(functools.partial(_softmax, _takes_log))
    kernel(f"{_name}_backward_data", [COO])(functools.partial(_softmax_backward, _takes_log))
