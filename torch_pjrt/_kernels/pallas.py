"""Whether the Pallas kernels that come with JAX can be used, and their StableHLO."""

import contextlib
import functools
import importlib
import importlib.util
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any

from torch_pjrt._base import _C

log = logging.getLogger("torch_pjrt")

_thread = threading.local()


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """For programs that are kept: a Mosaic kernel is tied to libtpu's version."""
    _thread.is_disabled = True
    try:
        yield
    finally:
        _thread.is_disabled = False


def has(module: str, *functions: str) -> bool:
    return not getattr(_thread, "is_disabled", False) and _can_import(module, functions)


@functools.cache
def _can_import(module: str, functions: tuple[str, ...]) -> bool:
    if importlib.util.find_spec("jax") is None:
        return False
    try:
        found = importlib.import_module(f"jax.experimental.pallas.ops.tpu.{module}")
        importlib.import_module("torch_pjrt._kernels.from_jax")
        for name in functions:
            getattr(found, name)
    except (ImportError, AttributeError) as error:
        log.warning("torch-pjrt: this JAX's %s cannot be used: %s", module, error)
        return False
    return True


def module_of(function: Callable[..., Any], for_tpu: bool, arguments: list[Any]) -> _C.Module:
    from torch_pjrt._kernels import definition, from_jax, text

    given = [definition.meta_tensor(argument) for argument in arguments]
    return text.Text(from_jax.write(function, for_tpu, given)).module()
