"""The platform plugin for vLLM. Only this module may be imported where vLLM is not installed."""

import importlib.metadata

from packaging.version import Version

RELEASE = "0.36.0"


def find_platform() -> str | None:
    """vLLM calls this through an entry point, on any machine that has both packages."""
    import torch

    if getattr(getattr(torch, "tpu", None), "__name__", None) != "torch_pjrt._device":
        return None
    # vLLM hides what this function raises, but not what the import of the platform does.
    return f"{__name__}.{'platform' if _is_supported() else 'other_release'}.TpuPlatform"


def _is_supported() -> bool:
    return Version(importlib.metadata.version("vllm")).public == RELEASE
