"""`torch.tpu`, which mirrors `torch.cuda`."""

from typing import Any as _Any

from torch import OutOfMemoryError

from torch_pjrt._base import _C
from torch_pjrt._device._devices import (
    current_device,
    device,
    device_of,
    get_amp_supported_dtype,
    get_device_name,
    get_device_properties,
    is_bf16_supported,
    set_device,
    synchronize,
)
from torch_pjrt._device._diagnostics import (
    fallbacks,
    get_sync_debug_mode,
    programs,
    set_sync_debug_mode,
)
from torch_pjrt._device._experts import ExpertRouting
from torch_pjrt._device._graphs import (
    TPUGraph,
    graph,
    graph_pool_handle,
    is_current_stream_capturing,
    make_graphed_callables,
)
from torch_pjrt._device._memory import (
    empty_cache,
    get_memory_info,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)
from torch_pjrt._device._paged_attention import paged_attention
from torch_pjrt._device._random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_pjrt._device._state import counters, device_count, init, is_available, is_initialized
from torch_pjrt._device._streams import (
    Event,
    Stream,
    StreamContext,
    current_stream,
    default_stream,
    set_stream,
    stream,
)

__all__ = [
    "Event",
    "ExpertRouting",
    "OutOfMemoryError",
    "Stream",
    "StreamContext",
    "TPUGraph",
    "counters",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "fallbacks",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_memory_info",
    "get_rng_state",
    "get_rng_state_all",
    "get_sync_debug_mode",
    "graph",
    "graph_pool_handle",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_current_stream_capturing",
    "is_initialized",
    "make_graphed_callables",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "memory_summary",
    "paged_attention",
    "programs",
    "reset_accumulated_memory_stats",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "set_sync_debug_mode",
    "stream",
    "synchronize",
]

# PyTorch calls these two by name.
_lazy_init = init
_is_in_bad_fork = _C.is_in_bad_fork


def __getattr__(name: str) -> _Any:
    if name == "_initialized":  # Activation checkpointing saves the random state only if so.
        return is_initialized()
    if name == "default_generators":
        return tuple(map(_C.default_generator, range(_C.device_count())))
    raise AttributeError(f"module 'torch.tpu' has no attribute {name!r}")
