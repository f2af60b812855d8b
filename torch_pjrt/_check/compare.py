"""Repeats each op on the CPU, from the same inputs, until one gives another result."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from torch_pjrt import _C
from torch_pjrt._check.findings import Finding

# A share of the largest element, so that sums in another order pass.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3, torch.complex64: 1e-3}
_NARROW_TOLERANCE = 3e-2
# Their results are not defined, or not unique.
_ARBITRARY = ("empty", "resize", "set_", "svd", "eig", "_qr", "record_stream", "pin_memory")


class Comparison(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.first: Finding | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # A subclass, such as DTensor, comes back as plain tensors.
        kwargs = kwargs or {}
        if (
            self.first
            or not _is_comparable(op)
            or not any(map(_is_ours, tree_leaves((args, kwargs))))
        ):
            return op(*args, **kwargs)
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        result = op(*args, **kwargs)
        try:
            expected = op(*host_args, **host_kwargs)
        except (RuntimeError, TypeError):
            return result  # The CPU has no kernel for it.
        ours, theirs = (args, host_args) if result is None else (result, expected)
        if op.overloadpacket in (torch.ops.aten.sort, torch.ops.aten.topk):
            ours, theirs = ours[0], theirs[0]  # Ties may come in any order.
        for a, b in zip(tree_leaves(ours), tree_leaves(theirs), strict=False):
            if _is_ours(a) and isinstance(b, torch.Tensor) and (gap := _departure(a.cpu(), b)):
                self.first = Finding("differs", _C.user_line(), f"{op}: {gap}")
                break
        return result


def _is_comparable(op: Any) -> bool:
    return not (
        "c10d" in op.namespace
        or op.is_view
        or torch.Tag.nondeterministic_seeded in op.tags
        or torch.Tag.inplace_view in op.tags
        or any(word in op.name() for word in _ARBITRARY)
    )


def _is_ours(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.device.type == "tpu"


def _on_host(x: Any) -> Any:
    if isinstance(x, torch.device):
        return torch.device("cpu")
    return x.to("cpu", copy=True) if isinstance(x, torch.Tensor) else x


def _departure(ours: torch.Tensor, theirs: torch.Tensor) -> str | None:
    if ours.numel() == 0 or theirs.numel() == 0:
        return None  # Statistics that only some kernels save.
    if ours.shape != theirs.shape:
        return f"its shape is {list(ours.shape)}, and the CPU's {list(theirs.shape)}"
    if ours.is_floating_point() or ours.is_complex():
        share = _TOLERANCES.get(theirs.dtype, _NARROW_TOLERANCE)
        wide = torch.complex128 if ours.is_complex() else torch.float64
        ours, theirs = ours.to(wide), theirs.to(wide)
        largest = theirs.abs().nan_to_num(0, 0).max().item()
        agrees = torch.isclose(ours, theirs, 0, share * largest + 1e-6, equal_nan=True)
    else:
        agrees = ours == theirs
    if agrees.all():
        return None
    index = tuple((~agrees).nonzero()[0].tolist())
    a, b = ours[index].item(), theirs[index].item()
    return f"element {list(index)} is {a:.6g}, and the CPU's {b:.6g}"
