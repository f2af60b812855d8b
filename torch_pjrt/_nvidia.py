"""NVIDIA's wheels put their libraries where the loader does not look."""

import ctypes
import importlib.util
from pathlib import Path

# Each comes after those that it needs.
_LIBRARIES = "cudart nvJitLink nvrtc cublasLt cublas cusparse cusolver cufft cudnn cupti nccl"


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
