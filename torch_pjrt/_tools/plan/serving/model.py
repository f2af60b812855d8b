"""One rank's part of a transformers model, on paged attention, as vLLM's plugin runs it."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from torch_pjrt._device._paged_attention import paged_attention
from torch_pjrt._tools.plan.serving.workload import PAGE_SIZE, Workload

_ATTENTION = "torch_pjrt_paged"
_SPLIT_SIZES = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")


def read_config(workload: Workload) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(workload.model, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise RuntimeError(f"cannot read the configuration of {workload.model}: {error}") from None
    config = config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    if (
        type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        or config.is_encoder_decoder
        or hasattr(config, "kv_lora_rank")
        or not hasattr(config, "num_attention_heads")
        or kinds - {"full_attention", "sliding_attention"}
    ):
        raise RuntimeError(
            f"--serve takes a decoder with plain attention, and {workload.model} is a "
            f"{config.model_type}"
        )
    length = workload.input_tokens + workload.output_tokens
    if length > (most := getattr(config, "max_position_embeddings", length)):
        raise RuntimeError(f"{workload.model} takes {most:,} tokens, but a request has {length:,}")
    return config


def _shard(config: Any, ranks: int) -> bool:
    """As in vLLM, ranks share a key head if there are too few. False if the model cannot split."""
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    if not config.base_model_tp_plan or heads % ranks or (key_heads % ranks and ranks % key_heads):
        return False
    config.head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    config.num_attention_heads = heads // ranks
    config.num_key_value_heads = max(key_heads // ranks, 1)
    for name in ("vocab_size", *_SPLIT_SIZES):
        if size := getattr(config, name, None):
            setattr(config, name, math.ceil(size / ranks))
    config.pad_token_id = config.bos_token_id = config.eos_token_id = None
    return True


class _NarrowLinear(nn.Module):
    def __init__(self, wide: nn.Linear, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros_like(wide.weight, dtype=dtype), requires_grad=False)
        self.scale, self.bias = nn.Parameter(wide.weight.new_ones(wide.out_features)), wide.bias

    def forward(self, x: Tensor) -> Tensor:
        y = nn.functional.linear(x, self.weight.to(x.dtype)) * self.scale
        return y if self.bias is None else y + self.bias


def _sum_over_ranks(_module: nn.Module, _inputs: Any, output: Any) -> None:
    dist.all_reduce(output[0] if isinstance(output, tuple) else output)


class Decoder:
    def __init__(self, config: Any, workload: Workload, ranks: int) -> None:
        transformers.AttentionInterface.register(_ATTENTION, self._attend)
        self._workload, self._ranks = workload, ranks
        self.caches: dict[nn.Module, Tensor] = {}
        with torch.device("tpu"):
            self.model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.bfloat16, attn_implementation=_ATTENTION
            ).eval()
        if workload.quantization:
            self._narrow(torch.int8 if workload.quantization == "int8" else torch.float8_e4m3fn)
        if ranks > 1:
            self._add_collectives()

    @classmethod
    def of(cls, workload: Workload, ranks: int) -> "Decoder | None":
        config = read_config(workload)
        return cls(config, workload, ranks) if ranks == 1 or _shard(config, ranks) else None

    def _narrow(self, dtype: torch.dtype) -> None:
        if any(weight.dim() == 3 for weight in self.model.parameters()):
            raise RuntimeError("the plugin for vLLM does not support quantized experts")
        for parent in list(self.model.base_model.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.Linear):
                    setattr(parent, name, _NarrowLinear(child, dtype))

    def _add_collectives(self) -> None:
        """The embedding, and each layer's attention and feed-forward part, end in an all-reduce."""
        layers = [m for m in self.model.modules() if isinstance(m, GradientCheckpointingLayer)]
        parts = [part for layer in layers for part in layer.children()]
        for part in (self.model.get_input_embeddings(), *parts):
            if any(weight.dim() > 1 for weight in part.parameters()):
                part.register_forward_hook(_sum_over_ranks)

    def _attend(self, layer: Any, *arrays: Any, **options: Any) -> tuple[Tensor, None]:
        query, key, value = (x[0].transpose(0, 1) for x in arrays[:3])
        if layer not in self.caches:
            is_narrow = self._workload.kv_cache_dtype == "fp8"
            shape = self._batch[0].numel(), PAGE_SIZE, 2 * key.size(1), key.size(2)
            self.caches[layer] = key.new_zeros(
                shape, dtype=torch.float8_e4m3fn if is_narrow else None
            )
        attended = paged_attention(
            query,
            key,
            value,
            self.caches[layer],
            *self._batch,
            scale=options.get("scaling"),
            window=options.get("sliding_window"),
            soft_cap=options.get("softcap"),
            sinks=options.get("s_aux"),
        )
        return attended[None], None

    def step(self, tokens: int, sequences: int, keys: int) -> Callable[[], Tensor]:
        """A step in which a query sees that many keys on average. It gives the greedy tokens."""
        self.caches.clear()
        # The cost model takes each sequence to fill half of its row of the table.
        pages = math.ceil(2 * keys / PAGE_SIZE)
        shapes = (sequences, pages), (sequences,), (sequences + 1,)
        self._batch = [torch.zeros(shape, dtype=torch.int32).to("tpu") for shape in shapes]
        ids = torch.zeros(1, tokens, dtype=torch.int32).to("tpu")

        def run() -> Tensor:
            hidden = self.model.base_model(input_ids=ids, position_ids=ids, use_cache=False)[0]
            logits = self.model.get_output_embeddings()(hidden[0, :sequences])
            if self._ranks > 1:
                parts = [torch.empty_like(logits) for _ in range(self._ranks)]
                dist.all_gather(parts, logits)
                logits = torch.cat(parts, 1)
            return logits.float().argmax(1)

        return run
