"""Mends what libraries assume of a device named "tpu". docs/libraries.md lists each adapter.

An adapter is a module here with the library's name. It has `VERSIONS`, the releases that it is
tested with, and `PATCHES`, which maps a module of the library to what is done once it is imported.
"""

import functools
import importlib
import logging
from importlib import metadata
from typing import Any

from torch_pjrt import _environment
from torch_pjrt._imports import Action, when_imported

LIBRARIES = (
    "accelerate",
    "diffusers",
    "lightning",
    "peft",
    "safetensors",
    "torchao",
    "transformers",
)
_SWITCH = "TORCH_PJRT_DISABLE_ADAPTERS"

log = logging.getLogger("torch_pjrt")


def install() -> None:
    for library in LIBRARIES:
        when_imported(library, functools.partial(_adapt, library))


def _is_off(library: str) -> bool:
    names = set(_environment.text(_SWITCH).lower().replace(",", " ").split())
    if unknown := names - {"all", *LIBRARIES}:
        log.warning(
            "torch-pjrt: %s takes all or any of %s, got %s",
            _SWITCH,
            ", ".join(LIBRARIES),
            ", ".join(sorted(unknown)),
        )
    return bool(names & {"all", library})


def _adapt(library: str, _: Any) -> None:
    from torch_pjrt._device import is_available

    if _is_off(library) or not is_available():
        return
    try:
        version = metadata.version(library)
    except metadata.PackageNotFoundError:  # A script's own module of that name.
        return
    from packaging.specifiers import SpecifierSet

    try:
        adapter = importlib.import_module(f"{__name__}.{library}")
    except ModuleNotFoundError:
        return
    if not SpecifierSet(adapter.VERSIONS).contains(version, prereleases=True):
        log.warning(
            "torch-pjrt: the adapter for %s is tested with %s, and this is %s; %s=%s turns it off",
            *(library, adapter.VERSIONS, version, _SWITCH, library),
        )
    for module, patch in adapter.PATCHES.items():
        when_imported(module, functools.partial(_apply, library, patch))


def _apply(library: str, patch: Action, module: Any) -> None:
    try:
        patch(module)
    except (AttributeError, ImportError) as error:  # The library must still import.
        log.warning("torch-pjrt: the adapter for %s no longer fits it: %s", library, error)
