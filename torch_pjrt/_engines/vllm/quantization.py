"""`--quantization int8`, which rounds a checkpoint's linear weights as it loads them."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from torch_pjrt._engines.vllm.narrow_weights import scaled_linear


class _Int8Linear(UnquantizedLinearMethod):
    """The wide weights stay on the host, since the device may have no room for them."""

    requires_device_loading = False

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        with torch.device("cpu"):
            super().create_weights(*args, **kwargs)

    def process_weights_after_loading(self, layer: Any) -> None:
        wide = layer.weight.float()
        scale = (wide.abs().amax(1) / 127).clamp_min(torch.finfo(torch.float32).tiny)
        narrow = (wide / scale[:, None]).round().to(torch.int8)
        layer.weight = torch.nn.Parameter(narrow.to("tpu"), requires_grad=False)
        layer.weight_scale = torch.nn.Parameter(scale.to("tpu"), requires_grad=False)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return scaled_linear(x, layer.weight, layer.weight_scale, bias)


class Int8Config(QuantizationConfig):
    def get_name(self) -> str:
        return "int8"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Int8Config":
        raise ValueError("--quantization int8 is for a checkpoint that is not quantized")

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return _Int8Linear() if isinstance(layer, LinearBase) else None


@functools.cache
def register() -> None:
    register_quantization_config("int8")(Int8Config)
