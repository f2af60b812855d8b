"""JAX's Pallas flash attention, for a TPU, where JAX is installed and the shapes suit."""

import math
from typing import Any

from torch_pjrt._base import _C
from torch_pjrt._kernels import pallas

_LANES = 128
_BLOCK = 512
# Below this, the scores are small and XLA fuses the plain formula with its neighbours.
_SHORTEST = 1024


def _suits(query: _C.Type, key: _C.Type, value: _C.Type) -> bool:
    lengths, width = (query.dims[2], key.dims[2]), query.dims[3]
    return (
        query.dtype == "bfloat16"  # The kernel would round float32 products to bfloat16.
        and all(length >= _SHORTEST and length % _LANES == 0 for length in lengths)
        and value.dims[3] == width
        and width in (64, 128, 256)
    )


def provide(for_tpu: bool, arguments: list[Any]) -> _C.Module | None:
    types = arguments[1:]
    if _suits(*types[:3]) and pallas.has(
        "flash_attention", "_flash_attention_fwd", "_flash_attention_bwd"
    ):
        return pallas.module_of(forward if len(types) == 3 else backward, for_tpu, arguments)
    return None


def _prepare(is_causal: bool, query: Any, key: Any, value: Any) -> tuple[Any, Any, Any, Any]:
    """The kernel's module, its options, and keys and values with a head for each query head."""
    from jax.experimental.pallas.ops.tpu import flash_attention as kernel

    q, k = (math.gcd(x.shape[2], _BLOCK) for x in (query, key))
    blocks = kernel.BlockSizes(q, k, k, 1, q, k, k, q, k, k, q)
    sharing = query.shape[1] // key.shape[1]
    options = (False, is_causal, 1.0, blocks, False)
    return kernel, options, key.repeat(sharing, 1), value.repeat(sharing, 1)


def forward(is_causal: bool, query: Any, key: Any, value: Any) -> tuple[Any, Any]:
    """The queries are already scaled. Gives the output, and each row's logsumexp as a column."""
    import jax.numpy as jnp

    kernel, options, key, value = _prepare(is_causal, query, key, value)
    out, (*_, total, largest) = kernel._flash_attention_fwd(query, key, value, None, None, *options)
    return out, (largest + jnp.log(total))[..., None]


def backward(is_causal: bool, query: Any, key: Any, value: Any, *rest: Any) -> tuple[Any, ...]:
    import jax.numpy as jnp

    grad, out, logsumexp = rest
    kernel, options, keys, values = _prepare(is_causal, query, key, value)
    shift = logsumexp[..., 0]
    saved = (query, keys, values, None, None, out, jnp.ones_like(shift), shift)
    grad_query, *shared = kernel._flash_attention_bwd(*options, saved, grad)[:3]
    grouped = (*key.shape[:2], -1, *key.shape[2:])
    return grad_query, *(x.reshape(grouped).sum(2) for x in shared)
