"""Runs flex attention a block at a time, on the blocks that its mask lists.

What the core refuses, such as a score function that reads a value, runs as PyTorch's own form,
which holds all the scores.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.flex_attention import (
    _permute_strides,
    flex_attention,
    flex_attention_backward,
)

from torch_pjrt._base import _C
from torch_pjrt._device._control_flow import expect, run_on_device

Function = Callable[..., Any]

# PyTorch's ops give logarithms to the base 2, and the core natural ones.
_LOG_2 = math.log(2)


def _over_block(function: Function, arguments: Sequence[Any], buffers: Any, **mapping: Any) -> Any:
    """Calls a function of one score and its position on a whole block."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
    from torch.nn.attention.flex_attention import _vmap_for_bhqkv

    mapping["suffix"] = (*mapping.get("suffix", ()), *[None] * len(buffers))
    with TransformGetItemToIndex():
        return _vmap_for_bhqkv(function, **mapping)(*arguments, *buffers)


class _Mask:
    """A `BlockMask`, from the tuple that PyTorch's ops take."""

    def __init__(self, parts: Sequence[Any], buffers: Sequence[Any]) -> None:
        counts, columns, full_counts, full_columns = parts[2:6]
        if full_counts is None:
            full_counts, full_columns = torch.zeros_like(counts), columns
        self.lists = [x.int() for x in (counts, columns, full_counts, full_columns)]
        expect([x.dim() for x in self.lists] == [3, 4, 3, 4])
        self._query_block, self._key_block, self._function = parts[-3:]
        self._buffers = buffers

    def attend(
        self, inputs: list[Tensor], scale: float, bodies: list[Function], read: list[Tensor]
    ) -> list[Tensor]:
        sizes = self._query_block, self._key_block
        return _C.record_flex_attention(inputs, *sizes, scale, bodies, read)

    def apply(self, x: Tensor, place: Sequence[Tensor], hidden: float) -> Tensor:
        *positions, is_full = place
        is_seen = _over_block(self._function, positions, self._buffers, prefix=())
        return torch.where(is_full | is_seen, x, hidden)


def _changer(score_mod: Function, buffers: Sequence[Any], mask: _Mask) -> Function:
    def change(arguments: list[Tensor]) -> list[Tensor]:
        scores, *place = arguments
        changed = _over_block(score_mod, [scores, *place[:4]], buffers, prefix=(0,))
        return [mask.apply(changed.to(scores.dtype), place, -math.inf)]

    return change


def _operands(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    expect(query.dtype == key.dtype == value.dtype and key.size(1) == value.size(1))
    expect(key.size(2) == value.size(2) and {key.size(0), value.size(0)} <= {1, query.size(0)})
    return [query, *(x.expand(query.size(0), -1, -1, -1) for x in (key, value))]


def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> tuple[Tensor, ...]:
    mask = _Mask(block_mask, mask_mod_other_buffers)
    inputs = _operands(query, key, value) + mask.lists
    bodies = [_changer(score_mod, score_mod_other_buffers, mask)]
    out, totals, largest = mask.attend(inputs, scale, bodies, [])
    return _permute_strides(out, query.stride()), totals / _LOG_2, largest / _LOG_2


def _backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    grad_out: Tensor | None,
    grad_logsumexp: Tensor | None,
    fw_graph: Function,
    joint_graph: Any,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_mod_other_buffers: Sequence[Any] = (),
    mask_mod_other_buffers: Sequence[Any] = (),
) -> tuple[Any, ...]:
    expect(isinstance(joint_graph, torch.fx.GraphModule))
    mask, buffers = _Mask(block_mask, mask_mod_other_buffers), score_mod_other_buffers
    # The joint graph gives a gradient or None for the score, its four positions and each buffer.
    has_gradient = [x is not None for x in joint_graph.graph.output_node().args[0][5:]]
    read = [buffer for buffer, has in zip(buffers, has_gradient, strict=True) if has]

    def pull_back(arguments: list[Tensor]) -> list[Tensor]:
        scores, *place, grad = arguments
        out_dims = [0, *[None] * (4 + len(buffers))]
        given = [scores, *place[:4], grad]
        found = _over_block(
            joint_graph, given, buffers, prefix=(0,), suffix=(0,), out_dims=out_dims
        )
        grads = zip([x for x in found[5:] if x is not None], read, strict=True)
        return [mask.apply(found[0].to(grad.dtype), place, 0), *(x.to(y.dtype) for x, y in grads)]

    inputs = [
        *_operands(query, key, value),
        *mask.lists,
        torch.zeros_like(out) if grad_out is None else grad_out.to(out.dtype),
        out,
        logsumexp * _LOG_2,
        torch.zeros_like(logsumexp) if grad_logsumexp is None else grad_logsumexp / _LOG_2,
    ]
    bodies = [_changer(fw_graph, buffers, mask), pull_back]
    # A buffer's gradient is summed over the blocks, so it is kept as wide as the scores.
    read = [x.to(torch.promote_types(x.dtype, logsumexp.dtype)) for x in read]
    grads = iter(mask.attend(inputs, scale, bodies, read))
    own = [
        _permute_strides(next(grads).sum_to_size(x.shape), x.stride()) for x in (query, key, value)
    ]
    pairs = zip(buffers, has_gradient, strict=True)
    return *own, tuple(next(grads).to(buffer.dtype) if has else None for buffer, has in pairs)


@functools.cache
def register() -> None:
    run_on_device(flex_attention, _forward)
    run_on_device(flex_attention_backward, _backward)
