"""Attention over sequences of their own lengths, with all of FlashAttention's options."""

import functools
from typing import Any

import torch
from torch import Tensor

_TENSORS = 8  # The op's first arguments.


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    query_starts: Tensor | None = None,
    key_starts: Tensor | None = None,
    *,
    key_counts: Tensor | None = None,
    page_table: Tensor | None = None,
    slopes: Tensor | None = None,
    dropout: float = 0.0,
    scale: float | None = None,
    is_causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    soft_cap: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the logarithm of each row's total, which has no gradient."""
    tensors = query, key, value, query_starts, key_starts, key_counts, page_table, slopes
    options = dropout, scale, is_causal, *window, soft_cap
    return torch.ops.torch_pjrt._packed_attention.default(*tensors, *options)[:2]


def _fake_forward(query: Tensor, *_: Any) -> tuple[Tensor, ...]:
    *batch, rows, heads, _features = query.shape
    dtype = torch.promote_types(query.dtype, torch.float32)
    totals = query.new_empty((*batch, heads, rows), dtype=dtype)
    return query.new_empty(query.shape), totals, query.new_empty(2, dtype=torch.uint64)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*output, *inputs[:_TENSORS])
    ctx.options = inputs[_TENSORS:]
    ctx.mark_non_differentiable(*output[1:])


def _backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
    saved = ctx.saved_tensors
    if saved[-2] is not None:
        raise NotImplementedError("attention through a table of pages has no gradient")
    grads = torch.ops.torch_pjrt._packed_attention_backward.default(grad, *saved, *ctx.options)
    return *grads, *[None] * (_TENSORS - 3 + len(ctx.options))


@functools.cache
def register() -> None:
    name = "torch_pjrt::_packed_attention"
    torch.library.register_fake(name, _fake_forward)
    torch.library.register_fake(f"{name}_backward", lambda *xs: (*map(torch.empty_like, xs[4:7]),))
    torch.library.register_autograd(name, _backward, setup_context=_save)
