"""Runs an op with sparse arguments on the CPU. PyTorch's own fallback takes only dense ones."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_pjrt._base import _C
from torch_pjrt._device._sparse.kernels import Kernel, UnsupportedError, assign, compressed_parts


def unless_supported(op: Any, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return kernel(*args, **kwargs)
    except UnsupportedError:
        pass
    return run_on_cpu(op, *args, **kwargs)


def _checked_copy(x: Tensor) -> Tensor:
    """The CPU's kernels trust the indices, and crash on bad ones."""
    x = x.cpu()
    if x.is_sparse:
        torch._validate_sparse_coo_tensor_args(x._indices(), x._values(), x.shape)
    elif x.layout != torch.strided:
        offsets, others = compressed_parts(x)
        is_by_row = x.layout in (torch.sparse_csr, torch.sparse_bsr)
        batch = offsets.dim() - 1
        size = x.size(batch + is_by_row)
        if x.layout in (torch.sparse_bsr, torch.sparse_bsc):
            size //= x.values().size(batch + 1 + is_by_row)
        ends = offsets[..., :1].ne(0) | offsets[..., -1:].ne(others.size(-1))
        if ends.any() or offsets.diff().lt(0).any() or (others.lt(0) | others.ge(size)).any():
            raise IndexError(
                f"a {x.layout} tensor of shape {list(x.shape)} needs compressed indices that rise "
                f"from 0 to {others.size(-1)}, and other indices from 0 to {size - 1}"
            )
    return x


def run_on_cpu(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    devices = {x.device for x in tensors if x.dim() or not x.is_cpu}
    if len(devices) > 1:
        listed = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(
            f"{op.name()}: Expected all tensors to be on the same device, got {listed}"
        )
    device = next(iter(devices), kwargs.get("device"))
    _C.note_fallback(op.name(), "it has no lowering for these sparse tensors")
    copies = {id(x): _checked_copy(x) for x in tensors}
    on_cpu = tree_map_only(Tensor, lambda x: copies[id(x)], (args, kwargs))
    cpu_args, cpu_kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), on_cpu)
    results = op(*cpu_args, **cpu_kwargs)

    parameters = op._schema.arguments
    given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
    written = tree_leaves([given[p.name] for p in parameters if p.is_write])
    originals = {id(copies[id(x)]): assign(x, copies[id(x)].to(x.device)) for x in written}

    def moved(x: Tensor) -> Tensor:
        return originals[id(x)] if id(x) in originals else x.to(device)

    return tree_map_only(Tensor, moved, results)
