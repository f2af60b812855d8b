"""Cases that each rank runs: a way to train in parallel, against one CPU process."""

import contextlib
import itertools
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from tests.support import assert_close, sample

WIDTH, BATCH = 7, 16  # No number of ranks divides the width.
STEPS, WARM_UP = 6, 3


class Block(nn.Module):
    def __init__(self, recomputes=False):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)
        self.recomputes = recomputes

    def change(self, x):
        return self.down(self.up(self.norm(x)).tanh())

    def forward(self, x):
        if self.recomputes:
            return x + checkpoint(self.change, x, use_reentrant=False)
        return x + self.change(x)


def filled(model):
    """Threads share the default generator, so it is not used."""
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = sample(*parameter.shape, seed=seed) * 0.3
    return model


def blocks(**options):
    return filled(nn.Sequential(*(Block(**options) for _ in range(4))))


def batch(step):
    return sample(2, BATCH, WIDTH, seed=100 + step)


def is_distributed(tensor):
    return isinstance(tensor, DTensor)


def sgd(model):
    # A foreach op cannot mix DTensors with tensors.
    kinds = sorted(model.parameters(), key=is_distributed)
    groups = [{"params": [*group]} for _, group in itertools.groupby(kinds, is_distributed)]
    return torch.optim.SGD(groups, lr=0.05, momentum=0.9)


def fit(model, optimizer, steps, device="tpu", share=(0, 1), reads=(), clips=True):
    for step in steps:
        x, y = batch(step).chunk(share[1], 1)[share[0]].to(device)
        loss = mse_loss(model(x).float(), y)
        loss.backward()
        if clips:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step in reads:
            assert loss.item() > 0
    return model


def meet():
    """A barrier that moves no counter."""
    store = dist.distributed_c10d._get_default_store()
    meeting, place = divmod(store.add("arrivals", 1) - 1, dist.get_world_size())
    if place == dist.get_world_size() - 1:
        store.set(f"meeting {meeting}", "")
    store.wait([f"meeting {meeting}"])


def counters():
    """Threads share the counters, so all stand still while they are read."""
    torch.tpu.synchronize()
    meet()
    found = torch.tpu.counters()
    meet()
    return found


def programs():
    found = counters()
    return found["compiles"] + found["cache_loads"]


@contextlib.contextmanager
def counting_on_all_ranks():
    moved, before = {}, counters()
    yield moved
    moved.update({name: count - before[name] for name, count in counters().items()})


def whole(tensor):
    return (tensor.to("tpu").full_tensor() if is_distributed(tensor) else tensor).cpu()


def assert_same_weights(model, reference, **tolerances):
    weights = [whole(tensor) for tensor in model.state_dict().values()]
    assert_close(weights, [*reference.state_dict().values()], **tolerances)


def check(model, reference, share=None, clips=True, **tolerances):
    options = {"share": share or (dist.get_rank(), dist.get_world_size()), "clips": clips}
    optimizer = sgd(model)
    fit(model, optimizer, range(WARM_UP - 1), **options)
    programs()  # The step after a wait is cut differently.
    fit(model, optimizer, [WARM_UP - 1], **options)
    warm = programs()
    fit(model, optimizer, range(WARM_UP, STEPS), **options)
    assert programs() == warm
    fit(reference, sgd(reference), range(STEPS), "cpu", clips=clips)
    assert_same_weights(model, reference, **tolerances)


def replicated(model):
    device = torch.tpu.current_device()
    return DistributedDataParallel(model.to(device), device_ids=[device])


def sharded(model, **options):
    options.setdefault("mesh", init_device_mesh("tpu", (dist.get_world_size(),)))
    for part in (*model, model):
        fully_shard(part, **options)
    return model


def split(model, mesh):
    parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})
    return model


def ddp():
    check(replicated(blocks()), blocks())


def ddp_compiled():
    check(torch.compile(replicated(blocks())), blocks())


def ddp_with_sparse_gradients():
    """The ranks look up different numbers of ids, which change at each step."""
    rank, size = dist.get_rank(), dist.get_world_size()

    def model():
        return filled(nn.Sequential(nn.Embedding(50, WIDTH, sparse=True), nn.Linear(WIDTH, 1)))

    def loss(model, step, rank, device):
        ids = (torch.arange(17 + (step + 3 * rank) % 11) ** 2 + step + rank) % 49 + 1
        return model(ids.to(device)).square().mean()

    def optimizers(model):
        table, *others = model.parameters()
        return torch.optim.SparseAdam([table], lr=0.05), torch.optim.SGD(others, lr=0.05)

    ours, reference = replicated(model()), model()
    all_optimizers = [*optimizers(ours), *optimizers(reference)]
    for step in range(STEPS):
        loss(ours, step, rank, "tpu").backward()
        (sum(loss(reference, step, other, "cpu") for other in range(size)) / size).backward()
        assert ours.module[0].weight.grad.is_sparse
        for optimizer in all_optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(ours, reference)


def fsdp():
    check(sharded(blocks()), blocks())


def fsdp_compiled():
    model = blocks()
    for block in model:
        block.compile()
    check(sharded(model), blocks())


def fsdp_checkpointing():
    check(sharded(blocks(recomputes=True)), blocks())


def fsdp_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    # bfloat16 has three digits, and the steps move weights by about 0.1.
    check(sharded(blocks(), mp_policy=policy), blocks(), atol=4e-3, rtol=0)


def tensor_parallel():
    mesh = init_device_mesh("tpu", (dist.get_world_size(),))
    # PyTorch cannot clip a mixture of DTensors and tensors.
    check(split(blocks().to("tpu"), mesh), blocks(), (0, 1), clips=False)


def tensor_parallel_compiled():
    mesh = init_device_mesh("tpu", (dist.get_world_size(),))
    check(torch.compile(split(blocks().to("tpu"), mesh)), blocks(), (0, 1), clips=False)


def fsdp_with_tensor_parallel():
    mesh = init_device_mesh("tpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    model = sharded(split(blocks(), mesh["tp"]), mesh=mesh["dp"])
    check(model, blocks(), (mesh["dp"].get_local_rank(), mesh["dp"].size()), clips=False)


def sync_batch_norm():
    def model():
        return filled(nn.Sequential(Block(), nn.BatchNorm1d(WIDTH), Block()))

    check(replicated(nn.SyncBatchNorm.convert_sync_batchnorm(model())), model())


def pipeline():
    rank, size = dist.get_rank(), dist.get_world_size()
    own = slice(rank * 4 // size, (rank + 1) * 4 // size)
    model, device = blocks()[own].to("tpu"), torch.device("tpu", torch.tpu.current_device())
    schedule = Schedule1F1B(PipelineStage(model, rank, size, device), 4, mse_loss)
    optimizer, seen = sgd(model), []
    for step in range(STEPS):
        x, y = batch(step).to(device)
        schedule.step(*[x][: rank == 0], target=y)
        optimizer.step()
        optimizer.zero_grad()
        seen.append(programs())
    assert seen[-1] == seen[WARM_UP - 1]
    reference = blocks()
    fit(reference, sgd(reference), range(STEPS), "cpu", clips=False)
    assert_same_weights(model, reference[own])


def one_rank_reads_the_loss():
    rank, size = dist.get_rank(), dist.get_world_size()
    reference = blocks()
    fit(reference, sgd(reference), range(8), "cpu")
    for model in (replicated(blocks()), sharded(blocks())):
        fit(model, sgd(model), range(8), share=(rank, size), reads=(1, 2, 6) if rank == 1 else ())
        assert_same_weights(model, reference)


def _with_adam(model):
    return model, torch.optim.AdamW(model.parameters(), lr=0.01)


def save():
    model, optimizer = _with_adam(sharded(blocks()))
    fit(model, optimizer, range(2), share=(dist.get_rank(), dist.get_world_size()))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=os.environ["CHECKPOINT"])


def resume():
    model, optimizer = _with_adam(sharded(blocks()))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.load(state, checkpoint_id=os.environ["CHECKPOINT"])
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    reference, its_optimizer = _with_adam(blocks())
    fit(reference, its_optimizer, range(2), "cpu")
    assert_same_weights(model, reference)
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        moments = {name: whole(value) for name, value in optimizer.state[ours].items()}
        assert_close(moments, its_optimizer.state[theirs], atol=1e-7)
    fit(model, optimizer, [2], share=(dist.get_rank(), dist.get_world_size()))
    assert_same_weights(model, fit(reference, its_optimizer, [2], "cpu"))


def ring_attention():
    ranks, rank = dist.get_world_size(), dist.get_rank()
    whole = [sample(1, 2, 8 * ranks, 4, seed=i).requires_grad_() for i in range(3)]
    seed = sample(*whole[0].shape, seed=3)
    out = F.scaled_dot_product_attention(*whole, is_causal=True)
    expected = out, *torch.autograd.grad(out, whole, seed)
    mesh = init_device_mesh("tpu", (ranks,))
    *leaves, seed = own = [x.detach().to("tpu") for x in (*whole, seed)]
    with context_parallel(mesh, buffers=own, buffer_seq_dims=[2] * 4, no_restore_buffers=set(own)):
        out = F.scaled_dot_product_attention(*(x.requires_grad_() for x in leaves), is_causal=True)
        found = out, *torch.autograd.grad(out, leaves, seed)
    # To balance the work, a rank has one part from each end of the sequence.
    parts = [x.chunk(2 * ranks, 2) for x in expected]
    assert_close(found, [torch.cat([x[rank], x[-1 - rank]], 2) for x in parts])


CASES = [
    ddp,
    ddp_with_sparse_gradients,
    fsdp,
    fsdp_checkpointing,
    fsdp_mixed_precision,
    tensor_parallel,
    fsdp_with_tensor_parallel,
    sync_batch_norm,
    pipeline,
    one_rank_reads_the_loss,
]
COMPILED_CASES = [ddp_compiled, fsdp_compiled, tensor_parallel_compiled]
# PyTorch patches attention for the whole process, so its ranks cannot be threads.
PROCESS_CASES = [ring_attention]
