"""The table of kernels, and what they share: any sparse tensor as a list of entries."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

DENSE, COO, COMPRESSED = "PrivateUse1", "SparsePrivateUse1", "SparseCsrPrivateUse1"
Kernel = Callable[..., Any]

KERNELS: dict[tuple[Any, str], Kernel] = {}


class UnsupportedError(Exception):
    """Sends the call to the CPU, which also knows the error for arguments that are wrong."""


def expect(is_supported: bool) -> None:
    if not is_supported:
        raise UnsupportedError


def kernel(names: str, keys: Sequence[str] = (COO, COMPRESSED)) -> Callable[[Kernel], Kernel]:
    def add(function: Kernel) -> Kernel:
        for packet, _, overload in (name.partition(".") for name in names.split()):
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            KERNELS.update({(op, key): function for key in keys})
        return function

    return add


def is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout == torch.strided


def on_device(*tensors: Any) -> bool:
    return all(isinstance(x, Tensor) and x.device == tensors[0].device for x in tensors)


def compressed_parts(x: Tensor) -> tuple[Tensor, Tensor]:
    """The offsets, and the other index of each entry."""
    if x.layout in (torch.sparse_csr, torch.sparse_bsr):
        return x.crow_indices(), x.col_indices()
    return x.ccol_indices(), x.row_indices()


def values_of(x: Tensor) -> Tensor:
    return x._values() if x.is_sparse else x.values()


def entries(x: Tensor, checks: bool = True) -> tuple[Tensor, Tensor]:
    """The indices, with a row for each sparse dimension, and the values."""
    if x.is_sparse:
        indices = x._indices()
    else:
        is_plain = x.layout in (torch.sparse_csr, torch.sparse_csc)
        expect(is_plain and x.dim() == 2 + x.dense_dim())
        is_by_column = x.layout == torch.sparse_csc
        indices = torch._convert_indices_from_csr_to_coo(
            *compressed_parts(x), transpose=is_by_column
        )
    if checks:
        indices = torch.ops.torch_pjrt._checked_indices.default(indices, x.shape[: len(indices)])
    return indices, values_of(x)


def coo(
    indices: Tensor, values: Tensor, shape: Sequence[int], is_coalesced: bool = False
) -> Tensor:
    return torch.ops.aten._sparse_coo_tensor_with_dims_and_tensors.default(
        *(len(indices), len(shape) - len(indices), shape, indices, values),
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=is_coalesced,
    )


def compressed(offsets: Tensor, others: Tensor, values: Tensor, shape: Any, layout: Any) -> Tensor:
    return torch.ops.aten._sparse_compressed_tensor_unsafe.default(
        offsets, others, values, shape, dtype=values.dtype, layout=layout, device=values.device
    )


def with_values(x: Tensor, values: Tensor) -> Tensor:
    if x.is_sparse:
        return coo(x._indices().clone(), values, x.shape, x.is_coalesced())
    offsets, others = compressed_parts(x)
    return compressed(offsets.clone(), others.clone(), values, x.shape, x.layout)


def merged(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct entries followed by zeros, and how many the first are. It reads nothing."""
    indices, values = entries(x, checks=False)
    return torch.ops.torch_pjrt._coalesce_entries.default(indices, values, x.shape[: len(indices)])


def flat_places(indices: Tensor, shape: Sequence[int]) -> Tensor:
    places = indices.new_zeros(indices.size(1))
    for row, size in zip(indices, shape, strict=False):
        places = places * size + row
    return places


def values_at(x: Tensor, indices: Tensor) -> Tensor:
    """The elements, or for fewer indices than dimensions the slices, of any tensor."""
    if is_dense(x):
        if len(indices) == 0:
            return x.expand(indices.size(1), *x.shape).clone()
        return x.index_select(0, indices[0]) if len(indices) == 1 else x[tuple(indices)]
    expect(x.sparse_dim() == len(indices))
    own, values, count = merged(x)
    if len(values) == 0:
        return values.new_zeros((indices.size(1), *values.shape[1:]))
    is_distinct = torch.arange(len(values), device=values.device) < count
    places = torch.where(is_distinct, flat_places(own, x.shape), torch.iinfo(torch.int64).max)
    wanted = flat_places(indices, x.shape)
    found = torch.searchsorted(places, wanted).clamp(max=len(values) - 1)
    is_there = (places[found] == wanted).view(-1, *[1] * (values.dim() - 1))
    return torch.where(is_there, values[found], values.new_zeros(()))


def entries_at(x: Tensor, indices: Tensor) -> Tensor:
    """How many entries a COO tensor has at each place."""
    ones = indices.new_ones(x._nnz(), dtype=torch.int32)
    return values_at(coo(x._indices(), ones, x.shape[: x.sparse_dim()]), indices)


def assign(target: Tensor, result: Tensor) -> Tensor:
    """For an op in place, or with `out`."""
    if target.layout != result.layout or not torch.can_cast(result.dtype, target.dtype):
        raise UnsupportedError
    if is_dense(target):
        return target.resize_(result.shape).copy_(result)
    if not target.is_sparse:
        target.resize_as_sparse_(result)
        pairs = zip(compressed_parts(target), compressed_parts(result), strict=True)
        for own, new in (*pairs, (target.values(), result.values())):
            own.copy_(new)
        return target
    target.sparse_resize_and_clear_(result.shape, result.sparse_dim(), result.dense_dim())
    return target.copy_(result)
