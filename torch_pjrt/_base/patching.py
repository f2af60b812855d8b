"""Changes other packages' functions and tables."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

_MISSING = object()


class _Changes(threading.local):
    undo: list[Callable[[], Any]] | None = None


_changes = _Changes()


@contextlib.contextmanager
def all_or_nothing() -> Iterator[None]:
    """If the block raises, what it changed through this module is put back."""
    undo: list[Callable[[], Any]] = []
    outer, _changes.undo = _changes.undo, undo
    try:
        yield
    except BaseException:
        for step in reversed(undo):
            step()
        raise
    finally:
        _changes.undo = outer


def _on_failure(step: Callable[[], Any]) -> None:
    if _changes.undo is not None:
        _changes.undo.append(step)


def assign(owner: Any, name: str, value: Any) -> None:
    old = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    _on_failure(lambda: delattr(owner, name) if old is _MISSING else setattr(owner, name, old))


def assign_item(table: MutableMapping[Any, Any], key: Any, value: Any) -> None:
    old = table.get(key, _MISSING)
    table[key] = value
    _on_failure(lambda: table.pop(key) if old is _MISSING else table.update({key: old}))


def around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """The decorated function takes the place of `owner.name`, and gets the original first."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        assign(owner, name, wrapper)

    return install
