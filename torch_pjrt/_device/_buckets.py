"""Declares a bucket of sizes to the core, by recording a graph at a few sizes in it.

The core guesses which of a program's numbers follow a size by comparing the sizes that it has met.
These samples show it the same numbers in every process, whatever each has run before.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

from torch_pjrt._base import _C

Symbol = Any
Values = dict[Symbol, int]
Probe = TypeVar("Probe")


def spread(tops: Values, lows: Values) -> list[Values]:
    """The last two differ by symbol, so that sizes which share a bucket are told apart."""
    ways: list[Callable[[int, int], int]] = [
        lambda top, _: top,
        lambda top, _: top - 1,
        lambda top, n: top * 3 // 4 - n,
        lambda top, n: top // 2 + 1 + n,
    ]
    return [
        {s: min(max(way(top, n), lows[s]), top) for n, (s, top) in enumerate(tops.items())}
        for way in ways
    ]


def declare(
    graph: _C.Graph,
    device: torch.device,
    probes: Iterable[Probe],
    arguments_at: Callable[[Probe], list[Any]],
    may_drop_largest: bool = True,
) -> list[tuple[Probe, list[Any]]]:
    """The largest probe comes first. Returns those that were used, with the graph's results."""
    samples, recorded = [], []
    for probe in probes:
        # A size may break a rule of the graph's, such as that 4 divides it.
        with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
            sample, results = graph.sample(arguments_at(probe))
            samples.append(sample)
            recorded.append((probe, results))
    # The largest size may be special, as when it takes all of a table. It is then exact.
    if may_drop_largest and samples[1:] and samples[0].skeleton != samples[1].skeleton:
        del samples[0], recorded[0]
    if samples:
        _C.declare_bucket(device.index, samples)
    return recorded
