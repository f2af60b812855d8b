"""JAX's Pallas kernel for paged attention, for a TPU, where the shapes suit it."""

from typing import Any

from torch_pjrt._base import _C
from torch_pjrt._kernels import pallas

_LANES = 128
_QUERIES = 32
_KEYS = 512
# The kernel keeps the page table in a core's 1 MiB of scalar memory.
LARGEST_TABLE = 1 << 17


def _suits(query: _C.Type, cache: _C.Type, table: _C.Type) -> bool:
    # Each slot's heads must fill whole tiles of 32-bit words.
    words, left_over = divmod(cache.dims[2], 2 if cache.dtype == "bfloat16" else 4)
    return (
        query.dtype == "bfloat16"  # The kernel would round float32 products to bfloat16.
        and query.dims[2] % _LANES == 0
        and not left_over
        and (words in (1, 2, 4) or words % 8 == 0)
        and table.dims[0] * table.dims[1] <= LARGEST_TABLE
    )


def provide(for_tpu: bool, arguments: list[Any]) -> _C.Module | None:
    if _suits(*arguments[:3]) and pallas.has("ragged_paged_attention", "ragged_paged_attention"):
        return pallas.module_of(attend, for_tpu, arguments)
    return None


def attend(query: Any, cache: Any, table: Any, lengths: Any, starts: Any, *options: Any) -> Any:
    """The options are the scale, the window and the soft cap. Zero stands for none."""
    import jax.numpy as jnp
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    scale, window, soft_cap = options
    # The kernel needs the sequences that have queries to come first. The others take no room.
    is_idle = starts[1:] == starts[:-1]
    order = jnp.argsort(is_idle, stable=True)
    widening = None if cache.dtype == query.dtype else 1.0
    out = ragged_paged_attention(
        query,
        cache,
        jnp.maximum(lengths[order], 1),
        jnp.clip(table[order], 0, len(cache) - 1),
        jnp.concatenate([starts[:1], jnp.where(is_idle, starts[-1], starts[1:])[order]]),
        # With no sequence at all, it would start a copy that it never waits for.
        jnp.maximum(jnp.sum(~is_idle, dtype=jnp.int32), 1)[None],
        sm_scale=scale,
        sliding_window=window or None,
        soft_cap=soft_cap or None,
        k_scale=widening,
        v_scale=widening,
        num_kv_pages_per_block=min(table.shape[1], max(_KEYS // cache.shape[1], 1)),
        num_queries_per_block=min(len(query), _QUERIES),
    )
    return jnp.where(jnp.arange(len(query))[:, None, None] < starts[-1], out, 0)
