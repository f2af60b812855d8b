"""LoRA with fixed sizes: every token meets every slot's adapter, and keeps only its own product."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.utils._pytree import tree_leaves, tree_map
from vllm.lora.worker_manager import LRUCacheWorkerLoRAManager
from vllm.model_executor.models import supports_lora

_STACKS = ("lora_a_stacked", "lora_b_stacked")


class LoraProducts:
    """What vLLM calls a Punica wrapper. A stack is [slots, 1, outputs, inputs]."""

    # Each row's slot, or -1. The runner sets it before each pass.
    token_lora_indices: Tensor

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @property
    def _embeddings_indices(self) -> Tensor:
        return self.token_lora_indices.clamp_min(0)

    def _is_own(self, stack: Tensor) -> Tensor:
        slots = torch.arange(len(stack), dtype=torch.int32, device=stack.device)
        return (self.token_lora_indices[:, None] == slots)[:, :, None]

    def _shrunk(self, x: Tensor, stack: Tensor) -> Tensor:
        every = linear(x.flatten(0, -2).to(stack.dtype), stack.flatten(0, 2))
        return torch.where(self._is_own(stack), every.unflatten(1, (len(stack), -1)), 0).sum(1)

    def _expanded(self, x: Tensor, stack: Tensor) -> Tensor:
        every = torch.einsum("tr,sor->tso", x.to(stack.dtype), stack[:, 0])
        # Selecting afterwards keeps one adapter's NaN from the others' requests.
        return torch.where(self._is_own(stack), every, 0).sum(1)

    def add_shrink(
        self, y: Any, x: Tensor, stacks: Sequence[Tensor], scale: float, **_: Any
    ) -> None:
        for part, stack in zip(y, stacks, strict=True):
            part.add_(self._shrunk(x, stack), alpha=scale)

    def add_expand(
        self,
        y: Tensor,
        x: Any,
        stacks: Sequence[Tensor],
        output_slices: Sequence[int],
        offset_start: int = 0,
        **_: Any,
    ) -> None:
        parts = zip(x, stacks, output_slices, strict=True)
        more = torch.cat([self._expanded(part, stack)[:, :size] for part, stack, size in parts], 1)
        y.view(-1, y.size(-1))[:, offset_start : offset_start + more.size(1)].add_(more)

    def add_lora_linear(
        self,
        y: Tensor,
        x: Tensor,
        a: Sequence[Tensor],
        b: Sequence[Tensor],
        scale: float,
        output_slices: Sequence[int],
        **_: Any,
    ) -> None:
        self.add_expand(y, [self._shrunk(x, stack) * scale for stack in a], b, output_slices)

    def add_lora_embedding(self, y: Tensor, x: Tensor, b: Tensor, **_: Any) -> None:
        self.add_expand(y, [x], [b], [y.size(-1)])

    def add_lora_logits(
        self, y: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float, **_: Any
    ) -> None:
        self.add_lora_linear(y, x, [a], [b], scale, [y.size(-1)])


class Adapters:
    """vLLM's manager of adapters. It writes them into copies of the stacks on the host, which are
    then uploaded whole. On the device, each new rank or slot would compile its own writes."""

    def __init__(self, config: Any, model: Any, device: torch.device) -> None:
        if not supports_lora(model):
            raise ValueError(f"vLLM has no LoRA for {type(model).__name__}")
        self.manager = LRUCacheWorkerLoRAManager(config, device, model.embedding_modules)
        self.manager.create_lora_manager(model, config)
        self._slots = self.manager._adapter_manager
        self._stacks = [
            (module, name, stacks, tree_map(lambda x: torch.zeros_like(x, device="cpu"), stacks))
            for module in self._slots.modules.values()
            for name in _STACKS
            for stacks in [getattr(module, name)]
        ]
        self._upload()

    def use(self, slots: Tensor) -> None:
        for products in self._slots.punica_wrapper_mapping.values():
            products.token_lora_indices = slots

    def slot_of(self, lora: Any) -> int:
        return -1 if lora is None else self._slots.lora_index_to_id.index(lora.lora_int_id)

    def activate(self, loras: set[Any]) -> None:
        active = self._slots.lora_index_to_id
        is_change = any(lora.lora_int_id not in active or lora.load_inplace for lora in loras)
        with self.changing() if is_change else contextlib.nullcontext():
            self.manager.set_active_adapters(loras, None)

    @contextlib.contextmanager
    def changing(self) -> Iterator[Any]:
        for module, name, _, on_host in self._stacks:
            setattr(module, name, on_host)
        try:
            yield self.manager
        finally:
            for module, name, on_device, _ in self._stacks:
                setattr(module, name, on_device)
            self._upload()

    def _upload(self) -> None:
        for *_, on_device, on_host in self._stacks:
            for stack, values in zip(tree_leaves(on_device), tree_leaves(on_host), strict=True):
                stack.copy_(values)
