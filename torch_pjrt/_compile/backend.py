"""torch.compile(backend="tpu"): AOTAutograd's graphs are recorded as eager ops are."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._higher_order_ops.auto_functionalize import (
    auto_functionalized_v2,
    auto_functionalized_v2_dense,
)
from torch._higher_order_ops.flex_attention import flex_attention, flex_attention_backward
from torch._higher_order_ops.triton_kernel_wrap import (
    triton_kernel_wrapper_functional,
    triton_kernel_wrapper_mutation,
)
from torch._prims.rng_prims import run_and_save_rng_state, run_with_rng_state
from torch.fx import GraphModule, Node

from torch_pjrt._base import _C
from torch_pjrt._compile.declared_sizes import DeclaredSizes, Role, has_declared_size
from torch_pjrt._compile.flex import broadcast_captured_tensors
from torch_pjrt._compile.stride_checks import insert_stride_checks, writes_through_reshape
from torch_pjrt._device._control_flow import OPERATORS
from torch_pjrt._kernels import names as kernel_names

aten = torch.ops.aten


class _Function(NamedTuple):
    """What a function's forward and backward graphs have in common."""

    aliasing_matters: bool
    wants_one_launch: bool
    sizes: DeclaredSizes | None


def compile_graph(
    graph: GraphModule,
    inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **_: Any,
) -> Callable[..., Any]:
    """Of Inductor's modes and options, only those that ask for CUDA graphs mean anything here."""
    function = _Function(
        writes_through_reshape(graph),
        mode in ("reduce-overhead", "max-autotune")
        or bool((options or {}).get("triton.cudagraphs")),
        DeclaredSizes() if has_declared_size(inputs) else None,
    )
    backend = aot_autograd(
        fw_compiler=functools.partial(_prepare, function, "forward"),
        bw_compiler=functools.partial(_prepare, function, "backward"),
        inference_compiler=functools.partial(_prepare, function, "inference"),
        partition_fn=_partition,
        keep_inference_input_mutations=True,
    )
    return backend(graph, inputs)


def _partition(joint: GraphModule, *args: Any, **kwargs: Any) -> Any:
    """The partitioner never saves one of several results, such as a layer norm's, at the end of a
    checkpointed block, and would recompute all the blocks at once. A clone it does save."""
    for node in joint.graph.find_nodes(op="call_function", target=operator.getitem):
        block = node.meta.get("ac_graph_id")
        later = [user for user in node.users if user.meta.get("ac_graph_id", block) != block]
        if block is not None and later and isinstance(node.meta.get("val"), torch.Tensor):
            with joint.graph.inserting_before(min(later)):
                copy = joint.graph.call_function(aten.clone.default, (node,))
            copy.meta = dict(node.meta)
            for user in later:
                user.replace_input_with(node, copy)
    return min_cut_rematerialization_partition(joint, *args, **kwargs)


def _calls(module: GraphModule) -> Iterator[Node]:
    return (node for node in module.graph.nodes if node.op == "call_function")


def _prepare(
    function: _Function, role: Role, module: GraphModule, _: Sequence[Any]
) -> Callable[[list[Any]], list[Any]]:
    modules = [inner for inner in module.modules() if isinstance(inner, GraphModule)]
    is_repeatable = all(_repeats(node) for inner in modules for node in _calls(inner))
    for inner in modules:
        _replace_calls(inner)
        broadcast_captured_tensors(inner)
        insert_stride_checks(inner, function.aliasing_matters)
    constants = [
        constant
        for node in module.graph.find_nodes(op="get_attr")
        if isinstance(constant := getattr(module, str(node.target), None), torch.Tensor)
        and constant.device.type == "tpu"
    ]
    count = len(module.graph.find_nodes(op="placeholder"))
    traits = _C.GraphTraits(
        is_optimizer=any(_is_update(node) for node in _calls(module)),
        is_inference=role == "inference",
        wants_one_launch=function.wants_one_launch,
        has_declared_sizes=function.sizes is not None,
    )
    graph = _C.Graph(
        lambda *arguments: list(module.forward(*arguments[:count])), traits, is_repeatable
    )
    declare = function.sizes and is_repeatable and function.sizes.declarer(role, module, graph)

    def run(arguments: list[Any]) -> list[Any]:
        if declare:
            declare(arguments + constants)
        # The constants go in too, so that the capture can tell them from inputs that equal them.
        results = graph(arguments + constants)
        arguments.clear()
        return results

    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _generator_of(args: Any, kwargs: Any) -> torch.Generator:
    first = next((x.device for x in args if isinstance(x, torch.Tensor)), "cpu")
    device = torch.device(kwargs.get("device") or first)
    if device.type != "tpu":
        return torch.default_generator
    return _C.default_generator(_C.current_device() if device.index is None else device.index)


def _draw_and_save(op: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[torch.Tensor, Any]:
    return _generator_of(args, kwargs).get_state(), op(*args, **kwargs)


def _draw_again(state: torch.Tensor, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    generator = _generator_of(args, kwargs)
    before = generator.get_state()
    generator.set_state(state)
    try:
        return op(*args, **kwargs)
    finally:
        generator.set_state(before)


def _unsafe_reshape(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Autograd must not see a view: it refuses writes to a view that a compiled graph returns."""
    return aten._unsafe_view.default(x.reshape(shape), shape)


def _write_to_clones(op: Any, _all_bases: Sequence[Any] = (), **kwargs: Any) -> Any:
    """PyTorch's own copies go through a flat view, so the result could not take the old buffer."""
    is_whole = [x is not None and x.nbytes == x.untyped_storage().nbytes() for x in _all_bases]
    bases = [x.clone() if whole else x for x, whole in zip(_all_bases, is_whole, strict=True)]
    others = tuple(i for i, whole in enumerate(is_whole) if not whole)
    return auto_functionalized_v2_dense(op, others, _all_bases=bases, **kwargs)


_REPLACEMENTS: dict[Any, Any] = {
    auto_functionalized_v2: _write_to_clones,
    # A result with gaps may not have its traced strides. No view is written, so a copy is safe.
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: _unsafe_reshape,
    # Checkpointing's pair, which knows only PyTorch's own devices.
    run_and_save_rng_state: _draw_and_save,
    run_with_rng_state: _draw_again,
}


def _replace_calls(module: GraphModule) -> None:
    for node in _calls(module):
        node.target = _REPLACEMENTS.get(node.target, node.target)
    module.recompile()


def _is_update(node: Node) -> bool:
    name = getattr(node.target, "__name__", "")
    return name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad"))


def _repeats(node: Node) -> bool:
    """Whether the call records the same work whenever its inputs have the same layouts."""
    op: Any = node.target
    if op is auto_functionalized_v2:  # A custom op that writes to its arguments.
        op = node.args[0]
    if not isinstance(op, torch._ops.OpOverload):
        # Arithmetic on sizes does, and ops whose bodies are graphs too. Whatever saves the random
        # state does not.
        has_bodies = op in OPERATORS or op in (flex_attention, flex_attention_backward)
        is_triton = op in (triton_kernel_wrapper_functional, triton_kernel_wrapper_mutation)
        return (
            has_bodies
            or is_triton
            or getattr(op, "__module__", "") in ("_operator", "math", "torch")
        )
    if torch.Tag.inplace_view in op.tags:
        return False
    value = node.meta.get("val")
    if torch.Tag.nondeterministic_seeded in op.tags:
        first = torch.utils._pytree.tree_leaves(value)[0]
        return isinstance(first, torch.Tensor) and first.device.type == "tpu"
    return op.namespace in ("aten", "prims", "torch_pjrt") or op.name() in kernel_names.defined
