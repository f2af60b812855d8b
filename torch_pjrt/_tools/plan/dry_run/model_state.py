"""Counts the weights and optimizer state that this rank holds."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves


@dataclass
class ModelState:
    weights: int = 0
    optimizer: int = 0
    largest: list[tuple[int, str]] = field(default_factory=list)
    ranks: int = 1
    replicas: int = 1  # How many different batches the job works on at once.
    has_fsdp_or_ddp: bool = False  # Without one, `replicas` counts the stages of a pipeline too.
    gradients: int = 0  # Of the whole parameters that are trained, and not of their shards.


def measure_model_state() -> ModelState:
    # By type alone, since some objects compute whatever attribute is asked of them.
    kinds = (torch.nn.Module, torch.optim.Optimizer)
    found = [x for x in gc.get_objects() if issubclass(type(x), kinds)]
    modules = [x for x in found if isinstance(x, torch.nn.Module) and "_buffers" in vars(x)]
    optimizers = [x for x in found if isinstance(x, torch.optim.Optimizer) and "state" in vars(x)]
    named = [
        (f"{type(module).__name__}.{name}", tensor)
        for module in modules
        for name, tensor in (*module._parameters.items(), *module._buffers.items())
    ]
    named += [("a weight", p) for x in optimizers for g in x.param_groups for p in g["params"]]
    trained = {id(p): p for x in optimizers for g in x.param_groups for p in g["params"]}
    weights = _storages(named)
    states = _storages(("state", t) for x in optimizers for t in tree_leaves([*x.state.values()]))
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    return ModelState(
        sum(size for size, _ in weights),
        sum(size for size, _ in states),
        sorted(set(weights), reverse=True)[:3],
        ranks,
        *_replicas(modules, [tensor for _, tensor in named], ranks),
        gradients=sum(p.numel() * p.itemsize for p in trained.values() if p.requires_grad),
    )


def _storages(named: Iterable[tuple[str, Any]]) -> list[tuple[int, str]]:
    storages: dict[int, tuple[int, str]] = {}
    for name, tensor in named:
        local = getattr(tensor, "_local_tensor", tensor)
        if type(local) in (torch.Tensor, torch.nn.Parameter) and local.device.type == "tpu":
            storage = local.untyped_storage()
            label = f"{name}, {str(local.dtype).removeprefix('torch.')}{list(local.shape)}"
            storages.setdefault(storage.data_ptr(), (storage.nbytes(), label))
    return list(storages.values())


def _replicas(modules: list[Any], weights: list[Any], ranks: int) -> tuple[int, bool]:
    for module in modules:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel):
            return dist.get_world_size(module.process_group), True
        if hasattr(type(module), "_get_fsdp_state"):
            for group in module._get_fsdp_state()._fsdp_param_groups:
                return int(group.mesh_info.mesh.size()), True
    meshes = [weight.device_mesh.size() for weight in weights if hasattr(weight, "device_mesh")]
    return int(ranks // max(meshes, default=1)), False
