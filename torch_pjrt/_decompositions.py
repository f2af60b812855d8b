"""Ops that run as PyTorch's own decompositions, whose parts are recorded like any other op."""

import functools

import torch

# A name covers each of its overloads that has a decomposition and no lowering.
_OPS = """
"""


@functools.cache
def register() -> torch.library.Library:
    """The kernels last as long as the result, which the cache keeps."""
    library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in _OPS.split():
        packet = getattr(torch.ops.aten, name)
        for op in (getattr(packet, overload) for overload in packet.overloads()):
            decomposition = torch._decomp.decomposition_table.get(op)
            if decomposition and not any(
                has_kernel(op.name(), key) for key in ("PrivateUse1", "CompositeImplicitAutograd")
            ):
                library.impl(op, decomposition, "PrivateUse1")
    return library
