"""NVIDIA's GPUs, and its wheels, whose libraries are where the loader does not look."""

import ctypes
import importlib.util
import itertools
import os
from pathlib import Path

DEVICES = Path("/dev")

# Each comes after those that it needs.
_LIBRARIES = "cudart nvJitLink nvrtc cublasLt cublas cusparse cusolver cufft cudnn cupti nccl"


def count_gpus() -> int:
    import torch

    if torch.version.cuda:
        return torch.cuda.device_count()
    # The plugin needs no CUDA build of PyTorch.
    present = len(list(DEVICES.glob("nvidia[0-9]*")))
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return present
    names = (name.strip() for name in visible.split(","))
    valid = itertools.takewhile(lambda name: name and not name.startswith("-"), names)
    return min(len(list(valid)), present)


def load_libraries() -> None:
    """One that no wheel holds is left to the system's own CUDA."""
    spec = importlib.util.find_spec("nvidia")
    roots = [Path(root) for root in (spec and spec.submodule_search_locations) or []]
    for name in _LIBRARIES.split():
        if found := [path for root in roots for path in root.glob(f"*/lib/lib{name}.so.*")]:
            try:
                ctypes.CDLL(str(max(found)))
            except OSError as error:
                raise RuntimeError(f"cannot load NVIDIA's {name}: {error}") from None
