"""Sends the device's tensors to other processes by value, since no memory can be shared."""

import contextlib
import io
import pickle
from multiprocessing import queues
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from torch.multiprocessing import reductions

from torch_pjrt._base import _C
from torch_pjrt._base.patching import around

_MARK = "_was_shared"


def _rebuild(data: np.ndarray, device: str) -> torch.UntypedStorage:
    return torch.from_numpy(data).to(device).untyped_storage()


def _reduce(storage: torch.UntypedStorage) -> Any:
    """Views of one storage that are sent together stay views of one."""
    if storage.device.type != "tpu":
        return reductions.reduce_storage(storage)
    if getattr(storage, _MARK, False):
        raise RuntimeError(
            f"share_memory_() was called on this tensor, but processes cannot share memory on "
            f"{storage.device}, so one side's writes would be lost. Share a CPU tensor, or send "
            "clone() for a copy"
        )
    data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage.cpu()).numpy()
    return _rebuild, (data, str(storage.device))


class _Finder(pickle.Pickler):
    found = False

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor | torch.UntypedStorage):
            self.found = self.found or value.device.type == "tpu"
            return tuple, ()
        return NotImplemented


def _holds_device_tensor(value: Any) -> bool:
    finder = _Finder(io.BytesIO(), 5, buffer_callback=lambda _: None)
    with contextlib.suppress(
        Exception
    ):  # The queue's own pickler may take it, or will say why not.
        finder.dump(value)
    return finder.found


class _Pickled:
    def __init__(self, value: Any) -> None:
        self._data = bytes(ForkingPickler.dumps(value))

    def __reduce__(self) -> Any:
        return pickle.loads, (self._data,)


def install() -> None:
    ForkingPickler.register(torch.UntypedStorage, _reduce)

    @around(torch.UntypedStorage, "share_memory_")
    def _(original: Any, storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
        if storage.device.type == "tpu":
            setattr(storage, _MARK, True)
        return original(storage, *args, **kwargs)

    # A queue pickles later, in a thread, which would see later writes and only print an error.
    def put(original: Any, queue: Any, obj: Any, *args: Any, **kwargs: Any) -> None:
        is_ours = not _C.is_in_bad_fork() and _holds_device_tensor(obj)
        original(queue, _Pickled(obj) if is_ours else obj, *args, **kwargs)

    for kind in (queues.Queue, queues.JoinableQueue):
        around(kind, "put")(put)
