"""Sparse tensors. They are PyTorch's own, whose indices and values are dense ones on the device.

An op has a kernel here, or borrows the CPU's where that only calls dense ops, or runs on the CPU.
"""

import functools

import torch
from torch import Tensor

from torch_pjrt._base import _C
from torch_pjrt._device._sparse import arithmetic, conversions, fallback, products, reductions
from torch_pjrt._device._sparse.kernels import COMPRESSED, COO, DENSE, KERNELS

__all__ = ["arithmetic", "conversions", "products", "reductions"]  # These fill in `KERNELS`.

_UNARY = (
    "abs asin asinh atan atanh ceil conj_physical deg2rad erf erfinv expm1 floor frac isinf isnan "
    "isneginf isposinf log1p neg rad2deg relu round sgn sign signbit sin sinh sqrt tan tanh "
    "threshold_backward trunc"
)
_SHARED = (
    f"{_UNARY} _nnz clone copy dense_dim empty empty_like resize_as_sparse sparse_dim values zero"
)
# By the device's key: the CPU's, and the ops with all their overloads and in-place forms.
_BORROWED = {
    COO: (
        "SparseCPU",
        f"{_SHARED} _coalesced _dimI _dimV _indices _values any cat copy_sparse_to_sparse div "
        "indices is_coalesced nan_to_num permute pow unsqueeze view_as_complex view_as_real zeros "
        "_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors "
        "sparse_resize sparse_resize_and_clear sub _sparse_broadcast_to _to_dense",
    ),
    COMPRESSED: (
        "SparseCsrCPU",
        f"{_SHARED} _conj_physical angle ccol_indices col_indices crow_indices fill normal resize "
        "row_indices",
    ),
}


def _fake_entries(grad: Tensor, ids: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    count = ids.numel()
    return ids.new_empty((1, count), dtype=torch.int64), grad.new_empty((count, grad.size(-1)))


@functools.cache
def register() -> list[torch.library.Library]:
    """The kernels last as long as the result, which the cache keeps."""
    library, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for (op, key), kernel in KERNELS.items():
        library.impl(op, functools.partial(fallback.unless_supported, op, kernel), key)
    own = {(op.name(), key) for op, key in KERNELS}
    for key, (cpu_key, borrowed) in _BORROWED.items():
        others.fallback(fallback.run_on_cpu, key)
        for name in torch._C._dispatch_get_registrations_for_dispatch_key(cpu_key):
            namespace, _, short = name.partition("::")
            packet, _, overload = short.partition(".")
            if namespace != "aten" or (name, key) in own:
                continue
            if packet.removesuffix("_") in borrowed.split():
                _C.borrow_kernel(name, cpu_key, key)
            else:
                # A kernel that serves all backends would come before the fallback.
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(op, functools.partial(fallback.run_on_cpu, op), key)
    for layout in ("bsr", "bsc"):
        op = getattr(torch.ops.aten, f"_to_sparse_{layout}").default
        library.impl(op, functools.partial(fallback.run_on_cpu, op), DENSE)
    for name in ("_embedding_entries", "_embedding_bag_entries"):
        torch.library.register_fake(f"torch_pjrt::{name}", _fake_entries)
    return [library, others]
