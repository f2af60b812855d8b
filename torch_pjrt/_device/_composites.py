"""Replaces PyTorch's composite ops that loop on the host, where their arguments are plain."""

from collections.abc import Callable
from typing import Any

import torch
from torch._C._dynamo import eval_frame

_COMPOSITES = (
    torch._C.DispatchKey.CompositeImplicitAutograd,
    torch._C.DispatchKey.CompositeExplicitAutograd,
)


def are_plain(*tensors: torch.Tensor) -> bool:
    """Whether they are ordinary tensors on the device, and nothing traces or transforms ops."""
    return (
        {type(x) for x in tensors} <= {torch.Tensor, torch.nn.Parameter}
        and all(
            x.device.type == "tpu" and not x.is_nested and not torch._is_functional_tensor(x)
            for x in tensors
        )
        and not torch._C._len_torch_dispatch_stack()
        and torch._C._functorch.peek_interpreter_stack() is None
        and torch.autograd.forward_ad._current_level < 0
    )


def replace(
    library: torch.library.Library, op: torch._ops.OpOverload, function: Callable[..., Any]
) -> None:
    """`function` is made of differentiable ops. It returns NotImplemented to leave a call to
    PyTorch's own kernels."""
    is_implicit = op.has_kernel_for_dispatch_key(_COMPOSITES[0])

    def kernel_for(key: str) -> Callable[..., Any]:
        # For the CPU, which no one has overridden, these are the kernels that every device shares.
        theirs = torch.library.get_kernel(op, key.replace("PrivateUse1", "CPU"))

        def kernel(keys: torch._C.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            if result is not NotImplemented:
                return result
            is_traced = torch._C._dispatch_tls_is_dispatch_key_included(
                torch._C.DispatchKey.PythonDispatcher
            )
            if is_implicit and is_traced:
                return op.decompose(*args, **kwargs)
            return theirs.call_boxed(keys, *args, **kwargs)

        # After a graph break, Dynamo would compile these frames as the user's.
        skip = eval_frame._FrameAction.SKIP
        eval_frame.set_code_exec_strategy(
            kernel.__code__, eval_frame._FrameExecStrategy(skip, skip)
        )
        return kernel

    # Inference mode passes over the first key.
    for key in ("AutogradPrivateUse1", "PrivateUse1"):
        library.impl(op, kernel_for(key), key, with_keyset=True)
