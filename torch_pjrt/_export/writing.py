"""Runs a program of torch.export through the lowerings, once for each family of compilers."""

import os
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils import _pytree

from torch_pjrt._base import _C
from torch_pjrt._export import layout, trees
from torch_pjrt._kernels import pallas

aten = torch.ops.aten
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
        if target is aten._assert_tensor_metadata.default:
            return None
        if target is torch.ops.higher_order.wrap_with_autocast:
            args = ("tpu", *args[1:])
        if target in (aten.view.default, aten._unsafe_view.default):
            target = aten.reshape.default  # Strides may differ from those of the trace.
        args, kwargs = _pytree.tree_map_only(
            torch.device, lambda _: torch.device("tpu"), (args, kwargs)
        )
        return target(*args, **kwargs)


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


def _program_of(model: Any, args: Any, kwargs: Any) -> tuple[ExportedProgram, Any, Any]:
    if isinstance(args, torch.Tensor):
        args = (args,)
    has_examples = args is not None or kwargs is not None
    if isinstance(model, ExportedProgram):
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
    return torch.export.export(model, args, kwargs), args, kwargs


def write(model: Any, path: str | os.PathLike[str], args: Any, kwargs: Any) -> None:
    folder = Path(path).expanduser()
    layout.check_is_free(folder)
    torch.tpu.init()  # type: ignore[attr-defined]
    recording = _Recording(*_program_of(model, args, kwargs))
    modules = {family: recording.record(family) for family in layout.FAMILIES}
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
    layout.write(folder, manifest, {family: m["text"] for family, m in own.items()}, weights)
