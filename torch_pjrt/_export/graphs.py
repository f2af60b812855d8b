"""A graph of ATen ops as JSON, and its interpreter. A file can name only the functions below."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree

aten = torch.ops.aten
Json = dict[str, Any]

_OPERATORS = "abs add and_ eq floordiv ge getitem gt le lshift lt mod mul ne neg not_ or_ pos pow "
_OPERATORS += "rshift sub truediv xor"
_ON_SIZES = "sym_float sym_int sym_ite sym_max sym_min sym_not sym_sqrt sym_sum _sym_sqrt"
_WITH_BODIES = "cond flex_attention map_impl scan while_loop wrap_with_autocast "
_WITH_BODIES += "wrap_with_set_grad_enabled"
_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


def _functions() -> dict[str, Any]:
    import torch._higher_order_ops.flex_attention
    import torch._higher_order_ops.wrap

    owners = {
        "operator": (operator, _OPERATORS),
        "math": (math, "ceil floor log2 sqrt trunc"),
        "torch": (torch, _ON_SIZES),
        "higher_order": (torch.ops.higher_order, _WITH_BODIES),
    }
    return {
        "builtins.round": round,
        **{
            f"{prefix}.{name}": getattr(owner, name)
            for prefix, (owner, names) in owners.items()
            for name in names.split()
        },
    }


def _is_allowed(op: Any) -> bool:
    """Of the dispatcher's ops, those that compute. Others need code, or touch files."""
    is_ours = op.namespace in ("aten", "prims", "torch_pjrt")
    return is_ours and op._opname not in ("from_file", "save", "_print", "_exported")


def on_device(target: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any] | None:
    """A call as it runs on our device, whichever it was traced on. None if it is left out."""
    if target is aten._assert_tensor_metadata.default:
        return None
    if target is torch.ops.higher_order.wrap_with_autocast:
        args = ("tpu", *args[1:])
    if target in (aten.view.default, aten._unsafe_view.default):
        target = aten.reshape.default  # Strides may differ from those of the trace.
    args, kwargs = _pytree.tree_map_only(
        torch.device, lambda _: torch.device("tpu"), (args, kwargs)
    )
    return target, args, kwargs


def encode(module: GraphModule) -> Json:
    """Values are numbered: the inputs, and then each call's result."""
    names = {function: name for name, function in _functions().items()}
    numbers = {node: n for n, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    graph: Json = {"inputs": len(numbers), "calls": []}

    def value(x: Any) -> Any:
        if isinstance(x, Node) and x.op == "get_attr":
            return value(operator.attrgetter(str(x.target))(module))
        if isinstance(x, Node):
            return {"value": numbers[x]}
        if isinstance(x, GraphModule):
            return {"graph": encode(x)}
        if isinstance(x, list | tuple):
            return [value(item) for item in x]
        if isinstance(x, dict):
            return {"dict": {key: value(item) for key, item in x.items()}}
        if isinstance(x, torch.Tensor):
            return {"tensor": [value(x.flatten().tolist()), value(x.dtype), list(x.shape)]}
        if isinstance(x, (*_CONSTANTS, torch.device)):
            return {"torch": str(x).removeprefix("torch.")}
        if isinstance(x, complex) or (isinstance(x, float) and not math.isfinite(x)):
            return {type(x).__name__: repr(x)}
        if x is None or isinstance(x, bool | int | float | str):
            return x
        raise NotImplementedError(f"export: an op's argument cannot be a {type(x).__name__}")

    for node in module.graph.nodes:
        if node.op == "output":
            graph["outputs"] = value(node.args[0])
        elif node.op == "call_function" and (
            call := on_device(node.target, node.args, node.kwargs)
        ):
            target, args, kwargs = call
            is_op = isinstance(target, torch._ops.OpOverload) and _is_allowed(target)
            if not is_op and target not in names:
                raise NotImplementedError(
                    f"export: {target} needs its code when the program is loaded with sizes that "
                    "vary; export it for fixed sizes, which holds a custom kernel's StableHLO"
                )
            numbers[node] = len(numbers)
            graph["calls"].append([names.get(target, str(target)), value(args), value(kwargs)])
    return graph


class Interpreter:
    def __init__(self, graph: Json) -> None:
        self._functions = _functions()
        self._inputs = graph["inputs"]
        self._last_uses: dict[int, int] = {}
        self._calls: list[tuple[Any, Any, Any]] = []
        for name, args, kwargs in graph["calls"]:
            self._calls.append((self._target(name), self._reader(args), self._reader(kwargs)))
        self._outputs = self._reader(graph["outputs"])
        self.is_repeatable = not _reshapes_an_input(graph, [call[0] for call in self._calls])
        # A value that is kept could not give its buffer away, and would count as a result.
        self._unused: list[list[int]] = [[] for _ in range(len(self._calls) + 1)]
        for number in range(self._inputs, self._inputs + len(self._calls)):
            self._unused[self._last_uses.get(number, number - self._inputs)].append(number)

    def _target(self, name: str) -> Any:
        if name in self._functions:
            return self._functions[name]
        namespace, packet, overload = name.split(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
        if not isinstance(op, torch._ops.OpOverload) or not _is_allowed(op):
            raise ValueError(f"a program cannot call {name}")
        return op

    def _reader(self, x: Any) -> Callable[[list[Any]], Any]:
        """A function from the values so far to this argument."""
        if isinstance(x, list):
            items = [self._reader(item) for item in x]
            return lambda values: [item(values) for item in items]
        if not isinstance(x, dict):
            return lambda _: x
        ((kind, content),) = x.items()
        if kind == "value":
            if not 0 <= content < self._inputs + len(self._calls):
                raise ValueError(f"value {content} is used before it is made")
            self._last_uses[content] = len(self._calls)
            return operator.itemgetter(content)
        if kind == "dict":
            named = {key: self._reader(item) for key, item in content.items()}
            return lambda values: {key: item(values) for key, item in named.items()}
        if kind == "tensor":
            numbers, dtype, shape = self._reader(content)([])
            return lambda _: torch.tensor(numbers, dtype=dtype, device="tpu").view(shape)
        constant = {"graph": Interpreter, "float": float, "complex": complex, "torch": _constant}
        made = constant[kind](content)  # type: ignore[operator]
        return lambda _: made

    def __call__(self, *inputs: Any) -> Any:
        values = list(inputs)
        for (target, args, kwargs), unused in zip(self._calls, self._unused, strict=False):
            values.append(target(*args(values), **kwargs(values)))
            for number in unused:
                values[number] = None
        outputs = self._outputs(values)
        return tuple(outputs) if isinstance(outputs, list) else outputs


def _reshapes_an_input(graph: Json, targets: list[Any]) -> bool:
    inputs = [{"value": number} for number in range(graph["inputs"])]
    for number, (op, call) in enumerate(zip(targets, graph["calls"], strict=True), len(inputs)):
        if (
            isinstance(op, torch._ops.OpOverload)
            and op._opname.endswith("_")
            and call[1][0] in inputs
        ):
            if torch.Tag.inplace_view in op.tags:
                return True
            inputs.append({"value": number})
    return False


def _constant(name: str) -> Any:
    found = torch.device(name) if name == "tpu" else getattr(torch, name)
    if not isinstance(found, (*_CONSTANTS, torch.device)):
        raise ValueError(f"torch.{name} is no dtype, layout or memory format")
    return found
