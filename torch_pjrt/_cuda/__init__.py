"""Makes a script that was written for CUDA, or for TorchNeuron, use the "tpu" device."""

import functools
import importlib

import torch

_PARTS = "devices functions gpu_only typed_tensors dynamo neuron subsystems untranslatable"

_is_translating = False


def translate() -> None:
    global _is_translating
    for part in _PARTS.split():
        importlib.import_module(f"{__name__}.{part}").install()
    _is_translating = True


def is_translating() -> bool:
    return _is_translating


@functools.cache
def has_no_gpu() -> bool:
    """Whether a library's GPU kernels can only be meant for this device."""
    return _is_translating or not (torch.cuda.device_count() or torch.xpu.device_count())
