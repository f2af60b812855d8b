"""What only a GPU can run raises an error with the user's line and the alternative."""

import builtins
import importlib.util
import logging
import sys
from typing import Any

import torch

from torch_pjrt._base.imports import when_imported
from torch_pjrt._base.patching import around
from torch_pjrt._base.user_code import is_user_file, user_line
from torch_pjrt._cuda import substitutions
from torch_pjrt._cuda.libraries import KNOWN
from torch_pjrt._cuda.optional_imports import has_fallback

EXTENSIONS = "write the op in PyTorch or Triton, or in JAX or Pallas with torch_pjrt.jax_op"

_CHECKED = {"flash_attn", "torch_neuronx", "triton"}
_CHECKED |= {name for name, library in KNOWN.items() if library.needs_cuda}

log = logging.getLogger("torch_pjrt")


class CudaOnlyError(RuntimeError):
    def __init__(self, what: str, alternative: str) -> None:
        self.line, self.message = user_line(), f"{what} needs an NVIDIA GPU; {alternative}"
        super().__init__(f"{self.line}: {self.message}")


class CudaOnlyImportError(CudaOnlyError, ModuleNotFoundError):
    """A script that guards the import then takes its own fallback."""


def install() -> None:
    original = builtins.__import__

    def checked_import(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        package = name.partition(".")[0] if level == 0 else ""
        if package not in _CHECKED or not is_user_file(
            (frame := sys._getframe(1)).f_code.co_filename
        ):
            return original(name, globals, locals, fromlist, level)
        if package == "torch_neuronx":
            return torch.get_device_module("tpu")
        library = KNOWN[package]
        if library.needs_cuda:
            raise CudaOnlyImportError(name, library.note)
        if package == "triton":
            _keep_fallback(frame.f_code.co_filename, frame.f_lineno)
        try:
            return original(name, globals, locals, fromlist, level)
        except ModuleNotFoundError as error:
            if error.name == "flash_attn":
                raise CudaOnlyImportError(name, library.note) from None
            raise

    builtins.__import__ = checked_import
    when_imported("torch.utils.cpp_extension", _refuse_extensions)


def _keep_fallback(file: str, line: int) -> None:
    """A script's own plain ops are faster here than its kernels."""
    if "triton" in substitutions.supplied or not has_fallback(file, line, "triton"):
        return
    if importlib.util.find_spec("triton") and "triton" not in substitutions.made:
        substitutions.note("triton", "the script's own fallback; --supply triton runs the kernels")
        log.warning(
            "torch-pjrt: %s:%d can do without Triton, so its import fails, because plain ops are "
            "faster here; `--supply triton` runs its kernels",
            *(file, line),
        )
    raise ModuleNotFoundError("No module named 'triton'", name="triton")


def _refuse_extensions(module: Any) -> None:
    @around(module, "load")
    def _(original: Any, name: str, sources: Any, *args: Any, **kwargs: Any) -> Any:
        files = [sources] if isinstance(sources, str) else sources
        if any(str(file).endswith((".cu", ".cuh")) for file in files):
            raise CudaOnlyError(f"the CUDA extension {name}", EXTENSIONS)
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
            raise CudaOnlyError(f"the CUDA extension {name}", EXTENSIONS)
        return original(name, cpp_sources, None, *args, **kwargs)
