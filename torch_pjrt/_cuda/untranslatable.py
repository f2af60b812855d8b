"""What only a GPU can run raises an error with the user's line and the alternative."""

import builtins
import sys
from typing import Any

import torch

from torch_pjrt._base.imports import when_imported
from torch_pjrt._base.patching import around
from torch_pjrt._base.user_code import is_user_file, user_line
from torch_pjrt._cuda.libraries import KNOWN

_EXTENSIONS = "write the op in PyTorch, or in JAX or Pallas with torch_pjrt.jax_op"


class CudaOnlyError(RuntimeError):
    def __init__(self, what: str, alternative: str) -> None:
        self.line, self.message = user_line(), f"{what} needs an NVIDIA GPU; {alternative}"
        super().__init__(f"{self.line}: {self.message}")


class CudaOnlyImportError(CudaOnlyError, ImportError):
    """A script that guards the import then takes its own fallback."""


def install() -> None:
    original = builtins.__import__

    def checked_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        library = KNOWN.get(name.partition(".")[0]) if level == 0 else None
        if library and library.needs_cuda and is_user_file(sys._getframe(1).f_code.co_filename):
            raise CudaOnlyImportError(name, library.note)
        if name == "torch_neuronx" and is_user_file(sys._getframe(1).f_code.co_filename):
            return torch.get_device_module("tpu")
        return original(name, globals, locals, fromlist, level)

    builtins.__import__ = checked_import
    when_imported("torch.utils.cpp_extension", _refuse_extensions)


def _refuse_extensions(module: Any) -> None:
    @around(module, "load")
    def _(original: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        files = [sources] if isinstance(sources, str) else sources
        if any(str(file).endswith((".cu", ".cuh")) for file in files):
            raise CudaOnlyError(f"the CUDA extension {name}", _EXTENSIONS)
        return original(name, sources, *args, **kwargs)

    @around(module, "load_inline")
    def _(
        original: Any,
        name: str,
        cpp_sources: Any,
        cuda_sources: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if cuda_sources:
            raise CudaOnlyError(f"the CUDA extension {name}", _EXTENSIONS)
        return original(name, cpp_sources, None, *args, **kwargs)
