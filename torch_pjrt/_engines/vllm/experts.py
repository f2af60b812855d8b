"""Mixtures of experts, as grouped products over the tokens in order of their experts."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.model_executor.layers.fused_moe import layer as moe_layer
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from torch_pjrt._base.patching import assign

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


def _activated(x: Tensor, activation: Any) -> Tensor:
    function = _ACTIVATIONS[activation.value.removesuffix("_no_mul")]
    if not activation.is_gated:
        return function(x)
    gate, up = x.chunk(2, -1)
    return function(gate) * up


class GroupedExperts(UnquantizedFusedMoEMethod):
    @property
    def is_monolithic(self) -> bool:
        return False

    def process_weights_after_loading(self, layer: Any) -> None:
        name = layer.activation.value
        if name.removesuffix("_no_mul") not in _ACTIVATIONS or layer.swiglu_limit is not None:
            raise ValueError(
                f"torch-pjrt's plugin for vLLM does not support experts with the activation {name}"
                + (" and a limit" if name in _ACTIVATIONS else "")
            )

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        tokens, chosen = topk_ids.shape
        experts, order = topk_ids.flatten().sort()
        numbers = torch.arange(len(layer.w13_weight), dtype=experts.dtype, device=x.device)
        ends = (experts <= numbers[:, None]).sum(1, dtype=torch.int32)

        def product(rows: Tensor, name: str) -> Tensor:
            made = F.grouped_mm(rows, getattr(layer, f"{name}_weight").mT, offs=ends)
            return made + getattr(layer, f"{name}_bias")[experts] if self.moe.has_bias else made

        rows, weights = x[order // chosen], topk_weights.flatten()[order, None]
        if layer.apply_router_weight_on_input:
            rows = (rows * weights).to(x.dtype)
        rows = product(_activated(product(rows, "w13"), layer.activation), "w2")
        if not layer.apply_router_weight_on_input:
            rows = rows * weights
        return rows[order.argsort()].view(tokens, chosen, -1).sum(1).to(x.dtype)


def _router(**options: Any) -> Any:
    """vLLM's router for the CPU is the one that is made of PyTorch's ops."""
    if options.get("zero_expert_type") or options["scoring_func"] not in ("softmax", "sigmoid"):
        raise ValueError(
            "torch-pjrt's plugin for vLLM does not support this routing to experts: "
            f"{options.get('zero_expert_type') or options['scoring_func']}"
        )
    # Without groups, its softmax would leave out the bias.
    if options["e_score_correction_bias"] is not None and not options["use_grouped_topk"]:
        options |= {"use_grouped_topk": True, "num_expert_group": 1, "topk_group": 1}
    taken = inspect.signature(CPURouter).parameters
    return CPURouter(**{name: value for name, value in options.items() if name in taken})


@functools.cache
def register() -> None:
    UnquantizedFusedMoEMethod.register_oot(GroupedExperts)
    assign(moe_layer, "create_fused_moe_router", _router)
