"""`flash_attn.layers.rotary`."""

from typing import Any

import torch
from torch import Tensor

__all__ = [
    "RotaryEmbedding",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def _halves(x: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    return x.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else x.chunk(2, -1)


def _joined(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    first, second = _halves(x, interleaved)
    return _joined(-second, first, interleaved)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """`cos` and `sin` have a row for each token, which all its heads share."""
    width = 2 * cos.size(-1)
    if width > x.size(-1):
        raise ValueError(f"rotary: {width} features cannot be rotated in heads of {x.size(-1)}")
    cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)
    a, b = _halves(x[..., :width], interleaved)
    turned = _joined(a * cos - b * sin, b * cos + a * sin, interleaved)
    return turned if width == x.size(-1) else torch.cat([turned, x[..., width:]], -1)


def rotate_at(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The same in float32, as the kernels compute it."""
    return apply_rotary_emb_torch(x.float(), cos.float(), sin.float(), interleaved).to(x.dtype)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    places = torch.arange(x.size(-3), device=x.device)
    offsets: Any = seqlen_offsets
    if cu_seqlens is not None:
        sequences = torch.searchsorted(cu_seqlens[1:-1].long(), places, right=True)
        places = places - cu_seqlens[sequences]
        offsets = offsets if isinstance(offsets, int) else offsets[sequences]
    elif not isinstance(offsets, int):
        offsets = offsets[:, None]
    turned = rotate_at(x, cos[places + offsets], sin[places + offsets], interleaved)
    return _written(x, turned) if inplace else turned


apply_rotary_emb_func = apply_rotary_emb


def _written(x: Tensor, turned: Tensor) -> Tensor:
    """As with the kernel, autograd sees the result and not the write, so a leaf may be written."""
    x.data.copy_(turned.detach())
    return turned if turned.requires_grad else x


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    if qkv.dim() == 4 and num_heads_q is None:
        raise ValueError(f"rotary: qkv of shape {list(qkv.shape)} needs num_heads_q")
    heads = qkv.flatten(2, -2)
    queries = qkv.size(3) if qkv.dim() == 5 or num_heads_q is None else num_heads_q
    shared = (heads.size(2) - queries) // 2
    q, k, v = heads.split([queries, shared, shared], 2)
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    q = apply_rotary_emb(q, cos, sin, interleaved, False, seqlen_offsets)
    k = apply_rotary_emb(k, cos_k, sin_k, interleaved, False, seqlen_offsets)
    return _written(qkv, torch.cat([q, k, v], 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    k, v = kv.unbind(2)
    k = apply_rotary_emb(k, cos, sin, interleaved, False, seqlen_offsets)
    return _written(kv, torch.stack([k, v], 2))


class RotaryEmbedding(torch.nn.Module):
    """With `scale_base`, it is XPos. The tables are computed at each call, which XLA fuses."""

    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = dim, float(base)
        self.interleaved, self.scale_base = interleaved, scale_base
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self._seq_len_cached = 0

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        features = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)
        return torch.pow(self.base, features / self.dim).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        """Models that subclass this one call it, and read what it sets."""
        self._seq_len_cached = length = max(seqlen, self._seq_len_cached)
        places = torch.arange(length, dtype=torch.float32, device=device)[:, None]
        is_exact = self.inv_freq.dtype == torch.float32
        angles = places * (self.inv_freq if is_exact else self._compute_inv_freq(device))
        scale: Any = 1.0
        if self.scale_base is not None:
            features = torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)
            decay = (features + 0.4 * self.dim) / (1.4 * self.dim)
            scale = decay ** ((places - length // 2) / self.scale_base)
        tables = angles.cos(), angles.sin()
        self._cos_cached, self._sin_cached = ((x * scale).to(dtype) for x in tables)
        self._cos_k_cached, self._sin_k_cached = ((x / scale).to(dtype) for x in tables)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        end = qkv.size(1) + seqlen_offset if isinstance(seqlen_offset, int) else 0
        self._update_cos_sin_cache(end if max_seqlen is None else max_seqlen, qkv.device, qkv.dtype)
        own, keys = (self._cos_cached, self._sin_cached), (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(
                qkv, *own, *keys, self.interleaved, seqlen_offset, num_heads_q
            )
        return (
            apply_rotary_emb(qkv, *own, self.interleaved, True, seqlen_offset),
            apply_rotary_emb_kv_(kv, *keys, self.interleaved, seqlen_offset),
        )
