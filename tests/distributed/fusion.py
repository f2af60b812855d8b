"""Cases for ranks whose collectives are StableHLO ops: how those share programs."""

import re

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import mse_loss

from tests.distributed.collectives import place
from tests.distributed.training import (
    WIDTH,
    assert_same_weights,
    batch,
    blocks,
    counting_on_all_ranks,
    fit,
    replicated,
    sgd,
    sharded,
    split,
)
from tests.support import assert_close, sample


def on_two_axes():
    mesh = init_device_mesh("tpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    model = sharded(split(blocks(), mesh["tp"]), mesh=mesh["dp"])
    return model, (mesh["dp"].get_local_rank(), mesh["dp"].size())


def two_groups_in_a_program():
    (model, share), reference = on_two_axes(), blocks()
    optimizer = sgd(model)
    fit(model, optimizer, range(2), share=share, clips=False)
    with counting_on_all_ranks() as moved:
        fit(model, optimizer, [2], share=share, clips=False)
    assert moved["fused_collectives"] == moved["collectives"] > 0
    # Each rank agrees once for the forward pass, and once for the backward pass.
    assert moved["agreements"] == 2 * dist.get_world_size() < moved["launches"] / 4, moved
    texts = (program.stablehlo() for program in torch.tpu.programs())
    assert any(len(set(re.findall(r"replica_groups = dense<(.*?)>", x))) == 2 for x in texts)
    # One rank alone reads, and so cuts its programs elsewhere.
    reads = (3, 4, 7) if dist.get_rank() == 2 else ()
    fit(model, optimizer, range(3, 9), share=share, reads=reads, clips=False)
    assert_same_weights(model, fit(reference, sgd(reference), range(9), "cpu", clips=False))


def groups_that_form_no_mesh():
    """Each rank's two pairs make a ring, in which a difference would not reach every rank."""
    rank, x = dist.get_rank(), sample(4, 3)
    pairs = [[0, 1], [2, 3], [1, 2], [0, 3]]
    groups = [dist.new_group(pair) for pair in pairs]
    own = x[rank].to("tpu")
    for pair, group in zip(pairs, groups, strict=True):
        x[pair] = x[pair].sum(0)
        if rank in pair:
            dist.all_reduce(own, group=group)
            own = own * 1 if rank == 3 else own
    assert_close(own, x[rank])


def ranks_with_other_lengths():
    rank, size = place()

    def own_batch(step, rank):
        return sample(2, 3, 5 + (7 * step + 11 * rank) % 23, WIDTH, seed=step * size + rank)

    def loss_of(model, x, y):
        return mse_loss(model(x), y)

    for wrap in (replicated, sharded):
        model, reference = wrap(blocks()), blocks()
        optimizers = sgd(model), sgd(reference)
        for step in range(10):
            with counting_on_all_ranks() as moved:
                loss_of(model, *(x.to("tpu") for x in own_batch(step, rank))).backward()
                (
                    sum(loss_of(reference, *own_batch(step, r)) for r in range(size)) / size
                ).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
            if step >= 5:
                assert moved["fused_collectives"] == moved["collectives"], (wrap, step, moved)
        assert_same_weights(model, reference)


def a_captured_step():
    (rank, size), model, reference = place(), blocks().to("tpu"), blocks()
    optimizer, graph = torch.optim.SGD(model.parameters(), lr=0.05), torch.tpu.TPUGraph()
    given = batch(0).chunk(size, 1)[rank].to("tpu")
    with torch.tpu.graph(graph):
        mse_loss(model(given[0]), given[1]).backward()
        for weight in model.parameters():
            dist.all_reduce(weight.grad, dist.ReduceOp.AVG)
        optimizer.step()
    for step in range(3):
        given.copy_(batch(step).chunk(size, 1)[rank])
        graph.replay()
    its_optimizer = torch.optim.SGD(reference.parameters(), lr=0.05)
    assert_same_weights(model, fit(reference, its_optimizer, range(3), "cpu", clips=False))


CASES = [two_groups_in_a_program, groups_that_form_no_mesh, ranks_with_other_lengths]
# These also hold where collectives go through the host.
ANY_CASES = [a_captured_step]
