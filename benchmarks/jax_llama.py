"""A Llama training step as a JAX user writes it: bfloat16, plain attention, one donated jit."""

from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.jax_steps import adamw, next_token_loss


def _norm(x: Any, weight: Any) -> Any:
    wide = x.astype(jnp.float32)
    return weight * (wide * jax.lax.rsqrt((wide**2).mean(-1, keepdims=True) + 1e-6)).astype(x.dtype)


def _rotate(x: Any) -> Any:
    length, width = x.shape[1], x.shape[-1]
    angles = jnp.arange(length)[:, None] * 10000 ** (-jnp.arange(0, width, 2) / width)
    cos, sin = (f(angles)[:, None].astype(x.dtype) for f in (jnp.cos, jnp.sin))
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def _layer(x: Any, w: dict[str, Any], width: int) -> Any:
    normed = _norm(x, w["attention_norm"])
    q, k, v = ((normed @ w[name]).reshape(*x.shape[:2], -1, width) for name in "qkv")
    attended = jax.nn.dot_product_attention(_rotate(q), _rotate(k), v, is_causal=True)
    x = x + attended.reshape(x.shape) @ w["out"]
    normed = _norm(x, w["mlp_norm"])
    return x + (jax.nn.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"]


def step_text(config: dict[str, int], tokens: int) -> str:
    hidden, inner, words = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    width = hidden // config["num_attention_heads"]
    shared = width * config["num_key_value_heads"]

    def array(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    layer = {
        **{name: array(hidden) for name in ("attention_norm", "mlp_norm")},
        **{name: array(hidden, hidden) for name in ("q", "out")},
        **{name: array(hidden, shared) for name in "kv"},
        **{name: array(hidden, inner) for name in ("gate", "up")},
        "down": array(inner, hidden),
    }
    weights = {
        "embedding": array(words, hidden),
        "layers": [layer] * config["num_hidden_layers"],
        "norm": array(hidden),
        "head": array(hidden, words),
    }

    def loss(w: dict[str, Any], ids: Any) -> Any:
        x = w["embedding"][ids]
        for own in w["layers"]:
            x = _layer(x, own, width)
        return next_token_loss((_norm(x, w["norm"]) @ w["head"]).astype(jnp.float32), ids)

    state = (weights, weights, weights, jax.ShapeDtypeStruct((), jnp.float32))
    ids = jax.ShapeDtypeStruct((1, tokens), jnp.int32)
    traced = jax.jit(adamw(loss), donate_argnums=0).trace(state, ids)
    return str(traced.lower(lowering_platforms=("tpu",)).as_text())
