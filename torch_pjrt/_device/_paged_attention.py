"""Attention for a serving step, over a cache of pages."""

import functools

import torch
from torch import Tensor


def paged_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cache: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    key_scale: float = 1.0,
    value_scale: float = 1.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Writes the new tokens' keys and values into `cache`, and attends causally over each sequence.

    The tokens of all the sequences lie end to end, as [tokens, heads, features].
    docs/guides/attention.md describes the other arguments.
    """
    options = scale, window, soft_cap, key_scale, value_scale, alibi_slopes, sinks
    return torch.ops.torch_pjrt.paged_attention.default(
        query, key, value, cache, page_table, lengths, query_starts, *options
    )


@functools.cache
def register() -> None:
    torch.library.register_fake(
        "torch_pjrt::paged_attention", lambda query, *_: query.new_empty(query.shape)
    )
