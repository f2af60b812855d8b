"""Acts on a module once it is imported, so that `import torch` need not import it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Action = Callable[[Any], None]


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self) -> None:
        self.waiting: dict[str, Action] = {}

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        action = self.waiting.pop(name, None)
        if action is None:
            return None
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.waiting[name] = action  # Finding a module does not always lead to importing it.
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec


_finder = _Finder()


def when_imported(name: str, action: Action) -> None:
    if name in sys.modules:
        action(sys.modules[name])
        return
    _finder.waiting[name] = action
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
