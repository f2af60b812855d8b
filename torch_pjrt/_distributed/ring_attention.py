"""PyTorch's context parallelism runs a ring only for the attention ops of CUDA. This sends the op
that our device chooses to the flash one, which the device has too."""

from typing import Any

import torch

from torch_pjrt._base.imports import when_imported

aten = torch.ops.aten


def _by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    parameters = op._schema.arguments
    named = {p.name: p.default_value for p in parameters} | kwargs
    named.update(zip((p.name for p in parameters), args, strict=False))
    if named.pop("attn_bias") is not None:
        raise NotImplementedError("context parallelism takes is_causal, but no attn_mask")
    return named


def _forward(op: Any, args: Any, kwargs: Any) -> Any:
    return aten._scaled_dot_product_flash_attention.default(**_by_name(op, args, kwargs))


def _backward(op: Any, args: Any, kwargs: Any) -> Any:
    named = _by_name(op, args, kwargs)
    del named["grad_input_mask"]
    return *aten._scaled_dot_product_flash_attention_backward.default(**named), None


def _add_handlers(module: Any) -> None:
    module.custom_ops[aten._scaled_dot_product_fused_attention_overrideable.default] = _forward
    backward = aten._scaled_dot_product_fused_attention_overrideable_backward.default
    module.custom_ops[backward] = _backward


def install() -> None:
    when_imported(
        "torch.distributed.tensor.experimental._context_parallel._attention", _add_handlers
    )
