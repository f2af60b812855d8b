"""Pads a function whose input has `mark_dynamic` to fixed buckets, from its first call.

The core guesses which of a program's numbers follow a size by comparing the sizes that it has met.
Here the graph is symbolic, so it is recorded, without running, at a few sizes of the bucket. That
shows the core the same numbers in every process, whatever each has run before.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import GraphModule, Node

from torch_pjrt._base import _C

Role = Literal["forward", "backward", "inference"]
Symbol = Any  # SymPy's.
Values = dict[Symbol, int]


class _Probe(NamedTuple):
    values: Values
    saved: dict[str, Any]  # The forward graph's results, by the names that the backward one reads.


def has_declared_size(inputs: Sequence[Any]) -> bool:
    return any(getattr(x, "_dynamo_dynamic_indices", None) for x in inputs)


class DeclaredSizes:
    """The buckets that one function has declared."""

    def __init__(self) -> None:
        self._declared: set[tuple[int, ...]] = set()
        self._awaiting_backward: list[list[_Probe]] = []

    def declarer(
        self, role: Role, module: GraphModule, graph: _C.Graph
    ) -> Callable[[list[Any]], None]:
        """Call the result with the graph's arguments, before each call of the graph."""
        inputs = list(module.graph.find_nodes(op="placeholder"))
        names = [getattr(node, "name", "") for node in module.graph.output_node().args[0]]  # type: ignore[union-attr]
        positions = {
            node.meta["val"].node.expr: position
            for position, node in enumerate(inputs)
            if isinstance(node.meta.get("val"), torch.SymInt)
        }
        bounds = _bounds_of_sizes(inputs)
        bounds = {symbol: bounds[symbol] for symbol in positions if symbol in bounds}

        def declare(probes: list[_Probe], arguments: list[Any]) -> list[_Probe]:
            samples, recorded = [], []
            for probe in probes:
                # A size may break a rule of the graph's, such as that 4 divides it.
                with contextlib.suppress(RuntimeError, IndexError, ValueError, TypeError):
                    given = [
                        _argument(*pair, probe) for pair in zip(inputs, arguments, strict=False)
                    ]
                    sample, results = graph.sample(given + arguments[len(given) :])
                    samples.append(sample)
                    recorded.append(_Probe(probe.values, dict(zip(names, results, strict=True))))
            # The largest size may be special, as when it takes all of a table. It is then exact.
            if role != "backward" and samples[1:] and samples[0].skeleton != samples[1].skeleton:
                del samples[0], recorded[0]
            if samples:
                device = next(x.device for x in arguments if isinstance(x, torch.Tensor))
                _C.declare_bucket(device.index, samples)
            return recorded

        def forward(arguments: list[Any]) -> None:
            tops = {
                symbol: min(_C.bucket_of(arguments[positions[symbol]]), high)
                for symbol, (_, high) in bounds.items()
            }
            if (bucket := tuple(tops.values())) not in self._declared:
                self._declared.add(bucket)
                now = {symbol: arguments[position] for symbol, position in positions.items()}
                probes = [_Probe(now | values, {}) for values in [*_spread(tops, bounds), now]]
                recorded = declare(probes, arguments)
                if role == "forward":
                    self._awaiting_backward.append(recorded)

        def backward(arguments: list[Any]) -> None:
            while self._awaiting_backward:
                declare(self._awaiting_backward.pop(), arguments)

        return backward if role == "backward" else forward


def _bounds_of_sizes(inputs: list[Node]) -> dict[Symbol, tuple[int, int]]:
    bounds = {}
    for node in inputs:
        for size in getattr(node.meta.get("val"), "shape", ()):
            for symbol in size.node.expr.free_symbols if isinstance(size, torch.SymInt) else ():
                limits = size.node.shape_env.var_to_range[symbol]
                bounds[symbol] = int(max(limits.lower, 2)), int(min(limits.upper, 2**62))
    return bounds


def _spread(tops: Values, bounds: dict[Symbol, tuple[int, int]]) -> list[Values]:
    """The last two differ by symbol, so that sizes which share a bucket are told apart."""
    ways: list[Callable[[int, int], int]] = [
        lambda top, _: top,
        lambda top, _: top - 1,
        lambda top, n: top * 3 // 4 - n,
        lambda top, n: top // 2 + 1 + n,
    ]
    return [
        {s: min(max(way(top, n), bounds[s][0]), top) for n, (s, top) in enumerate(tops.items())}
        for way in ways
    ]


def _argument(node: Node, actual: Any, probe: _Probe) -> Any:
    def evaluated(number: Any) -> int:
        is_symbolic = isinstance(number, torch.SymInt)
        return int(number.node.expr.xreplace(probe.values) if is_symbolic else number)

    traced = node.meta.get("val")
    if node.name in probe.saved:
        return probe.saved[node.name]
    if isinstance(traced, torch.SymInt):
        return evaluated(traced)
    if not isinstance(traced, torch.Tensor) or all(type(size) is int for size in traced.shape):
        return actual
    sizes, strides = (list(map(evaluated, numbers)) for numbers in (traced.shape, traced.stride()))
    return actual.new_empty_strided(sizes, strides)
