"""Cases that each rank runs: the options of FSDP2 and DDP, against one CPU process."""

import contextlib
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy
from torch.distributed.tensor import Shard
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.collectives import place
from tests.distributed.training import (
    Block,
    assert_same_weights,
    batch,
    filled,
    fit,
    sgd,
    sharded,
)
from tests.support import sample


def two_blocks():
    return filled(nn.Sequential(Block(), Block()))


def check_accumulating(model, reference, without_sync=contextlib.nullcontext):
    """Two steps, each of two halves of this rank's batch."""
    (rank, size), optimizer = place(), sgd(model)
    for step in range(2):
        halves = batch(step).chunk(size, 1)[rank].to("tpu").chunk(2, 1)
        for (x, y), context in zip(halves, [without_sync, contextlib.nullcontext], strict=True):
            with context():
                (mse_loss(model(x), y) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(model, fit(reference, sgd(reference), range(2), "cpu", clips=False))


def hybrid_sharding():
    mesh = init_device_mesh("tpu", (2, dist.get_world_size() // 2), mesh_dim_names=("dp", "fsdp"))
    model = sharded(two_blocks(), mesh=mesh)

    @contextlib.contextmanager
    def only_within_shards():
        model.set_requires_all_reduce(False)
        yield
        model.set_requires_all_reduce(True)

    check_accumulating(model, two_blocks(), only_within_shards)


def sharding_another_dimension():
    def by_columns(weight):
        return Shard(1) if weight.shape[1:] == (16,) else None

    check_accumulating(sharded(two_blocks(), shard_placement_fn=by_columns), two_blocks())


def resharding_to_pairs():
    size = dist.get_world_size()
    model = sharded(two_blocks(), reshard_after_forward=2 if size > 2 else False)
    check_accumulating(model, two_blocks())


def offloaded_shards():
    model, reference = sharded(two_blocks(), offload_policy=CPUOffloadPolicy()), two_blocks()
    fit(model, sgd(model), range(2), share=place(), clips=False)
    assert_same_weights(model, fit(reference, sgd(reference), range(2), "cpu", clips=False))


def a_hook_still_gets_a_flat_buffer():
    model, ranks = sharded(two_blocks()), []
    model[0].set_all_reduce_hook(lambda flat: ranks.append(flat.dim()))
    check_accumulating(model, two_blocks())
    assert ranks == [1] * 4


def ddp_options():
    for options in (
        {"gradient_as_bucket_view": True},
        {"bucket_cap_mb": 3e-4},
        {"find_unused_parameters": True},
    ):
        ours, reference = two_blocks(), two_blocks()
        if "find_unused_parameters" in options:
            ours.unused, reference.unused = (nn.Parameter(sample(3)) for _ in range(2))
        model = DistributedDataParallel(ours.to("tpu"), **options)
        check_accumulating(model, reference, model.no_sync)


def ddp_with_a_static_graph_and_channels_last():
    def network():
        layers = nn.Unflatten(1, (7, 1, 1)), nn.Conv2d(7, 7, 3, padding=1), nn.Flatten()
        return filled(nn.Sequential(*layers)).to(memory_format=torch.channels_last)

    model, reference = DistributedDataParallel(network().to("tpu"), static_graph=True), network()
    fit(model, sgd(model), range(3), share=place())
    assert_same_weights(model, fit(reference, sgd(reference), range(3), "cpu"))


def ddp_with_a_hook():
    model, calls, group = DistributedDataParallel(two_blocks().to("tpu")), [], dist.group.WORLD
    model.register_comm_hook(
        None, lambda _, bucket: calls.append(1) or allreduce_hook(group, bucket)
    )
    check_accumulating(model, two_blocks())
    assert calls


def ddp_with_uneven_inputs():
    (rank, size), reference = place(), filled(nn.Linear(7, 7))
    model = DistributedDataParallel(copy.deepcopy(reference).to("tpu"))
    optimizer, its_optimizer = sgd(model), sgd(reference)
    with model.join(divide_by_initial_world_size=False):
        fit(model, optimizer, [0], share=(rank, size), clips=False)
        fit(model, optimizer, [1] if rank == 0 else [], clips=False)
    assert_same_weights(model, fit(reference, its_optimizer, range(2), "cpu", clips=False))


CASES = [
    hybrid_sharding,
    sharding_another_dimension,
    resharding_to_pairs,
    offloaded_shards,
    a_hook_still_gets_a_flat_buffer,
    ddp_options,
    ddp_with_a_static_graph_and_channels_last,
    ddp_with_a_hook,
    ddp_with_uneven_inputs,
]
