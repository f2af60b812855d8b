"""The names of `torch.cuda` that mean nothing without a GPU raise, and say what to do."""

import importlib
import inspect
from typing import Any, NoReturn

import torch

from torch_pjrt._base.patching import around
from torch_pjrt._cuda.callers import expects_cuda
from torch_pjrt._cuda.untranslatable import EXTENSIONS, CudaOnlyError

_ALLOCATOR = "the plugin allocates; make tensors with torch.empty, and read torch.tpu.memory_stats"
_NAMES = {
    _ALLOCATOR: (
        "CUDAPluggableAllocator MemPool caching_allocator_alloc caching_allocator_delete "
        "change_current_allocator memory_snapshot use_mem_pool"
    ),
    "use torch.profiler, or the cloud's own monitoring": (
        "clock_rate list_gpu_processes memory_usage power_draw temperature utilization"
    ),
    "use torch.tpu.Stream": "ExternalStream GreenContext get_stream_from_external",
    EXTENSIONS: "CudaError current_blas_handle current_solver_handle",
    "use a tensor's untyped_storage()": " ".join(
        name for name in torch.cuda.__all__ if name.endswith("Storage")
    ),
}
_MODULES = {
    "gds": "use torch.load or safetensors",
    "jiterator": "write the function with PyTorch's ops, which are fused",
    "nccl": "use torch.distributed",
    "tunable": "XLA chooses its own kernels, so remove the call",
}


class _Runtime:
    """What `cudart()` gives. Scripts call it to start and stop Nsight, which is not running."""

    def __getattr__(self, name: str) -> Any:
        if name in ("cudaProfilerStart", "cudaProfilerStop"):
            return lambda: 0
        if name.startswith("__"):
            raise AttributeError(name)
        raise CudaOnlyError(f"torch.cuda.cudart().{name}", EXTENSIONS)


def install() -> None:
    for alternative, names in _NAMES.items():
        for name in names.split():
            for module in (torch.cuda, torch.cuda.memory):
                _refuse(module, name, alternative)
    for short, alternative in _MODULES.items():
        module = importlib.import_module(f"torch.cuda.{short}")
        for name, value in list(vars(module).items()):
            is_own = callable(value) and getattr(value, "__module__", "") == module.__name__
            if is_own and (not name.startswith("_") or name.startswith("_create")):
                _refuse(module, name, alternative)

    @around(torch.cuda, "cudart")
    def _(original: Any) -> Any:
        return _Runtime() if expects_cuda() else original()

    @around(torch.cuda, "check_error")
    def _(original: Any, status: Any) -> None:
        if status != 0:
            original(status)


def _refuse(module: Any, name: str, alternative: str) -> None:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise CudaOnlyError(f"{module.__name__}.{name}", alternative)

    def refuse_script(original: Any, *args: Any, **kwargs: Any) -> Any:
        return refuse() if expects_cuda() else original(*args, **kwargs)

    value = getattr(module, name, None)
    if inspect.isclass(value):
        value.__new__ = staticmethod(refuse)  # type: ignore[method-assign]
        if hasattr(value, "create"):
            value.create = staticmethod(refuse)
    elif value is not None:
        around(module, name)(refuse_script)
