"""Keeps stand-in values out of the user's files.

A save that might hold one writes nothing. A file that was there before the plan is neither written,
replaced nor removed, whatever was to go in it.
"""

import builtins
import io
import os
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from torch_pjrt import _C
from torch_pjrt._imports import when_imported
from torch_pjrt._patching import around
from torch_pjrt._user_code import users_line


class FileGuard:
    def __init__(self, started: float, has_guessed: Callable[[], bool]) -> None:
        self.skipped: dict[str, str] = {}  # The user's line, for each path.
        self._started, self._has_guessed = started, has_guessed
        self._guard_opening()
        self._guard_removing()
        self._guard_saver(torch, "save", "obj", "f")
        when_imported(
            "safetensors.torch", lambda m: self._guard_saver(m, "save_file", "tensors", "filename")
        )
        when_imported("torch.distributed.checkpoint", self._guard_checkpoints)

    def _skip(self, path: Any) -> None:
        name = os.fsdecode(path) if _is_path(path) else str(path)
        if name not in self.skipped:
            self.skipped[name] = users_line()
            print(f"torch-pjrt: a plan saves nothing, so {name} is left as it is", file=sys.stderr)

    def _is_older(self, path: Any) -> bool:
        if not _is_path(path) or "__pycache__" in os.fsdecode(path):
            return False
        real = os.path.realpath(os.fsdecode(path))
        if real.startswith(_CACHES):
            return False
        if os.path.isdir(real):
            return any(map(self._is_older, Path(real).iterdir()))
        return os.path.isfile(real) and os.stat(real).st_ctime < self._started

    def _guard_opening(self) -> None:
        @around(io, "open")
        def _(original: Any, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if set(mode) & set("wa+") and self._is_older(file):
                self._skip(file)
                file, mode = (file, mode.replace("+", "")) if "r" in mode else (os.devnull, mode)
            return original(file, mode, *args, **kwargs)

        builtins.open = io.open

        @around(os, "fsync")
        def _(original: Any, file: Any) -> None:
            number = file if isinstance(file, int) else file.fileno()
            if not os.path.samestat(os.fstat(number), os.stat(os.devnull)):
                original(file)

    def _guard_removing(self) -> None:
        def remove(original: Any, path: Any, *args: Any, **kwargs: Any) -> None:
            if kwargs.get("dir_fd") is None and self._is_older(path):
                return self._skip(path)
            original(path, *args, **kwargs)

        def move(original: Any, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
            if os.fsdecode(src) in self.skipped or self._is_older(src) or self._is_older(dst):
                return self._skip(dst)
            return original(src, dst, *args, **kwargs)

        for owner, name in ((os, "remove"), (os, "unlink"), (shutil, "rmtree")):
            around(owner, name)(remove)
        for name in ("rename", "replace"):
            around(os, name)(move)
        around(shutil, "copyfile")(self._copy)

    def _copy(self, original: Any, src: Any, dst: Any, **kwargs: Any) -> Any:
        if os.fsdecode(src) not in self.skipped and not self._is_older(dst):
            return original(src, dst, **kwargs)
        self._skip(dst)
        return dst

    def _guard_saver(self, owner: Any, name: str, contents: str, destination: str) -> None:
        @around(owner, name)
        def _(original: Any, *args: Any, **kwargs: Any) -> Any:
            given = {**dict(zip((contents, destination), args, strict=False)), **kwargs}
            file = given[destination]
            if isinstance(file, io.BytesIO) or not (
                self._is_older(file) or self._has_guessed() or _holds_unknowns(given[contents])
            ):
                return original(*args, **kwargs)
            path = file if _is_path(file) else getattr(file, "name", file)
            return None if path == os.devnull else self._skip(path)

    def _guard_checkpoints(self, module: Any) -> None:
        def save(*_: Any, checkpoint_id: Any = None, storage_writer: Any = None, **__: Any) -> Any:
            self._skip(checkpoint_id or getattr(storage_writer, "path", "the checkpoint"))
            done: Future[None] = Future()
            done.set_result(None)
            return done

        for owner in (module, module.state_dict_saver):
            owner.save = owner.async_save = owner.save_state_dict = save


# Libraries must be able to update their own caches.
_HOME_CACHE = os.path.realpath(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
_CACHES = (
    *(os.path.join(_HOME_CACHE, name, "") for name in ("huggingface", "torch")),
    os.path.join(os.path.realpath(tempfile.gettempdir()), "torchinductor_"),
)


def _is_path(file: Any) -> bool:
    return isinstance(file, str | bytes | os.PathLike)


def _holds_unknowns(contents: Any) -> bool:
    tensors: list[torch.Tensor] = []

    class Finder(pickle.Pickler):
        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, torch.Tensor):
                return None
            tensors.append(item)
            return 0

    try:
        Finder(io.BytesIO()).dump(contents)
    except Exception:
        return True
    return any(not tensor.is_cpu or _C.is_hollow(tensor) for tensor in tensors)
