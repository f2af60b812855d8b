"""vLLM's attention layers, on `torch.tpu.paged_attention`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.utils.math_utils import cdiv, next_power_of_2
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl

from torch_pjrt._device._paged_attention import paged_attention
from torch_pjrt._kernels.paged_attention import LARGEST_TABLE

_FLOAT8 = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}
_LARGEST_PAGE = 256


class Batch(NamedTuple):
    """What every layer needs to know of a step's sequences."""

    page_table: Tensor
    lengths: Tensor
    query_starts: Tensor


class PagedBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type["PagedAttention"]:
        return PagedAttention

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        """Pages grow until the table is small enough for a TPU's kernel."""
        config = get_current_vllm_config()
        tokens = config.model_config.max_model_len * config.scheduler_config.max_num_seqs
        needed = next_power_of_2(cdiv(tokens, LARGEST_TABLE))
        return max(default_block_size, min(needed, _LARGEST_PAGE))


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **others: Any,
    ) -> None:
        if others:
            raise ValueError(
                f"torch-pjrt's plugin for vLLM does not support attention with {', '.join(others)}"
            )
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = scale, kv_cache_dtype, sinks
        self._window, self._soft_cap = sliding_window, logits_soft_cap or None
        self._slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes).float()
        self._writes = kv_sharing_target_layer_name is None

    def new_cache(self, layer: Any, pages: int, page_size: int) -> Tensor:
        if layer.head_size_v != self.head_size:
            raise ValueError(
                "torch-pjrt's plugin for vLLM needs keys and values of one width, got "
                f"{self.head_size} and {layer.head_size_v}"
            )
        dtype = _FLOAT8.get(self.kv_cache_dtype, layer.kv_cache_torch_dtype)
        shape = pages, page_size, 2 * self.num_kv_heads, self.head_size
        return torch.zeros(shape, dtype=dtype, device="tpu")

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Batch,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        is_scaled = self.kv_cache_dtype in _FLOAT8
        attended = paged_attention(
            query,
            key if self._writes else None,
            value if self._writes else None,
            kv_cache,
            *attn_metadata,
            scale=self.scale,
            window=self._window,
            soft_cap=self._soft_cap,
            key_scale=layer._k_scale_float if is_scaled else 1.0,
            value_scale=layer._v_scale_float if is_scaled else 1.0,
            alibi_slopes=self._slopes,
            sinks=self.sinks,
        )
        return output.copy_(attended)
