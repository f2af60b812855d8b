"""Points `torch.cuda` at `torch.tpu`."""

import contextlib
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from torch_pjrt import _device
from torch_pjrt._cuda.callers import expects_cuda

# Below 8, scripts choose float32. At 9, some fetch FlashAttention 3.
_CAPABILITY = (8, 0)

# What `install` put in place, by full name.
wrappers: dict[str, Callable[..., Any]] = {}


def _nothing(*_: Any, **__: Any) -> None:
    pass


class Properties(SimpleNamespace):
    """A class of its own, which Dynamo can take for a constant."""


def _properties(device: Any = None) -> Properties:
    major, minor = _CAPABILITY
    own = vars(_device.get_device_properties(device))
    return Properties(**own, major=major, minor=minor, multi_processor_count=1)


_EXTRAS: dict[str, Callable[..., Any]] = {
    "CUDAGraph": _device.TPUGraph,
    "get_device_capability": lambda device=None: _CAPABILITY,
    "get_device_properties": _properties,
    "ipc_collect": _nothing,
    "is_tf32_supported": lambda: True,
    "reset_max_memory_allocated": _device.reset_peak_memory_stats,
    "reset_max_memory_cached": _device.reset_peak_memory_stats,
    "set_per_process_memory_fraction": _nothing,
}


def install() -> None:
    shared = {name: getattr(_device, name) for name in _device.__all__ if hasattr(torch.cuda, name)}
    for name, ours in {**shared, **_EXTRAS}.items():
        theirs = getattr(torch.cuda, name)
        if not isinstance(theirs, type):
            for module in (torch.cuda, torch.cuda.graphs, torch.cuda.memory, torch.cuda.random):
                if getattr(module, name, None) is theirs:
                    _dispatch_by_caller(module, name, ours)
        elif theirs is not ours:
            # PyTorch subclasses these and tests for them, so the classes stay.
            theirs.__new__ = staticmethod(lambda _, *a, ours=ours, **k: ours(*a, **k))  # type: ignore[assignment]
    for name in ("range_push", "range_pop", "range_start", "range_end", "mark"):
        _dispatch_by_caller(torch.cuda.nvtx, name, _nothing)
    _dispatch_by_caller(torch.cuda.nvtx, "range", lambda *_, **__: _no_range())
    if torch.distributed.is_available():
        _dispatch_by_caller(torch.distributed, "is_nccl_available", lambda: True)


@contextlib.contextmanager
def _no_range() -> Any:
    yield


def _dispatch_by_caller(module: Any, name: str, ours: Callable[..., Any]) -> None:
    theirs = getattr(module, name)
    # Dynamo's guards call this one from PyTorch's frames, and CUDA's own would raise.
    is_always_ours = name == "current_device"

    @functools.wraps(theirs)
    def either(*args: Any, **kwargs: Any) -> Any:
        return (ours if is_always_ours or expects_cuda() else theirs)(*args, **kwargs)

    setattr(module, name, either)
    wrappers[f"{module.__name__}.{name}"] = either
