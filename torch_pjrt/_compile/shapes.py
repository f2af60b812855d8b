"""Result shapes for tracing, where PyTorch's meta kernel refuses what the device accepts."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_impls import register_op_impl


def _grouped_mm(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """PyTorch's takes only bfloat16."""
    groups = [] if a.dim() != b.dim() else [(a if offs is None else offs).shape[0]]
    return a.new_empty((*groups, a.shape[-2], b.shape[-1]), dtype=out_dtype or a.dtype)


def _trace(mode: Any, op: Any, first: Tensor, *args: Any, **kwargs: Any) -> Any:
    if first.device.type != "tpu":
        return NotImplemented
    with mode:
        return _grouped_mm(first, *args, **kwargs)


def register() -> None:
    register_op_impl(lambda op: op is torch.ops.aten._grouped_mm.default)(_trace)
