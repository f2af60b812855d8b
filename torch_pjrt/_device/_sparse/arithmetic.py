"""Elementwise ops of two tensors, and clamping."""

import math
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device._sparse.conversions import as_coo, in_layout
from torch_pjrt._device._sparse.kernels import (
    COMPRESSED,
    COO,
    assign,
    coo,
    entries,
    entries_at,
    expect,
    is_dense,
    kernel,
    merged,
    on_device,
    values_at,
    values_of,
    with_values,
)


def _add_into(dense: Tensor, sparse: Tensor, alpha: Any) -> Tensor:
    """This is an optimizer's step, so it touches only the entries' rows."""
    by_rows = sparse.sparse_dim() == 1
    indices, values = entries(sparse, checks=not by_rows)
    values = values.to(dense.dtype)
    if by_rows:
        torch.ops.torch_pjrt._add_rows_.default(dense, 0, indices[0], values, alpha)
        return dense
    values = values if alpha == 1 else values * alpha
    if len(indices) == 0:
        return dense.add_(values.sum(0, dtype=dense.dtype))
    return dense.index_put_(tuple(indices), values, accumulate=True)


def _expect_addends(a: Tensor, b: Any, alpha: Any) -> torch.dtype:
    expect(on_device(a, b) and a.shape == b.shape and not is_dense(b))
    dtype = torch.promote_types(a.dtype, b.dtype)
    expect(alpha == 1 or torch.result_type(torch.empty(1, dtype=dtype), alpha) == dtype)
    return dtype


@kernel("add.Tensor")
def _add(a: Tensor, b: Any, *, alpha: Any = 1) -> Tensor:
    if a.layout == torch.sparse_csr and is_dense(b) and alpha == 1:
        a, b = b, a
    dtype = _expect_addends(a, b, alpha)
    if is_dense(a):
        return _add_into(a.to(dtype, copy=True), b, alpha)
    expect(a.layout == b.layout and a.sparse_dim() == b.sparse_dim())
    (left, first), (right, second) = entries(a, checks=False), entries(b, checks=False)
    values = torch.cat([first.to(dtype), second.to(dtype) * alpha]).to(dtype)
    total = coo(torch.cat([left, right], 1), values, a.shape)
    if not a.is_sparse:
        return in_layout(a.layout, total)
    # As on CUDA, the entries are only joined, until a sum that keeps growing outgrows a dense one.
    return total.coalesce() if len(values) > math.prod(a.shape[: len(left)]) else total


@kernel("add_.Tensor")
def _add_in_place(a: Tensor, b: Any, *, alpha: Any = 1) -> Tensor:
    if is_dense(a) and _expect_addends(a, b, alpha) == a.dtype:
        return _add_into(a, b, alpha)
    return assign(a, _add(a, b, alpha=alpha))


@kernel("add.out")
def _add_to(a: Tensor, b: Any, *, alpha: Any = 1, out: Tensor) -> Tensor:
    return _add_in_place(a, b, alpha=alpha) if out is a else assign(out, _add(a, b, alpha=alpha))


def _is_number(x: Any) -> bool:
    return not isinstance(x, Tensor) or (is_dense(x) and x.dim() == 0)


@kernel("mul.Tensor")
@kernel("mul.Scalar", [COMPRESSED])
def _multiply(a: Any, b: Any) -> Tensor:
    a, b = (b, a) if _is_number(a) or is_dense(a) else (a, b)
    if _is_number(b):
        return with_values(a, values_of(a) * b)
    expect(on_device(a, b))
    if is_dense(b):
        expect(torch.broadcast_shapes(a.shape, b.shape) == a.shape)
        indices, values = entries(a)
        return with_values(a, values * values_at(b.expand(a.shape), indices))
    expect(a.layout == b.layout and a.shape == b.shape and a.dim() > 0)
    if a.is_sparse and not (a.is_coalesced() and b.is_coalesced()):
        # PyTorch keeps all the entries of one factor, and they decide which places get a gradient.
        kept, other = sorted((b, a), key=lambda x: (x.is_coalesced(), x._nnz()))
        indices, values = entries(kept)
        return with_values(kept, values * values_at(other, indices))
    left, right = as_coo(a).coalesce(), as_coo(b)
    indices, values = entries(left)
    kept = entries_at(right, indices).nonzero()[:, 0]
    values = (values * values_at(right, indices))[kept]
    return in_layout(a.layout, coo(indices[:, kept], values, a.shape, True))


@kernel("mul_.Tensor")
@kernel("mul_.Scalar", [COMPRESSED])
def _multiply_in_place(a: Tensor, b: Any) -> Tensor:
    if is_dense(a) or not _is_number(b):
        return assign(a, _multiply(a, b))
    values_of(a).mul_(b)
    return a


@kernel("mul.out")
def _multiply_to(a: Any, b: Any, *, out: Tensor) -> Tensor:
    a, b = (b, a) if out is b else (a, b)
    return _multiply_in_place(a, b) if out is a else assign(out, _multiply(a, b))


@kernel("clamp", [COO])
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    """The CPU lacks it, but `clip_grad_value_` calls it."""
    expect((low is None or low <= 0) and (high is None or high >= 0))
    indices, values, _ = merged(x)
    return coo(indices, values.clamp(low, high), x.shape, x.is_coalesced())


kernel("clamp_", [COO])(lambda x, *bounds: assign(x, _clamp(x, *bounds)))
kernel("clamp_min_", [COO])(lambda x, low: assign(x, _clamp(x, low)))
kernel("clamp_max_", [COO])(lambda x, high: assign(x, _clamp(x, None, high)))
