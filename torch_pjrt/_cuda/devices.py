"""Device names, `.cuda()`, `.is_cuda`, and checkpoints that were saved on a GPU."""

import ctypes
import gc
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from torch_pjrt import _tools
from torch_pjrt._cuda.callers import expects_cuda, is_users_call


class _EitherName(str):
    """It is "tpu", so PyTorch accepts it back, but it passes a script's tests for "cuda" too."""

    def __eq__(self, other: object) -> bool:
        name = str(other) if isinstance(other, str) else None
        return name in ("tpu", "cuda") or (name == "neuron" and is_users_call())

    def __ne__(self, other: object) -> bool:
        return not (self == other or (other == "neuron" and is_users_call()))

    def __contains__(self, part: Any) -> bool:
        return part in "tpu" or part in "cuda"

    def startswith(self, *args: Any) -> bool:
        return "tpu".startswith(*args) or "cuda".startswith(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, ("tpu",)

    __hash__ = str.__hash__


def install() -> None:
    try:
        ctypes.c_bool.in_dll(ctypes.CDLL(None), "torch_pjrt_translates").value = True
    except ValueError:
        raise RuntimeError(f"torch-pjrt needs {_tools.PRELOADED} to stay in LD_PRELOAD") from None
    _widen_device_type()
    for kind in (torch.Tensor, FunctionalTensor):  # The second is what torch.compile traces.
        kind.cuda = _cuda  # type: ignore[method-assign]
    torch.Tensor.is_cuda = property(_is_cuda)  # type: ignore[assignment]
    torch.serialization.register_package(15, lambda _: None, _restore)  # Before CUDA's, at 20.


def _widen_device_type() -> None:
    original, either = vars(torch.device)["type"], _EitherName("tpu")

    def device_type(device: torch.device) -> Any:
        name = original.__get__(device)
        return either if name == "tpu" and expects_cuda() else name

    # The class is written in C and refuses assignment, so its dictionary is changed directly.
    gc.get_referents(vars(torch.device))[0]["type"] = property(device_type)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))


def _cuda(self: torch.Tensor, device: Any = None, non_blocking: bool = False, **rest: Any) -> Any:
    return self.to("tpu" if device is None else device, non_blocking=non_blocking, **rest)


def _is_cuda(self: torch.Tensor) -> bool:
    return self.device.type == "tpu" and expects_cuda()


def _restore(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    return torch.serialization.default_restore_location(storage, location.replace("cuda", "tpu"))
