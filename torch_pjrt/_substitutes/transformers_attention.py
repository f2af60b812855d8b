"""transformers' `flash_attention_2`, with each sequence's bounds found on the device.

transformers' own function finds them by reading the mask or the positions in every layer. Given the
bounds, it reads nothing.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def attention(
    original: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The tensors are [batch, heads, length, features], and the result has heads after length."""
    if options.get("s_aux") is not None:
        raise NotImplementedError(
            'flash_attention_2 has no attention sinks; pass attn_implementation="eager"'
        )
    mask, positions = attention_mask, options.pop("position_ids", None)
    (batch, _, length, _), keys = query.shape, key.size(2)
    if mask is not None and options.get("block_table") is None:
        return _padded(original, module, query, key, value, mask.bool(), options), None
    may_be_packed = positions is not None and batch == 1 and 1 < length == keys == positions.numel()
    if may_be_packed and options.get("cu_seq_lens_q") is None:
        firsts = positions.flatten() == positions.min()
        starts = firsts.nonzero_static(size=length + 1, fill_value=length)[:, 0].int()
        options |= _bounds(starts, starts)
    return original(module, query, key, value, mask, **options)


def _bounds(query_starts: Tensor, key_starts: Tensor) -> dict[str, Any]:
    unused = {"max_length_q": 0, "max_length_k": 0}
    return {"cu_seq_lens_q": query_starts, "cu_seq_lens_k": key_starts, **unused}


def _padded(
    original: Callable[..., Any],
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    options: dict[str, Any],
) -> Tensor:
    batch, _, length, _ = query.shape
    key, value = key[:, :, : mask.size(1)], value[:, :, : mask.size(1)]
    if length == 1 and options.get("sliding_window") is None and not options.get("softcap"):
        # Moving the whole cache would cost a token more than its padding does.
        return F.scaled_dot_product_attention(
            *(query.to(value.dtype), key.to(value.dtype), value, mask[:, None, None]),
            dropout_p=options.get("dropout", 0.0),
            scale=options.get("scaling"),
            enable_gqa=True,
        ).transpose(1, 2)
    is_causal = module.is_causal if options.get("is_causal") is None else options["is_causal"]
    is_own = length == mask.size(1) or (is_causal and length > 1)
    query_order, query_starts = _packing(
        mask[:, -length:] if is_own else mask.new_ones(batch, length)
    )
    key_order, key_starts = (
        (query_order, query_starts) if length == mask.size(1) else _packing(mask)
    )

    def packed(x: Tensor, order: Tensor) -> Tensor:
        return x.transpose(1, 2).flatten(0, 1).index_select(0, order).transpose(0, 1)[None]

    tensors = packed(query, query_order), packed(key, key_order), packed(value, key_order)
    out = original(module, *tensors, None, **options | _bounds(query_starts, key_starts))[0][0]
    return torch.zeros_like(out).index_copy(0, query_order, out).unflatten(0, (batch, length))


def _packing(mask: Tensor) -> tuple[Tensor, Tensor]:
    """An order of the tokens that puts all padding last, and where each sequence then starts."""
    starts = F.pad(mask.sum(1).cumsum(0, dtype=torch.int32), (1, 0))
    return mask.flatten().logical_not().argsort(stable=True), starts
