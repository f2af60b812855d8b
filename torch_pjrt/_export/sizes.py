"""The sizes of an export that vary: their names and bounds, and the rules that tie them."""

from typing import Any

import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from torch_pjrt._base import _C
from torch_pjrt._device._buckets import Values, spread
from torch_pjrt._export import graphs


def _user_inputs(program: ExportedProgram) -> dict[str, Any]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(nodes, program.graph_signature.input_specs, strict=True)
    return {n.name: n.meta.get("val") for n, spec in pairs if spec.kind == InputKind.USER_INPUT}


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def varies(size: Any) -> bool:
    return bool(getattr(_expression(size), "free_symbols", ()))


def describe(program: ExportedProgram) -> dict[str, Any] | None:
    """None if no size varies."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    inputs = _user_inputs(program)
    if numbers := [name for name, x in inputs.items() if varies(x)]:
        raise NotImplementedError(f"export: the number {numbers[0]} cannot vary; pass a tensor")
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    varying: list[Any] = [size for x in tensors.values() for size in x.shape if varies(size)]
    if not varying:
        return None
    environment, symbols = varying[0].node.shape_env, {}
    for position, x in enumerate(tensors.values()):
        for dim, size in enumerate(map(_expression, x.shape)):
            free = list(getattr(size, "free_symbols", ()))
            if len(free) == 1 and free[0] not in symbols and size.diff(free[0]).is_Integer:
                line = {"factor": int(size.diff(free[0])), "offset": int(size.subs(free[0], 0))}
                place = {"input": position, "dim": dim, **line}
                symbols[free[0]] = place | _name_and_bounds(program, environment, free[0])

    # The program's guards are the conditions under which its trace is right.
    guards = (environment.simplify(guard.expr) for guard in environment.guards)
    guards = dict.fromkeys(g for g in guards if g.free_symbols and g.free_symbols <= set(symbols))  # type: ignore[assignment]
    rules = torch.fx.Graph()
    proxies = {symbol: torch.fx.Proxy(rules.placeholder(str(symbol))) for symbol in symbols}

    def computed(size: Any) -> Any:
        if not varies(size):
            return int(size)
        return sympy_interp(PythonReferenceAnalysis, proxies, _expression(size)).node

    shapes = [[computed(size) for size in x.shape] for x in tensors.values()]
    rules.output([shapes, [computed(guard) for guard in guards]])
    names = {symbol: type(symbol)(entry["name"]) for symbol, entry in symbols.items()}
    return {
        "inputs": list(tensors),
        "symbols": list(symbols.values()),
        "rules": graphs.encode(torch.fx.GraphModule({}, rules)),
        "conditions": [str(guard.xreplace(names)) for guard in guards],
    }


def _name_and_bounds(program: ExportedProgram, environment: Any, symbol: Any) -> dict[str, Any]:
    given = environment.source_name_to_debug_name
    sources = (source.name for source in environment.var_to_sources.get(symbol, ()))
    names = [given[source] for source in sources if given.get(source, "").isidentifier()]
    limits = program.range_constraints.get(symbol) or environment.var_to_range[symbol]
    # A size that the user gave no bounds is traced from 2, and PyTorch lets it be 1.
    least = 1 if limits.lower == 2 and not names else int(limits.lower)
    most = int(limits.upper) if limits.upper.is_Integer else None
    return {"name": names[0] if names else str(symbol), "min": least, "max": most}


class Sizes:
    """Symbols are known by their positions."""

    def __init__(self, description: dict[str, Any]) -> None:
        self._inputs, self._conditions = description["inputs"], description["conditions"]
        fields = "name", "input", "dim", "factor", "offset", "min", "max"
        self._symbols = [tuple(entry[f] for f in fields) for entry in description["symbols"]]
        self._rules = graphs.Interpreter(description["rules"])

    def shapes_at(self, values: Values) -> list[list[int]]:
        shapes, holds = self._rules(*values.values())
        for condition, is_met in zip(self._conditions, holds, strict=True):
            if not is_met:
                given = ", ".join(f"{s[0]}={values[n]}" for n, s in enumerate(self._symbols))
                raise ValueError(
                    f"the program was exported for sizes with {condition}, got {given}"
                )
        return list(shapes)

    def read(self, tensors: list[Tensor]) -> Values:
        values = {}
        for n, (name, position, dim, factor, offset, least, most) in enumerate(self._symbols):
            size = tensors[position].size(dim)
            values[n] = (size - offset) // factor
            if values[n] < least or (most is not None and values[n] > most):
                bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
                raise ValueError(
                    f"the program was exported with {name} {bounds}, but dimension {dim} of "
                    f"{self._inputs[position]} has size {size}"
                )
        for name, tensor, shape in zip(self._inputs, tensors, self.shapes_at(values), strict=True):
            if list(tensor.shape) != shape:
                given = ", ".join(f"{s[0]}={values[n]}" for n, s in enumerate(self._symbols))
                raise ValueError(
                    f"with {given}, the program takes {name} of shape {shape}, got "
                    f"{list(tensor.shape)}"
                )
        return values

    def bucket(self, values: Values) -> Values:
        """The largest sizes of it. A request of two rows should not pay for eight."""
        tops = {}
        for n, value in values.items():
            top = min(_C.bucket_of(value), 1 << (value - 1).bit_length()) if value else 0
            most = self._symbols[n][-1]
            tops[n] = top if most is None else min(top, most)
        return tops

    def probes(self, values: Values) -> list[Values]:
        lows = {n: max(symbol[-2], 2) for n, symbol in enumerate(self._symbols)}
        return [*spread(self.bucket(values), lows), values]
