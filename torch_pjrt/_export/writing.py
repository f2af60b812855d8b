"""Runs a program of torch.export through the lowerings, once for each family of compilers."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree

from torch_pjrt._base import _C
from torch_pjrt._export import graphs, layout, sizes, trees
from torch_pjrt._kernels import pallas

_MUTATIONS = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


class _OnDevice(torch.fx.Interpreter):
    """Whatever device the graph was traced on, it is recorded on ours."""

    def run_node(self, node: torch.fx.Node) -> Any:
        self.extra_traceback = False
        try:
            return super().run_node(node)
        except NotImplementedError as error:
            if str(error).startswith("export: "):
                raise
            trace = (node.meta.get("stack_trace") or "").strip().splitlines()[-2:]
            where = "".join(f"\n{line}" for line in trace)
            raise NotImplementedError(f"export: {node.target}: {error}{where}") from None

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        if isinstance(found, torch.fx.GraphModule):
            return _OnDevice(found).run
        return found.cpu().to("tpu") if isinstance(found, torch.Tensor) else found

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        call = graphs.on_device(target, args, kwargs)
        return call and call[0](*call[1], **call[2])


class _Recording:
    def __init__(self, program: ExportedProgram, args: Any, kwargs: Any) -> None:
        self._program = program
        order = program.call_spec.in_spec.child(1).context
        if set(order) != set(kwargs):
            raise ValueError(f"export: the program takes the keywords {order}, got {list(kwargs)}")
        given = (tuple(args), {key: kwargs[key] for key in order})
        self._leaves, spec = _pytree.tree_flatten(given)
        if spec.num_leaves != program.call_spec.in_spec.num_leaves:
            raise ValueError(
                f"export: the program takes {program.call_spec.in_spec.num_leaves} values, got "
                f"{spec.num_leaves}"
            )
        self._examples: list[torch.Tensor] = []
        self.inputs = trees.flatten(given, self._examples)
        self.outputs: trees.Tree = {}
        self.weights: dict[str, torch.Tensor] = {}
        self._names: dict[str, str] = {}  # Tied weights are kept once, under their first name.
        self._gather_weights()

    def _gather_weights(self) -> None:
        state, firsts = {**self._program.constants, **self._program.state_dict}, {}  # type: ignore[var-annotated]
        for spec in self._program.graph_signature.input_specs:
            if spec.kind == InputKind.USER_INPUT:
                continue
            name, weight = str(spec.target), state.get(str(spec.target))
            if type(weight) not in (torch.Tensor, torch.nn.Parameter) or weight.is_meta:  # type: ignore[union-attr]
                raise NotImplementedError(
                    f"export: {spec.arg.name} must be a plain tensor that holds values, got "
                    f"{type(weight).__name__} on {getattr(weight, 'device', 'no device')}"
                )
            assert isinstance(weight, torch.Tensor)
            same = (weight.device, weight.data_ptr(), weight.dtype, weight.shape, weight.stride())
            self._names[name] = firsts.setdefault(same, name)
            self.weights.setdefault(self._names[name], weight.detach())

    def record(self, family: str) -> dict[str, Any]:
        real = [*self._examples, *self.weights.values()]
        blanks = [torch.empty(x.shape, dtype=x.dtype, device="tpu") for x in real]
        with torch.no_grad(), torch.autocast("tpu", enabled=False), pallas.disabled():
            return _C.record_module(family, blanks, lambda: self._run(blanks))

    def _run(self, blanks: list[torch.Tensor]) -> list[torch.Tensor]:
        signature, rest, leaves = self._program.graph_signature, iter(blanks), iter(self._leaves)
        weights = dict(zip(self.weights, blanks[len(self._examples) :], strict=True))
        arguments: dict[str, Any] = {}
        for spec in signature.input_specs:
            if spec.kind == InputKind.USER_INPUT:
                leaf = next(leaves)
                arguments[spec.arg.name] = next(rest) if isinstance(leaf, torch.Tensor) else leaf
            else:
                arguments[spec.arg.name] = weights[self._names[str(spec.target)]]
        results = _OnDevice(self._program.graph_module).run(*arguments.values())

        returned = []
        for out, result in zip(signature.output_specs, results, strict=True):
            if out.kind == OutputKind.USER_INPUT_MUTATION:
                arguments[str(out.target)].copy_(result)
            elif out.kind.name in _MUTATIONS:
                weights[self._names[str(out.target)]].copy_(result)
            else:
                returned.append(result)
        tensors: list[torch.Tensor] = []
        whole = _pytree.tree_unflatten(returned, self._program.call_spec.out_spec)
        self.outputs = trees.flatten(whole, tensors)
        return tensors

    def as_graph(self, written: list[int], described: dict[str, Any]) -> dict[str, Any]:
        """The program for any sizes. Its tensors are numbered as those of `@main` are."""
        signature, graph = self._program.graph_signature, self._program.graph
        places = {name: len(self._examples) + n for n, name in enumerate(self.weights)}
        leaves, sources = iter(self._leaves), []
        traced: list[torch.Tensor] = []
        for spec, node in zip(
            signature.input_specs, graph.find_nodes(op="placeholder"), strict=True
        ):
            if spec.kind != InputKind.USER_INPUT:
                sources.append({"tensor": places[self._names[str(spec.target)]]})
            elif isinstance(leaf := next(leaves), torch.Tensor):
                places[spec.arg.name] = len(traced)
                sources.append({"tensor": len(traced)})
                traced.append(node.meta["val"])
            else:
                sources.append({"value": leaf})
        writes, results = [], {}
        outputs: Any = graph.output_node().args[0]
        for n, (spec, node) in enumerate(zip(signature.output_specs, outputs, strict=True)):
            made = node.meta.get("val") if isinstance(node, torch.fx.Node) else node
            if spec.kind.name in _MUTATIONS:
                is_input = spec.kind == OutputKind.USER_INPUT_MUTATION
                writes.append(
                    [n, places[str(spec.target) if is_input else self._names[str(spec.target)]]]
                )
            elif isinstance(made, torch.Tensor):
                results[n] = made
            elif isinstance(made, torch.SymInt | torch.SymFloat | torch.SymBool):
                raise NotImplementedError(
                    f"export: the result {node} is a number that follows a size; return a tensor"
                )
        return {
            "inputs": _with_traced_sizes(self.inputs, traced),
            "outputs": _with_traced_sizes(self.outputs, list(results.values())),
            "sizes": described,
            "sources": sources,
            "results": [n for n, made in results.items() if 0 not in _traced_shape(made)],
            "writes": writes,
            "written": written,
            "graph": graphs.encode(self._program.graph_module),
        }


def _traced_shape(tensor: torch.Tensor) -> list[Any]:
    return [trees.VARIES if sizes.varies(size) else int(size) for size in tensor.shape]


def _with_traced_sizes(tree: trees.Tree, tensors: list[torch.Tensor]) -> trees.Tree:
    tree = copy.deepcopy(tree)
    for spec, tensor in zip(trees.specs(tree), tensors, strict=True):
        spec["shape"] = _traced_shape(tensor)
    return tree


def _program_of(
    model: Any, args: Any, kwargs: Any, dynamic_shapes: Any
) -> tuple[ExportedProgram, Any, Any]:
    if isinstance(args, torch.Tensor):
        args = (args,)
    has_examples = args is not None or kwargs is not None
    if isinstance(model, ExportedProgram):
        if dynamic_shapes is not None:
            raise ValueError("export: a program has its sizes already; it takes no dynamic_shapes")
        if not has_examples and model.example_inputs is not None:
            return model, model.example_inputs[0], model.example_inputs[1]
    elif not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"export: expected a module or an ExportedProgram, got {type(model).__name__}"
        )
    if not has_examples:
        raise ValueError("export: it needs example inputs, in args or kwargs")
    args, kwargs = tuple(args or ()), dict(kwargs or {})
    if isinstance(model, ExportedProgram):
        flat = _pytree.tree_flatten_with_path((args, kwargs))[0]
        if list(kwargs) == model.call_spec.in_spec.child(1).context:
            model._check_input_constraints(flat)
        return model, args, kwargs
    return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes), args, kwargs


def write(
    model: Any, path: str | os.PathLike[str], args: Any, kwargs: Any, dynamic_shapes: Any
) -> None:
    folder = Path(path).expanduser()
    layout.check_is_free(folder)
    torch.tpu.init()  # type: ignore[attr-defined]
    program, args, kwargs = _program_of(model, args, kwargs, dynamic_shapes)
    described, recording = sizes.describe(program), _Recording(program, args, kwargs)
    modules = {}
    for family in layout.FAMILIES:
        try:
            modules[family] = recording.record(family)
        except NotImplementedError:
            # Neuron has no `while_loop`, for one, which is no reason to refuse the other platforms.
            if family != "neuron":
                raise
    portable = modules[layout.PORTABLE]
    own = {
        family: module
        for family, module in modules.items()
        if module is portable or module["text"] != portable["text"]
    }
    constants = {f".constant.{i}": value for i, value in enumerate(portable["constants"])}
    # A copy each, since safetensors refuses tensors that share memory.
    weights = {
        name: weight.to("cpu", copy=True, memory_format=torch.contiguous_format).resolve_conj()
        for name, weight in {**recording.weights, **constants}.items()
    }
    manifest = {
        "stablehlo_version": ".".join(map(str, _C.stablehlo_version())) or None,
        "inputs": recording.inputs,
        "outputs": recording.outputs,
        "weights": [[name, layout.spec_of(weight)] for name, weight in weights.items()],
        "written": portable["written"],
        "draws": portable["draws"],
        "checks": {family: module["checks"] for family, module in own.items()},
    }
    texts = {family: module["text"] for family, module in own.items()}
    graph = described and recording.as_graph(portable["written"], described)
    layout.write(folder, manifest, texts, weights, graph)
