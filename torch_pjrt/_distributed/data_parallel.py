"""`nn.DataParallel` moves tensors by four functions that only CUDA has. Here they are copies."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import comm

from torch_pjrt._base.patching import around


def _device(name: Any) -> torch.device:
    if isinstance(name, int):
        return torch.device("cpu") if name < 0 else torch.device("tpu", name)
    return torch.device("tpu" if name is None else name)


def _scatter(
    tensor: Tensor, devices: Any, chunk_sizes: Any = None, dim: int = 0, streams: Any = None
) -> tuple[Tensor, ...]:
    sizes = chunk_sizes and list(chunk_sizes)
    parts = tensor.split(sizes, dim) if sizes else tensor.chunk(len(devices), dim)
    return tuple(part.to(_device(name)) for part, name in zip(parts, devices, strict=False))


def _gather(tensors: Sequence[Tensor], dim: int = 0, destination: Any = None) -> Tensor:
    return torch.cat([tensor.to(_device(destination)) for tensor in tensors], dim)


def _broadcast(tensors: Sequence[Tensor], devices: Any, buffer_size: int = 0) -> list[list[Tensor]]:
    return [[tensor.to(_device(name)) for tensor in tensors] for name in devices]


def _add(
    inputs: Sequence[Sequence[Tensor]], destination: Any = None, buffer_size: int = 0
) -> tuple[Tensor, ...]:
    moved = (
        [part.to(_device(destination)) for part in parts] for parts in zip(*inputs, strict=True)
    )
    return tuple(sum(parts[1:], parts[0]) for parts in moved)


def install() -> None:
    for name, ours in {
        "scatter": _scatter,
        "gather": _gather,
        "broadcast_coalesced": _broadcast,
        "reduce_add_coalesced": _add,
    }.items():

        @around(comm, name)
        def _(original: Any, *args: Any, _ours: Any = ours, **kwargs: Any) -> Any:
            is_for_gpu = torch.cuda.is_available() or "out" in kwargs
            return (original if is_for_gpu else _ours)(*args, **kwargs)
