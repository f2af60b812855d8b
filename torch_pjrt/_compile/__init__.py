"""Routes torch.compile and flex_attention to the device. Nothing here imports Dynamo."""

import functools
from typing import Any

import torch

from torch_pjrt._base.imports import when_imported


def install() -> None:
    _redirect_inductor()
    when_imported("torch._dynamo.device_interface", _replace_interface)
    when_imported("torch._dynamo", _add_shapes)
    when_imported("torch.nn.attention.flex_attention", _allow_flex_attention)


def _uses_device(graph: torch.fx.GraphModule) -> bool:
    values = [node.meta.get("example_value", node.meta.get("val")) for node in graph.graph.nodes]
    leaves = torch.utils._pytree.tree_leaves(values)
    return any(isinstance(x, torch.Tensor) and x.device.type == "tpu" for x in leaves)


def _redirect_inductor() -> None:
    """Inductor takes "tpu" to mean Google's backend, whose package its output imports."""
    wrapper = torch._TorchCompileInductorWrapper
    inductor = wrapper.__call__

    @functools.wraps(inductor)
    def call(self: Any, graph: torch.fx.GraphModule, inputs: Any, **options: Any) -> Any:
        if not _uses_device(graph):
            return inductor(self, graph, inputs, **options)
        from torch_pjrt._compile.backend import compile_graph

        return compile_graph(graph, inputs, options=self.config)

    wrapper.__call__ = call  # type: ignore[method-assign, assignment]


def _replace_interface(module: Any) -> None:
    """Dynamo's own for "tpu" has one device and no streams, and its first lookup reinstalls it."""
    from torch_pjrt._compile.interface import TpuInterface

    module.TpuInterface = TpuInterface
    module.register_interface_for_device("tpu", TpuInterface)


def _add_shapes(_: Any) -> None:
    from torch_pjrt._compile import shapes, traced_strides

    shapes.register()
    traced_strides.install()


def _allow_flex_attention(module: Any) -> None:
    validate = module._validate_device

    def validate_others(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
        if query.device.type != "tpu":
            validate(query, key, value)

    module._validate_device = validate_others
