"""Copies a sample, made on the CPU, to where a trial runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_nested(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Unlike pytree's map, takes every subclass of tuple (a size, a packed sequence) as a leaf."""
    if type(tree) in (list, tuple):
        return type(tree)(map_nested(fn, item) for item in tree)
    if type(tree) is dict:
        return {key: map_nested(fn, item) for key, item in tree.items()}
    return fn(tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [x for x in torch.utils._pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]


@dataclass(frozen=True)
class Place:
    """A device. If `wide`, floating-point inputs become float64, to give a reference result."""

    device: str
    wide: bool = False

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        if self.wide and dtype.is_complex:
            return torch.complex128
        return torch.float64 if self.wide and dtype.is_floating_point else dtype

    def put(self, tree: Any, gradients: bool = False) -> Any:
        """A copy with the same strides, offsets and shared storages. It compiles nothing."""
        storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}
        copies: dict[int, torch.Tensor] = {}

        def copy(x: torch.Tensor) -> torch.Tensor:
            if x.layout != torch.strided:
                return x.to(self.device, self.dtype(x.dtype), copy=True)
            if x.is_conj():
                return copy(x.conj()).conj()
            if x.is_neg():
                return copy(x.resolve_neg())
            storage = x.untyped_storage()
            key = (storage.data_ptr(), x.dtype)
            if key not in storages or not storage.nbytes():
                whole = x.is_contiguous() and x.nbytes == storage.nbytes()
                source = x if whole else x.new_empty(0).set_(storage)
                storages[key] = source.to(self.device, self.dtype(x.dtype), copy=True)
            return storages[key].as_strided(x.shape, x.stride(), x.storage_offset())

        def move(x: Any) -> Any:
            if isinstance(x, PackedSequence):
                order = move(x.sorted_indices), move(x.unsorted_indices)
                return PackedSequence(move(x.data), x.batch_sizes, *order)
            if isinstance(x, torch.dtype):
                return self.dtype(x)
            if not isinstance(x, torch.Tensor):
                return x
            if id(x) not in copies:
                copies[id(x)] = copy(x.detach()).detach()
                copies[id(x)].requires_grad_(gradients and x.requires_grad)
            return copies[id(x)]

        return map_nested(move, tree)

    def synchronize(self) -> None:
        torch.get_device_module(self.device).synchronize()


CPU = Place("cpu")
REFERENCE = Place("cpu", wide=True)
