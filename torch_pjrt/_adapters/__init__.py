"""Patches what libraries assume of a device named "tpu". docs/guides/libraries.md lists them.

An adapter is a module here with the library's name. It has `VERSIONS`, the releases that it is
tested with, and `PATCHES`, which maps a module of the library to what is done once it is imported.
An adapter may be loaded in the middle of its library's import, so it never imports that library.
It makes its changes through `_base.patching`, so that a patch which fails halfway is undone.
"""

import functools
import importlib
import logging
from typing import Any

from torch_pjrt._base import environment
from torch_pjrt._base.imports import Action, when_imported
from torch_pjrt._base.patching import all_or_nothing

LIBRARIES = (
    "accelerate",
    "liger_kernel",
    "lightning",
    "peft",
    "safetensors",
    "torchao",
    "torchtitan",
    "torchvision",
    "transformers",
    "triton",
)
_OTHER_PACKAGES = {"lightning": ("lightning_fabric", "pytorch_lightning")}
_SWITCH = "TORCH_PJRT_DISABLE_ADAPTERS"

log = logging.getLogger("torch_pjrt")


def install() -> None:
    for library in LIBRARIES:
        for package in (library, *_OTHER_PACKAGES.get(library, ())):
            when_imported(package, functools.partial(_adapt, library))


@functools.cache
def _disabled() -> set[str]:
    names = set(environment.text(_SWITCH).lower().replace(",", " ").split())
    if unknown := names - {"all", *LIBRARIES}:
        log.warning(
            "torch-pjrt: %s takes all or any of %s, got %s",
            _SWITCH,
            ", ".join(LIBRARIES),
            ", ".join(sorted(unknown)),
        )
    return set(LIBRARIES) if "all" in names else names


def _is_among(version: str, versions: str) -> bool:
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion

    try:
        return SpecifierSet(versions).contains(version, prereleases=True)
    except InvalidVersion:
        return False


def _adapt(library: str, package: Any) -> None:
    from torch_pjrt._device import is_available

    version = getattr(package, "__version__", None)  # A script's own module of that name has none.
    if library == "liger_kernel":  # Nor has this one.
        from importlib import metadata

        version = next((found.version for found in metadata.distributions(name=library)), None)
    if version is None or library in _disabled() or not is_available():
        return
    adapter = importlib.import_module(f"{__name__}.{library}")
    if not _is_among(str(version), adapter.VERSIONS):
        log.warning(
            "torch-pjrt: the adapter for %s is tested with %s, and this is %s; %s=%s turns it off",
            *(package.__name__, adapter.VERSIONS, version, _SWITCH, library),
        )
    for module, patch in adapter.PATCHES.items():
        if module.partition(".")[0] == package.__name__:
            when_imported(module, functools.partial(_apply, library, patch))


def _apply(library: str, patch: Action, module: Any) -> None:
    try:
        with all_or_nothing():
            patch(module)
    except (AttributeError, ImportError) as error:  # The library must still import.
        log.warning("torch-pjrt: the adapter for %s no longer fits it: %s", library, error)
