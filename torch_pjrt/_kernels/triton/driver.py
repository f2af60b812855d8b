"""What scripts ask of Triton's driver, to choose their devices, grids and blocks."""

from types import SimpleNamespace
from typing import Any

import torch
from triton.backends.compiler import GPUTarget

from torch_pjrt import _device
from torch_pjrt._kernels import names

# Kernels are read as for an A100, whose TTIR has nothing that is particular to later GPUs.
TARGET = GPUTarget("cuda", 80, 32)


def _properties(_index: int) -> dict[str, int]:
    return {
        "multiprocessor_count": names.MULTIPROCESSORS,
        "max_num_regs": 65536,
        "max_shared_mem": 166912,
        "warpSize": TARGET.warp_size,
    }


class Driver:
    utils = SimpleNamespace(get_device_properties=_properties)

    def get_current_target(self) -> Any:
        return TARGET

    def get_active_torch_device(self) -> torch.device:
        return torch.device("tpu", _device.current_device())

    def get_current_device(self) -> int:
        return _device.current_device()

    def set_current_device(self, index: int) -> None:
        _device.set_device(index)

    def get_current_stream(self, _index: int | None = None) -> int:
        return 0

    def get_device_capability(self, _index: int | None = None) -> tuple[int, int]:
        return divmod(TARGET.arch, 10)

    def get_device_interface(self) -> Any:
        return _device

    def get_benchmarker(self) -> Any:
        from triton.testing import do_bench

        return do_bench

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(1, device="tpu")

    def clear_cache(self, cache: torch.Tensor) -> None:
        cache.zero_()
