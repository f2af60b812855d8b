"""Trains one of the jobs with FSDP2, float32 weights and AdamW: train.py NAME"""

import functools
import sys
from collections import Counter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_common import FSDPMeshInfo, ShardPlacementResult
from torch.distributed.tensor import Shard
from torch.nn import functional as F
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from benchmarks.published.jobs import JOBS, VARIANTS, Job
from benchmarks.published.layers import PRODUCTS, Exchange, Layer, linear


class Decoder(nn.Module):
    def __init__(self, job: Job, group: Any, expert_group: Any) -> None:
        super().__init__()
        model, self.group = job.model, group
        vocabulary = model.vocabulary // job.tensor_parallel
        self.embedding = nn.Embedding(vocabulary, model.width)
        self.layers = nn.ModuleList(
            Layer(model, number, group, expert_group) for number in range(model.layers)
        )
        self.norm, self.head = nn.RMSNorm(model.width), linear(model.width, vocabulary)

    def forward(self, tokens: Tensor, angles: Tensor) -> Any:
        x = self.embedding(tokens.flatten())
        x = Exchange.apply(x, self.group, False) if self.group else x
        for layer in self.layers:
            x = layer(x, angles)
        return self.head(
            Exchange.apply(self.norm(x), self.group, True) if self.group else self.norm(x)
        )


def keeping(names: list[str]) -> Any:
    products = Counter[bool]()

    def is_kept(context: Any, op: Any, *_: Any, **__: Any) -> bool:
        if op != torch.ops.aten.mm.default:
            return "attention" in names and "attention" in op.name()
        products[context.is_recompute] += 1
        return PRODUCTS[(products[context.is_recompute] - 1) % len(PRODUCTS)] in names

    return create_selective_checkpoint_contexts(is_kept)


def main(job: Job) -> None:
    dist.init_process_group("nccl")
    shape = dist.get_world_size() // job.tensor_parallel, job.tensor_parallel
    mesh = dist.device_mesh.init_device_mesh("cuda", shape, mesh_dim_names=("data", "tensor"))
    shape = dist.get_world_size() // job.expert_parallel, job.expert_parallel
    experts = dist.device_mesh.init_device_mesh("cuda", shape, mesh_dim_names=("data", "expert"))
    axes = mesh["tensor"], experts["expert"]
    with torch.device("meta"):
        model = Decoder(job, *(axis.get_group() if axis.size() > 1 else None for axis in axes))
    # MaxText casts weights before it gathers them, so their gradients are summed in bfloat16.
    is_titan = job.stack == "torchtitan"
    policy = MixedPrecisionPolicy(
        torch.bfloat16, torch.float32 if is_titan else None, cast_forward_inputs=False
    )
    selective: Any = (
        {"context_fn": functools.partial(keeping, job.kept.split())} if job.kept else {}
    )
    of_experts = ShardPlacementResult(Shard(0), FSDPMeshInfo(experts["data"], shard_mesh_dim=0))
    expert_weights = {
        weight
        for name, weight in model.named_parameters()
        if job.expert_parallel > 1 and ".own." in name
    }
    for number, layer in enumerate(model.layers):
        wrapped: Any = checkpoint_wrapper(layer, preserve_rng_state=False, **selective)
        wrapped = torch.compile(wrapped) if job.is_compiled else wrapped
        model.layers[number] = wrapped
        is_last = number == len(model.layers) - 1
        fully_shard(
            model.layers[number],
            mesh=mesh["data"],
            mp_policy=policy,
            reshard_after_forward=not is_last,
            shard_placement_fn=lambda weight: of_experts if weight in expert_weights else None,
        )
    fully_shard(model, mesh=mesh["data"], mp_policy=policy)
    model.to_empty(device="cuda")
    for weight in model.parameters():
        nn.init.zeros_(weight)
    # One op cannot take tensors of two meshes.
    by_mesh: dict[Any, list[Tensor]] = {}
    for weight in model.parameters():
        by_mesh.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
    optimizer = torch.optim.AdamW([{"params": own} for own in by_mesh.values()], fused=True)
    angles = torch.ones(job.length, job.model.head // 2, device="cuda")
    while True:
        tokens = torch.zeros(job.batch, job.length, dtype=torch.long).cuda()
        optimizer.zero_grad()
        F.cross_entropy(model(tokens, angles).float(), tokens.flatten()).backward()
        for own in by_mesh.values():
            nn.utils.clip_grad_norm_(own, 1.0)
        optimizer.step()


if __name__ == "__main__":
    main((JOBS | VARIANTS)[sys.argv[1]])
