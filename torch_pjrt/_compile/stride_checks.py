"""Makes each result in a graph have the order of strides that tracing assumed.

Tracing cannot ask the device about a custom op, an op that falls back to the CPU, or a size that
depends on data. Giving such a result the traced order changes only metadata, since the new storage
shares the value. A replay runs none of these checks.
"""

import operator

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental import symbolic_shapes

# torch 2.11 has the older name.
_hint = vars(symbolic_shapes).get("optimization_hint") or vars(symbolic_shapes)["size_hint"]
# Whether each of these returns a view or a copy depends on its input's strides.
_RESHAPES = {"contiguous", "flatten", "ravel", "reshape", "reshape_as"}


def writes_through_reshape(graph: GraphModule) -> bool:
    """Whether Dynamo's graph writes to a tensor that a reshape takes or returns."""
    for node in graph.graph.nodes:
        if getattr(node.target, "__name__", node.target) in _RESHAPES:
            values = (end.meta.get("example_value") for end in (node, *node.all_input_nodes))
            if any(isinstance(x, Tensor) and not x.is_inference() and x._version for x in values):
                return True
    return False


def insert_stride_checks(module: GraphModule, aliasing_matters: bool) -> None:
    for node in list(module.graph.nodes):
        op, order = _producer(node), _traced_order(node)
        if op is None or order is None:
            continue
        with module.graph.inserting_after(node):
            checked = module.graph.call_function(
                _with_traced_strides, (node, order, str(op), aliasing_matters)
            )
        checked.meta = dict(node.meta)
        node.replace_all_uses_with(checked, lambda user, own=checked: user is not own)
    module.recompile()


def _producer(node: Node) -> torch._ops.OperatorBase | None:
    """The op that made the node's tensor, unless that is a view or one of the op's arguments."""
    while node.op == "call_function" and node.target is operator.getitem:
        node = node.all_input_nodes[0]
    op = node.target
    if isinstance(op, torch._ops.OpOverload):
        return None if any(result.alias_info for result in op._schema.returns) else op
    return op if isinstance(op, torch._ops.HigherOrderOperator) else None


def _traced_order(node: Node) -> tuple[int, ...] | None:
    """The dimensions from the largest stride to the smallest, for a dense tensor on the device."""
    x = node.meta.get("val")
    if not isinstance(x, Tensor) or x.device.type != "tpu" or x.layout != torch.strided:
        return None
    sizes, strides = ([_hint(n, 2) for n in numbers] for numbers in (x.shape, x.stride()))
    order, expected = sorted(range(x.dim()), key=lambda dim: -strides[dim]), 1
    for dim in reversed(order):
        if sizes[dim] != 1 and strides[dim] != expected:
            return None
        expected *= sizes[dim]
    return tuple(order) if len(order) > 1 else None


def _is_in_order(x: Tensor, order: tuple[int, ...]) -> bool:
    sizes, strides, expected = x.shape, x.stride(), 1
    for dim in reversed(order):
        if sizes[dim] != 1 and strides[dim] != expected:
            return x.numel() == 0
        expected *= sizes[dim]
    return True


def _with_traced_strides(
    x: Tensor | None, order: tuple[int, ...], op: str, aliasing_matters: bool
) -> Tensor | None:
    if x is None or x.dim() != len(order) or _is_in_order(x, order):
        return x
    if torch._C._functorch.is_batchedtensor(x):  # flex_attention maps its subgraphs.
        return x
    traced = torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device)
    if aliasing_matters:
        raise RuntimeError(
            f"torch.compile: {op} returned strides {x.stride()} for shape {tuple(x.shape)}, but "
            f"was traced with {traced.stride()}. The function also writes to a tensor that it "
            "reshapes, so it could differ from eager code. Make the op's fake kernel return its "
            "real strides, or reshape and write to clones."
        )
    return traced.copy_(x)
