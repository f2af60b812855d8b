"""Liger chooses its kernels by vendor, and has none for the device."""

import functools
from collections.abc import Callable
from typing import Any

from torch_pjrt import _cuda
from torch_pjrt._cuda import substitutions
from torch_pjrt._substitutes import liger

VERSIONS = "~=0.8.7"

_NAME = "tpu"


def _add_vendor(backends: Any) -> None:
    if not _cuda.has_no_gpu():
        return
    devices = ("cuda", "cpu")  # What Liger takes the machine to have, with `run` and without.
    backends.register_impl(backends.ImplInfo(_NAME, devices, devices, liger.__name__))
    substitutions.note(f"Liger's {', '.join(liger.OPS)}", "plain ops")


def _without_mode(function: Callable[..., Any], *args: Any, mode: Any = None, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _add_to_dispatcher(backends: Any) -> None:
    """Some of its layers ask this, and not the vendor's classes."""
    if not _cuda.has_no_gpu():
        return
    for name, (_, function) in liger.OPS.items():
        register = backends.register_op(
            name, impl_name=_NAME, capability=backends.Capability(), preference_rank=0
        )
        register(functools.partial(_without_mode, function))


PATCHES = {"liger_kernel.ops.backends": _add_vendor, "liger_kernel.backends": _add_to_dispatcher}
