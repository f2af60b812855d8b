"""Answers `import flash_attn`, if the real package is installed or the user has asked for ours.

Otherwise a script that looks for it would leave its own fallback for a path that reads the device.
"""

import importlib
import importlib.abc
import os
import sys
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from torch_pjrt._cuda import substitutions

_NAME = "flash_attn"
_MODULES = {
    _NAME: "interface",
    f"{_NAME}.flash_attn_interface": "interface",
    f"{_NAME}.bert_padding": "padding",
    f"{_NAME}.layers": None,
    f"{_NAME}.layers.rotary": "rotary",
}


def _version() -> str | None:
    try:
        return metadata.version(_NAME)
    except metadata.PackageNotFoundError:
        return None


class _Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        real = PathFinder.find_spec(name, path)
        folders = list((real and real.submodule_search_locations) or [])
        if name == _NAME:
            files = (os.path.join(folder, "flash_attn_interface.py") for folder in folders)
            is_installed = any(map(os.path.exists, files)) or bool(real and _version())
            if not is_installed and _NAME not in substitutions.supplied:
                return None
        elif getattr(sys.modules[_NAME], "__loader__", None) is not self:
            return None  # The script has a package of that name.
        spec = ModuleSpec(name, self)
        if any(other.startswith(f"{name}.") for other in _MODULES):
            # The real package's other modules are Python and Triton, which run as they are.
            spec.submodule_search_locations = folders
        return spec

    def exec_module(self, module: ModuleType) -> None:
        if source := _MODULES[module.__name__]:
            ours = importlib.import_module(f"{__package__}.{source}")
            vars(module).update({name: getattr(ours, name) for name in ours.__all__})
        if module.__name__ == _NAME:
            substitutions.note(_NAME, "the device's attention, with the same functions")
            if version := _version():
                vars(module)["__version__"] = version


def install() -> None:
    sys.meta_path.insert(0, _Finder())
