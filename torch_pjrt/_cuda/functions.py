"""Points `torch.cuda` at `torch.tpu`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from torch_pjrt import _device
from torch_pjrt._cuda.callers import expects_cuda
from torch_pjrt._device._devices import index_of
from torch_pjrt._kernels.names import MULTIPROCESSORS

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
    return Properties(**own, major=major, minor=minor, multi_processor_count=MULTIPROCESSORS)


def _nested_memory_stats(device: Any = None) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, number in _device.memory_stats(device).items():
        *path, last = key.split(".")
        functools.reduce(lambda outer, name: outer.setdefault(name, {}), path, nested)[last] = (
            number
        )
    return nested


class _Generators(Sequence[torch.Generator]):
    """Making a generator opens the platform, so none is made until it is asked for."""

    def __len__(self) -> int:
        return _device.device_count()

    def __getitem__(self, index: Any) -> Any:
        return _device.default_generators[index]


_EXTRAS: dict[str, Callable[..., Any]] = {
    "CUDAGraph": _device.TPUGraph,
    "caching_allocator_disabled": contextlib.nullcontext,
    "caching_allocator_enable": _nothing,
    "can_device_access_peer": lambda device, peer_device: index_of(device) != index_of(peer_device),
    "device_memory_used": _device.memory_allocated,
    "get_allocator_backend": lambda: "native",
    "get_per_process_memory_fraction": lambda device=None: 1.0,
    "max_memory_cached": _device.max_memory_reserved,
    "memory_cached": _device.memory_reserved,
    "memory_stats_as_nested_dict": _nested_memory_stats,
    "reset_accumulated_host_memory_stats": _nothing,
    "reset_peak_host_memory_stats": _nothing,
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
    # These mark a run for Nsight.
    for name in ("start", "stop"):
        _dispatch_by_caller(torch.cuda.profiler, name, _nothing)
    _dispatch_by_caller(torch.cuda.profiler, "profile", _no_range)
    _dispatch_by_caller(torch.autograd.profiler, "emit_nvtx", lambda *_, **__: _no_range())
    torch.cuda.default_generators = _Generators()  # type: ignore[assignment]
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
