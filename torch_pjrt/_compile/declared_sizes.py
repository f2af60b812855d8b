"""Pads a function whose input has `mark_dynamic` to fixed buckets, from its first call.

The graph is symbolic, so it can be recorded, without running, at other sizes of each new bucket.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch.fx import GraphModule, Node

from torch_pjrt._base import _C
from torch_pjrt._device import _buckets
from torch_pjrt._device._buckets import Symbol, Values

Role = Literal["forward", "backward", "inference"]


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
            def arguments_at(probe: _Probe) -> list[Any]:
                given = [_argument(*pair, probe) for pair in zip(inputs, arguments, strict=False)]
                return given + arguments[len(given) :]

            devices = (x.device for x in arguments if isinstance(x, torch.Tensor))
            device = next(devices, torch.device("tpu"))
            used = _buckets.declare(graph, device, probes, arguments_at, role != "backward")
            return [_Probe(p.values, dict(zip(names, made, strict=True))) for p, made in used]

        def forward(arguments: list[Any]) -> None:
            tops = {
                symbol: min(_C.bucket_of(arguments[positions[symbol]]), high)
                for symbol, (_, high) in bounds.items()
            }
            if (bucket := tuple(tops.values())) not in self._declared:
                self._declared.add(bucket)
                now = {symbol: arguments[position] for symbol, position in positions.items()}
                others = _buckets.spread(tops, {s: low for s, (low, _) in bounds.items()})
                probes = [_Probe(now | values, {}) for values in [*others, now]]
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
