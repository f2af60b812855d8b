"""Cases that each rank runs: experts on several ranks, against all of them on the CPU."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.distributed.collectives import place
from tests.distributed.training import counting_on_all_ranks
from tests.support import assert_close, sample

TOKENS, WIDTH, EXPERTS = 12, 8, 8


def layer(x, chosen, weights, capacity=None):
    order = chosen.argsort(stable=True)
    counts = (chosen[:, None] == torch.arange(EXPERTS, device=x.device)).sum(0)
    routing = torch.tpu.ExpertRouting(counts, len(x), capacity=capacity)
    ends = routing.counts.cumsum(0, dtype=torch.int32)
    results = F.grouped_mm(routing.dispatch(x[order]), weights, offs=ends).tanh()
    return routing.combine(results)[order.argsort()]


def check_step(step, function):
    rank, size = place()
    x, weights = sample(size, TOKENS, WIDTH, seed=step), sample(EXPERTS, WIDTH, WIDTH)
    # In the second step, one expert gets every token.
    chosen = sample(size, TOKENS, EXPERTS, seed=step).argmax(-1) * (step != 1)
    own = [t.to("tpu").requires_grad_() for t in (x[rank], weights.chunk(size)[rank])]
    with counting_on_all_ranks() as moved:
        out = function(own[0], chosen[rank].to("tpu"), own[1])
        found = out, *torch.autograd.grad(out.square().sum(), own)
    whole = [x.requires_grad_(), weights.requires_grad_()]
    out = torch.einsum("rtm,rtmn->rtn", x, weights[chosen]).tanh()
    by_x, by_weights = torch.autograd.grad(out.square().sum(), whole)
    assert_close(found, (out[rank], by_x[rank], by_weights.chunk(size)[rank]))
    return moved


def expert_parallel():
    last = [check_step(step, layer) for step in range(3)][-1]
    assert (last["host_reads"], last["compiles"]) == (0, 0)
    assert last["fused_collectives"] in (0, last["collectives"])


def expert_parallel_compiled():
    compiled = torch.compile(layer, fullgraph=True)
    for step in range(3):
        check_step(step, compiled)


def past_the_capacity():
    rank, size = place()
    x, weights = sample(TOKENS, WIDTH).to("tpu"), sample(EXPERTS // size, WIDTH, WIDTH).to("tpu")
    chosen = (torch.arange(TOKENS) % EXPERTS * (rank != 1)).to("tpu")
    kind, words = dist.DistBackendError, "rank 1 could not compute its input"
    if rank == 1:
        kind, words = RuntimeError, "12 rows are routed to one rank, but the capacity is 8"
    with pytest.raises(kind, match=words):
        layer(x, chosen, weights, capacity=8).cpu()
    with pytest.raises(ValueError, match=f"equally many for each of {size} ranks"):
        torch.tpu.ExpertRouting(chosen[: size + 1], TOKENS)
    check_step(0, layer)


CASES = [expert_parallel, past_the_capacity]
COMPILED_CASES = [expert_parallel_compiled]
