"""A part of a step with fixed sizes: one upload, and one replay of a captured graph."""

import bisect
import logging
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from torch_pjrt._device import _state

log = logging.getLogger("torch_pjrt")

Item = TypeVar("Item")
Shapes = dict[str, tuple[int, ...]]


class Stage:
    """The function takes a tensor for each of the int32 and float32 inputs, by name, and writes
    its results into tensors that it keeps. The caller fills `inputs`, which are NumPy arrays."""

    def __init__(
        self,
        function: Callable[..., object],
        integers: Shapes,
        floats: Shapes | None = None,
        *,
        captures: bool,
    ) -> None:
        self._function, self._shapes, self._floats = (
            function,
            integers | (floats or {}),
            floats or {},
        )
        self._counts = [math.prod(shape) for shape in self._shapes.values()]
        self._on_host = torch.zeros(sum(self._counts), dtype=torch.int32)
        self._on_device = self._on_host.to("tpu")
        self._graph: Any = None
        self.inputs: dict[str, np.ndarray] = {
            name: part.numpy() for name, part in self._unpack(self._on_host).items()
        }
        if captures:
            self._capture()

    def _unpack(self, packed: torch.Tensor) -> dict[str, torch.Tensor]:
        parts = zip(self._shapes.items(), packed.split(self._counts), strict=True)
        return {
            name: (part.view(torch.float32) if name in self._floats else part).view(shape)
            for (name, shape), part in parts
        }

    def _call(self) -> None:
        # Each layer would read a view anew, and XLA could not tell that they all read the same.
        parts = self._unpack(self._on_device)
        self._function(**{name: part.clone() for name, part in parts.items()})

    def _capture(self) -> None:
        graph = torch.accelerator.Graph()
        graph.capture_begin()
        try:
            self._call()
        except NotImplementedError as error:
            log.warning("torch-pjrt: a step cannot be captured, so it is recorded anew: %s", error)
        else:
            self._graph = graph
        finally:
            graph.capture_end()

    def start(self) -> None:
        self._on_device.copy_(self._on_host)
        if self._graph is not None:
            self._graph.replay()
            return
        self._call()
        # Otherwise each pair of stages would have a program that holds an end of both.
        start_pending_work()


def start_pending_work() -> torch.Event:
    """Returns an event that follows that work. One that is not timed would start nothing."""
    event = torch.Event("tpu", enable_timing=True)
    event.record()
    return event


def bucket_sizes(largest: int, factor: int) -> list[int]:
    """A chip multiplies 16 rows as fast as one. The CPU plugin has a faster way for one alone."""
    sizes = [1, 16] if _state.platform_name() == "cpu" else [16]
    while sizes[-1] < largest:
        sizes.append(sizes[-1] * factor)
    return [*(size for size in sizes if size < largest), largest]


def smallest_that_holds(buckets: dict[int, Item], count: int) -> Item:
    sizes: Sequence[int] = list(buckets)
    return buckets[sizes[bisect.bisect_left(sizes, count)]]
