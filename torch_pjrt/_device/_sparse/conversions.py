"""Between dense, COO, CSR and CSC tensors. The number of distinct entries is read once."""

import functools
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device._sparse.kernels import (
    COMPRESSED,
    COO,
    DENSE,
    compressed,
    compressed_parts,
    coo,
    entries,
    entries_at,
    expect,
    is_dense,
    kernel,
    merged,
    on_device,
    values_at,
    with_values,
)

_ALL = (DENSE, COO, COMPRESSED)


@kernel("_coalesce", [COO])
def _coalesce(x: Tensor) -> Tensor:
    indices, values, count = merged(x)
    end = int(count) if len(values) > 1 else len(values)
    return coo(indices[:, :end].clone(), values[:end].clone(), x.shape, True)


def as_coo(x: Tensor, sparse_dim: int | None = None) -> Tensor:
    if is_dense(x):
        sparse_dim = x.dim() if sparse_dim is None else sparse_dim
        expect(0 < sparse_dim <= x.dim() or sparse_dim == x.dim())
        is_kept = x.ne(0)
        is_kept = is_kept.flatten(sparse_dim).any(-1) if sparse_dim < x.dim() else is_kept
        indices = is_kept.nonzero().t().contiguous()
        return coo(indices, values_at(x, indices), x.shape, True)
    expect(sparse_dim in (None, x.sparse_dim()))
    if x.is_sparse:
        return x
    indices, values = entries(x)
    return coo(indices, values.clone(), x.shape, x.layout == torch.sparse_csr)


def in_layout(layout: Any, x: Tensor, dense_dim: int | None = None) -> Tensor:
    if layout == torch.sparse_coo:
        return as_coo(x, None if dense_dim is None else x.dim() - dense_dim)
    expect(layout in (torch.sparse_csr, torch.sparse_csc))
    expect(x.dim() == 2 + (dense_dim or 0) if is_dense(x) else dense_dim is None)
    dtype = torch.int64 if is_dense(x) or x.is_sparse else compressed_parts(x)[0].dtype
    x = as_coo(x, 2)
    ordered = (x if layout == torch.sparse_csr else x.transpose(0, 1)).coalesce()
    (rows, columns), values = entries(ordered)
    offsets = torch._convert_indices_from_coo_to_csr(rows, len(ordered))
    return compressed(offsets.to(dtype), columns.to(dtype), values.clone(), x.shape, layout)


@kernel("_to_sparse", _ALL)
def _to_sparse(
    x: Tensor, *, layout: Any = None, blocksize: Any = None, dense_dim: Any = None
) -> Any:
    expect(blocksize is None and (dense_dim is None or is_dense(x)))
    return in_layout(layout or torch.sparse_coo, x, dense_dim)


kernel("_to_sparse.sparse_dim", _ALL)(as_coo)
kernel("_to_sparse_csr", _ALL)(functools.partial(in_layout, torch.sparse_csr))
kernel("_to_sparse_csc", _ALL)(functools.partial(in_layout, torch.sparse_csc))


@kernel("_to_dense", [COMPRESSED])
def _to_dense(x: Tensor, dtype: Any = None, masked_grad: Any = None) -> Tensor:
    expect(dtype is None)
    return as_coo(x).to_dense()


@kernel("sparse_mask")
def _mask(x: Tensor, mask: Tensor) -> Tensor:
    expect(on_device(x, mask) and x.shape == mask.shape and not is_dense(mask))
    if is_dense(x) and mask.sparse_dim() == 1:
        return with_values(mask, torch.ops.torch_pjrt._take_rows.default(x, 0, mask._indices()[0]))
    return with_values(mask, values_at(x, entries(mask)[0]))


@kernel("_sparse_mask_projection", [COO])
def _project(x: Tensor, mask: Tensor, accumulate_matches: bool = False) -> Tensor:
    """Zeroes the values of `x` at places that `mask` has no entry for."""
    expect(on_device(x, mask) and x.shape == mask.shape and mask.is_sparse)
    indices, values = entries(x)
    matches = entries_at(mask, indices).view(-1, *[1] * x.dense_dim())
    return with_values(
        x,
        values * matches.to(x.dtype) if accumulate_matches else values.masked_fill(matches == 0, 0),
    )


@kernel("_validate_compressed_sparse_indices", [DENSE])
def _validate(is_crow: bool, offsets: Tensor, others: Tensor, *sizes: int) -> None:
    torch._validate_compressed_sparse_indices(is_crow, offsets.cpu(), others.cpu(), *sizes)
