"""Random programs of views, writes, casts, syncs and deletions give the CPU's results."""

import random

import pytest
import torch

from tests.support import DEVICE, sync

STEPS = 40
DTYPES = [torch.float32, torch.int32, torch.int64, torch.float64]


def a_view(rng, x):
    if x.dim() == 0:
        return x[None]
    dim, other = rng.randrange(x.dim()), rng.randrange(x.dim())
    size = x.size(dim)
    start = rng.randrange(size)
    elements = x.untyped_storage().nbytes() // x.itemsize
    return rng.choice(
        [
            lambda: x.transpose(dim, other),
            lambda: x.select(dim, start),
            lambda: x.narrow(dim, start, rng.randint(1, size - start)),
            lambda: x.movedim(dim, 0)[start :: rng.randint(2, 3)],
            lambda: rng.choice(x.chunk(2, dim)),
            lambda: x.reshape(-1),
            lambda: x.reshape(size, -1),
            lambda: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]),
            lambda: x.unfold(dim, rng.randint(1, size), rng.randint(1, 2)),
            lambda: x.diagonal(0, dim, other) if dim != other else x.detach(),
            lambda: x.as_strided((elements // 5, 2), (4, 2), 1) if elements >= 5 else x.detach(),
        ]
    )()


def overlaps_itself(x):
    addresses = torch.arange(x.untyped_storage().nbytes()).as_strided(x.shape, x.stride())
    return addresses.unique().numel() < x.numel()


def write(rng, x):
    if overlaps_itself(x):
        return
    fresh = (torch.arange(x.numel()) % 7).view(x.shape)
    number = rng.randint(-3, 3)
    rng.choice(
        [
            lambda: x.add_(number),
            lambda: x.fill_(number),
            lambda: x.copy_(fresh),
            lambda: x.copy_(x.flip(0) if x.dim() else x.clone()),
            lambda: x.masked_fill_(x > number, 1),
            lambda: torch.sub(fresh.to(x), x, out=x),
            lambda: torch._foreach_neg_([x]),
        ]
    )()


def compute(rng, x):
    dtype = rng.choice(DTYPES)
    return rng.choice([x.clone, x.contiguous, x.neg, lambda: x.to(dtype), lambda: x - x.sum()])()


def run(seed, device, sync_chance):
    rng, cuts = random.Random(seed), random.Random(seed + 1)
    shapes = [(4, 6), (2, 3, 4), (12,)]
    alive = [torch.arange(24.0)[: torch.Size(s).numel()].view(s).clone().to(device) for s in shapes]
    for _ in range(STEPS):
        index = rng.randrange(len(alive))
        action = rng.choices(["view", "write", "compute", "delete"], [4, 4, 2, 1])[0]
        if action == "write":
            write(rng, alive[index])
        elif action == "delete" and len(alive) > 2:
            del alive[index]
        else:
            alive.append((compute if action == "compute" else a_view)(rng, alive[index]))
        if cuts.random() < sync_chance:
            sync()
    return alive


def check_seed(seed, sync_chance):
    actual, expected = run(seed, DEVICE, sync_chance), run(seed, "cpu", 0)
    assert [(x.stride(), x.storage_offset()) for x in actual] == [
        (x.stride(), x.storage_offset()) for x in expected
    ]
    # Small tensors are sliced on the host, so the clones are what reads views on the device.
    actual += [x.clone() for x in actual]
    torch.testing.assert_close(actual, expected * 2, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("sync_chance", [0, 0.15])
@pytest.mark.parametrize("seed", range(20))
def test_results_do_not_depend_on_cuts(seed, sync_chance):
    check_seed(seed, sync_chance)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20, 220))
def test_more_seeds(seed):
    check_seed(seed, seed % 3 / 10)
