"""`flash_attn.flash_attn_interface`. The greatest lengths are not used, so they compile nothing."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_pjrt._device._packed_attention import attend
from torch_pjrt._substitutes.flash_attn.rotary import rotate_at

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

Window = tuple[int, int]
_LONGEST_PAGE = 256


def _results(out: Tensor, totals: Tensor, dropout: float, wants_probabilities: bool) -> Any:
    if wants_probabilities and dropout > 0:
        raise NotImplementedError(
            "flash_attn: return_attn_probs gives the log-sum-exp here, but not the pattern of "
            f"dropout, so it needs dropout_p=0, got {dropout}"
        )
    return (out, totals, out.new_empty(0)) if wants_probabilities else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    is_plain = tuple(window_size) == (-1, -1) and softcap <= 0 and alibi_slopes is None
    # PyTorch's causal mask starts at the first key, and FlashAttention's ends at the last.
    masks = causal and q.size(1) > 1
    if is_plain and not return_attn_probs and not (masks and q.size(1) != k.size(1)):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(
            q, k, v, None, dropout_p, masks, scale=softmax_scale, enable_gqa=q.size(1) != k.size(1)
        )
        return out.transpose(1, 2).contiguous()
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(q, k, v, None, None, 0, 0, *options, return_attn_probs)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    q, k, v = qkv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(2)
    return flash_attn_func(q, k, v, *args, **kwargs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    is_paged = block_table is not None
    out, totals = attend(
        *(q, k, v, cu_seqlens_q, None if is_paged else cu_seqlens_k),
        key_counts=cu_seqlens_k.diff() if is_paged else None,
        page_table=block_table,
        slopes=alibi_slopes,
        dropout=dropout_p,
        scale=softmax_scale,
        is_causal=causal,
        window=window_size,
        soft_cap=max(softcap, 0.0),
    )
    return _results(out, totals, dropout_p, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = qkv.unbind(1)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, 0, 0, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    k, v = kv.unbind(1)
    return flash_attn_varlen_func(q, k, v, *args, **kwargs)


@torch.no_grad()
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    if (k is None) != (v is None) or (k is not None and cache_seqlens is None):
        raise ValueError("flash_attn_with_kvcache: k needs v and cache_seqlens, and v needs k")
    if rotary_cos is not None and (k is None or rotary_sin is None):
        raise ValueError("flash_attn_with_kvcache: rotary_cos needs rotary_sin, k and v")
    if block_table is not None and not (cache_batch_idx is None and cache_leftpad is None):
        raise ValueError(
            "flash_attn_with_kvcache: block_table goes with no cache_batch_idx or cache_leftpad"
        )
    (batch, length), slots = q.shape[:2], k_cache.size(1)

    def count_to(end: int) -> Tensor:
        return torch.arange(end, dtype=torch.int32, device=q.device)

    rows = (count_to(batch) if cache_batch_idx is None else cache_batch_idx.int())[:, None]
    table = rows if block_table is None else block_table
    counts = table.size(1) * slots if cache_seqlens is None else cache_seqlens
    if isinstance(counts, int):
        counts = torch.full((batch,), counts, dtype=torch.int32, device=q.device)
    if k is not None and v is not None:
        places = counts[:, None] + count_to(k.size(1))
        if rotary_cos is not None and rotary_sin is not None:
            moves = causal or tuple(window_size) != (-1, -1)
            own = counts[:, None] + count_to(length) * moves
            q = rotate_at(q, rotary_cos[own], rotary_sin[own], rotary_interleaved)
            k = rotate_at(k, rotary_cos[places], rotary_sin[places], rotary_interleaved)
        if block_table is not None:
            rows, places = block_table.gather(1, (places // slots).long()), places % slots
        k_cache[rows, places], v_cache[rows, places] = k, v
        counts = counts + k.size(1)
    if block_table is None:
        # Seen as short pages, the cache is read only as far as it is filled.
        page = math.gcd(slots, _LONGEST_PAGE) if cache_leftpad is None else 1
        k_cache, v_cache = (x.reshape(-1, page, *x.shape[2:]) for x in (k_cache, v_cache))
        table = rows * (slots // page) + count_to(slots // page)
        if cache_leftpad is not None:
            table, counts = table + cache_leftpad[:, None], counts - cache_leftpad
    out, totals = attend(
        *(q.flatten(0, 1), k_cache, v_cache, count_to(batch + 1) * length),
        key_counts=counts,
        page_table=table,
        slopes=alibi_slopes,
        scale=softmax_scale,
        is_causal=causal,
        window=window_size,
        soft_cap=max(softcap, 0.0),
    )
    out = out.view(q.shape)
    return (
        (out, totals.unflatten(1, (batch, length)).transpose(0, 1)) if return_softmax_lse else out
    )
