"""Linear layers whose weights are int8 or float8. The activations stay in the model's dtype."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.model_executor.kernels import linear as kernels
from vllm.model_executor.kernels.linear.base import LinearKernel
from vllm.platforms import PlatformEnum

from torch_pjrt._base.patching import assign


def scaled_linear(x: Tensor, weight: Tensor, scale: Tensor, bias: Tensor | None) -> Tensor:
    """`weight` is [outputs, inputs], with one scale or one for each output."""
    # float16 has too little range for a product that has yet to be scaled.
    wide = x.float() if x.dtype == torch.float16 else x
    y = torch.nn.functional.linear(wide, weight.to(wide.dtype)) * scale.flatten().float()
    return (y if bias is None else y + bias).to(x.dtype)


def _spread(scale: Tensor, block: Any, shape: torch.Size) -> Tensor:
    """A scale for each element, from one for each block."""
    scale = scale.float().repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return scale[: shape[0], : shape[1]]


class _Kernel(LinearKernel):
    def __init__(self, config: Any, layer_param_names: Any = None) -> None:
        super().__init__(config)

    @classmethod
    def is_supported(cls, compute_capability: int | None = None) -> tuple[bool, None]:
        return True, None

    @classmethod
    def can_implement(cls, config: Any) -> tuple[bool, None]:
        return True, None

    @classmethod
    def executed_activation_key(cls, activation_quant_key: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        """The weights are used as they were loaded."""


class Int8Kernel(_Kernel):
    def process_weights_after_loading(self, layer: Any) -> None:
        if not self.config.is_channelwise:  # Each of the layers that were fused has a scale.
            widths = torch.tensor(layer.logical_widths)
            scale = layer.weight_scale.cpu().flatten().repeat_interleave(widths)
            layer.weight_scale = torch.nn.Parameter(scale.to("tpu"), requires_grad=False)

    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return scaled_linear(x, layer.weight, layer.weight_scale, bias)


class Float8Kernel(_Kernel):
    def apply_weights(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        block = self.config.weight_quant_key.scale.group_shape
        if min(block) <= 1:
            return scaled_linear(x, layer.weight.t(), layer.weight_scale, bias)
        scale = getattr(layer, "weight_scale_inv", None)
        scale = _spread(layer.weight_scale if scale is None else scale, block, layer.weight.shape)
        return torch.nn.functional.linear(x, (layer.weight.float() * scale).to(x.dtype), bias)


def _to_float8(
    x: Tensor, scale: Tensor | None = None, use_per_token_if_dynamic: bool = False
) -> tuple[Tensor, Tensor]:
    """vLLM rounds weights with a kernel for CUDA as it loads them."""
    limits = torch.finfo(torch.float8_e4m3fn)
    if scale is None:
        largest = (
            x.abs().amax(1, keepdim=True) if use_per_token_if_dynamic else x.abs().amax()[None]
        )
        scale = (largest.float() / limits.max).clamp_min(torch.finfo(torch.float32).tiny)
    return (x.float() / scale).clamp(limits.min, limits.max).to(torch.float8_e4m3fn), scale


@functools.cache
def register() -> None:
    kernels.register_linear_kernel(Int8Kernel, PlatformEnum.OOT, "int8")
    for kind in ("fp8", "fp8_block"):
        kernels.register_linear_kernel(Float8Kernel, PlatformEnum.OOT, kind)
    kernels._POSSIBLE_WFP8A16_KERNELS[PlatformEnum.OOT] = [Float8Kernel]
    assign(_custom_ops, "scaled_fp8_quant", _to_float8)
