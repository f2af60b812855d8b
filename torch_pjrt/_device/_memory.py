"""Memory statistics: those of `torch.accelerator`, with `torch.cuda`'s arguments.

Asking starts pending work. Peaks include the temporaries of programs.
"""

from typing import Any

import torch
from torch.types import Device

from torch_pjrt._device import _state
from torch_pjrt._device._devices import index_of

_MIB = 2**20


def memory_stats(device: Device = None) -> dict[str, Any]:
    """The keys of `torch.cuda.memory_stats`; empty before the device is first used."""
    return torch.accelerator.memory_stats(index_of(device))


def memory_allocated(device: Device = None) -> int:
    """The bytes that tensors hold now."""
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: Device = None) -> int:
    """The most bytes that were held at once."""
    return torch.accelerator.max_memory_allocated(index_of(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    """Sets each peak to its present level."""
    if _state.is_initialized():
        torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: Device = None) -> None:
    """Sets the totals of what was allocated and freed to zero."""
    if _state.is_initialized():
        torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The device's free and total bytes."""
    return torch.accelerator.get_memory_info(index_of(device))


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    """A table of the memory statistics. `abbreviated` leaves out the counts of buffers."""
    free, total = mem_get_info(device)
    stats = memory_stats(device)

    def row(title: str, key: str, unit: int, digits: int) -> str:
        figures = (stats[f"{key}.all.{kind}"] for kind in ("current", "peak", "allocated", "freed"))
        return f"{title:<16}" + "".join(f"{n / unit:>14,.{digits}f}" for n in figures)

    titles = "".join(f"{title:>14}" for title in ("Now", "Peak", "Allocated", "Freed"))
    rows = [
        f"tpu:{index_of(device)} has {free / _MIB:,.1f} MiB free of {total / _MIB:,.1f} MiB",
        " " * 16 + titles,
        row("Memory (MiB)", "allocated_bytes", _MIB, 2),
    ]
    return "\n".join(rows if abbreviated else [*rows, row("Buffers", "allocation", 1, 0)]) + "\n"


# Freed buffers go straight back to the plugin, so nothing is reserved beyond what is allocated.
memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated
get_memory_info = mem_get_info
empty_cache = torch.accelerator.empty_cache
