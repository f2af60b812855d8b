"""Cases that each rank runs: every collective, against values worked out on the CPU."""

import functools
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from tests.support import assert_close, counting, sample

Op = dist.ReduceOp


def place():
    return dist.get_rank(), dist.get_world_size()


def rows(*shape):
    """Row r is rank r's input."""
    return sample(dist.get_world_size(), *shape)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def reduced(x, op=Op.SUM, group=None):
    x = x.to("tpu")
    dist.all_reduce(x, op, group)
    return x


def reduce_ops():
    rank, size = place()
    x = rows(size * 2, 3)
    whole = (x * 100).int()
    for op, inputs, expected in [
        (Op.SUM, x, x.sum(0)),
        (Op.AVG, x, x.mean(0)),
        (Op.PRODUCT, x, x.prod(0)),
        (Op.MIN, x, x.amin(0)),
        (Op.MAX, x, x.amax(0)),
        (dist._make_nccl_premul_sum(0.25), x, x.sum(0) / 4),
        (Op.BAND, whole, functools.reduce(torch.bitwise_and, whole)),
        (Op.BOR, whole, functools.reduce(torch.bitwise_or, whole)),
        (Op.BXOR, whole, functools.reduce(torch.bitwise_xor, whole)),
    ]:
        assert_close(reduced(inputs[rank], op), expected)
        own = inputs.new_empty(2, 3, device="tpu")
        dist.reduce_scatter_tensor(own, inputs[rank].to("tpu"), op)
        assert_close(own, expected.chunk(size)[rank])


def dtypes():
    rank, size = place()
    big = 2**60 + torch.arange(size * 3).view(size, 3)
    assert_equal(reduced(big[rank]), big.sum(0))
    assert_equal(reduced(big[rank], Op.MAX), big[-1])
    assert_equal(reduced(torch.tensor([rank == 1, False])), torch.tensor([True, False]))
    small = (rows(5) * 4).round()
    for dtype in (torch.uint8, torch.int16, torch.half, torch.bfloat16, torch.double, torch.cfloat):
        x = small.abs().to(dtype)
        assert_equal(reduced(x[rank]), x.sum(0, dtype=dtype))
        own = x[rank].to("tpu")
        dist.broadcast(own, 1)
        assert_equal(own, x[1])
    odd = torch.tensor([-0.0, torch.nan, torch.inf, 1e-42])
    own = (odd if rank == 0 else torch.full((4,), torch.nan)).to("tpu")
    dist.broadcast(own, 0)
    assert_equal(own.cpu().view(torch.int32), odd.view(torch.int32))


def sparse_tensors():
    rank = dist.get_rank()
    x = rows(5, 3).relu()
    x[0] = 0  # One rank has no entries.
    for op, expected in [(Op.SUM, x.sum(0)), (Op.AVG, x.mean(0))]:
        for sparse_dim in (1, 2):
            assert_close(reduced(x[rank].to_sparse(sparse_dim), op).to_dense(), expected)
    assert reduced(x[0].to_sparse())._nnz() == 0
    with pytest.raises(ValueError, match="summed or averaged"):
        reduced(x[rank].to_sparse(), Op.MAX)


def views_scalars_and_empties():
    rank, _ = place()
    x = rows(4, 6)
    base = x[rank].to("tpu")
    dist.all_reduce(base.t()[1::2])
    expected = x[rank].clone()
    expected[:, 1::2] = x.sum(0)[:, 1::2]
    assert_close(base, expected)
    assert_close(reduced(x[rank, 0, 0]), x[:, 0, 0].sum())
    assert reduced(torch.empty(0, 3)).shape == (0, 3)


def gathers():
    rank, size = place()
    x = rows(2, 3)
    whole = torch.empty(size * 2, 3, device="tpu")
    dist.all_gather_into_tensor(whole, x[rank].to("tpu"))
    assert_equal(whole, x.flatten(0, 1))

    long = rows(40_003)
    whole = torch.empty(long.numel(), device="tpu")
    dist.all_gather_into_tensor(whole, long[rank].to("tpu"))
    assert_equal(whole, long.flatten())

    in_place = torch.zeros_like(x, device="tpu")
    in_place[rank] = x[rank]
    dist.all_gather_into_tensor(in_place, in_place[rank])
    assert_equal(in_place, x)

    uneven = [sample(r + 1, 2, seed=r) for r in range(size)]
    pieces = [torch.empty_like(piece, device="tpu") for piece in uneven]
    dist.all_gather(pieces, uneven[rank].to("tpu"))
    assert_equal(pieces, uneven)

    own = torch.empty_like(pieces[rank])
    dist.reduce_scatter(own, pieces)
    assert_close(own, uneven[rank] * size)


def rooted():
    rank, size = place()
    x, root = rows(3), size - 1
    own = x[rank].to("tpu")
    pieces = [torch.empty_like(own) for _ in x] if rank == root else None
    dist.gather(own, pieces, root)
    if pieces:
        assert_equal(torch.stack(pieces), x)
    dist.scatter(own, pieces and pieces[::-1], root)
    assert_equal(own, x[root - rank])
    dist.reduce(own, root)
    assert_close(own, x.sum(0) if rank == root else x[root - rank])


def all_to_all():
    rank, size = place()
    x = rows(size, 2)
    received = torch.empty(size, 2, device="tpu")
    dist.all_to_all_single(received, x[rank].to("tpu"))
    assert_equal(received, x[:, rank])

    def message(source, target):
        return sample((source + 2 * target) % 3, 2, seed=source * size + target)

    sent = [message(rank, peer).to("tpu") for peer in range(size)]
    expected = [message(peer, rank) for peer in range(size)]
    pieces = [torch.empty_like(piece, device="tpu") for piece in expected]
    dist.all_to_all(pieces, sent)
    assert_equal(pieces, expected)
    whole = torch.cat(pieces).zero_()
    dist.all_to_all_single(whole, torch.cat(sent), [*map(len, expected)], [*map(len, sent)])
    assert_equal(whole, torch.cat(expected))


def all_to_all_in_mixed_forms():
    """Rank 0 gives no splits, whatever form the others use."""
    rank, size = place()
    for is_even in (True, False):

        def message(source, target, is_even=is_even):
            length = 2 if is_even or 0 in (source, target) else (source + 2 * target) % 5
            return sample(length, 3, seed=source * size + target)

        sent = [message(rank, peer).to("tpu") for peer in range(size)]
        expected = [message(peer, rank) for peer in range(size)]
        lengths = [*map(len, expected)], [*map(len, sent)]
        for as_list in (False, True):
            whole = torch.zeros_like(torch.cat(expected), device="tpu")
            if rank == 0:
                dist.all_to_all_single(whole, torch.cat(sent))
            elif as_list:
                dist.all_to_all(list(whole.split(lengths[0])), sent)
            else:
                dist.all_to_all_single(whole, torch.cat(sent), *lengths)
            assert_equal(whole, torch.cat(expected))


def poll(work):
    deadline = time.monotonic() + 120
    while not work.is_completed():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def coalesced_and_polled_messages():
    rank, size = place()
    x, after, before = rows(4), (rank + 1) % size, (rank - 1) % size
    own = x[rank].to("tpu")
    for ending in ("block", "wait", "poll"):
        received = torch.zeros_like(own)
        with dist._coalescing_manager(device=own.device, async_ops=ending != "block") as manager:
            dist.isend(own, after)
            dist.irecv(received, before)
        if ending == "poll":
            poll(*manager.works)
        else:
            manager.wait()
        assert_equal(received, x[before])

    receiving = dist.irecv(received, before)
    assert not receiving.is_completed()
    dist.barrier()
    sending = dist.isend(own * 2, after)
    poll(receiving)
    poll(sending)
    assert_equal(received, x[before] * 2)
    received.zero_()
    receiving.wait()  # It does not deliver twice.
    assert_equal(received, torch.zeros(4))

    dist.isend(own * 3, after)  # The handle is dropped before the receive is posted.
    dist.barrier()
    receiving = dist.irecv(received, before)
    receiving.is_completed()
    receiving.wait()
    assert_equal(received, x[before] * 3)


def messages():
    rank, size = place()
    x = rows(2, 3)
    received = torch.empty(3, 2, device="tpu").t()
    ring = [
        dist.P2POp(dist.isend, x[rank].to("tpu"), (rank + 1) % size),
        dist.P2POp(dist.irecv, received, (rank - 1) % size),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert_equal(received, x[rank - 1])
    if rank == 1:
        dist.send(x[1].to("tpu") * 2, 0, tag=7)
    if rank == 0:
        assert dist.recv(received, tag=7) == 1
        assert_equal(received, x[1] * 2)


def futures_coalescing_and_objects():
    rank, size = place()
    x = rows(4)
    future = dist.all_reduce(x[rank].to("tpu"), async_op=True).get_future()
    assert_close(future.then(lambda done: done.value()[0] * 2).wait(), x.sum(0) * 2)
    tensors = [x[rank].to("tpu"), x[rank, :2].to("tpu")]
    with dist._coalescing_manager(device=tensors[0].device, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert_close(tensors, [x.sum(0), x.sum(0)[:2]])
    objects = [None] * size
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["x" * other for other in range(size)]
    dist.barrier()


def functional_forms():
    rank, size = place()
    x, world = rows(size, 3), dist.group.WORLD
    own = x[rank].to("tpu")
    assert_close(functional.all_reduce(own, "avg", world) + 0, x.mean(0))
    assert_equal(functional.all_gather_tensor(own, 1, world) + 0, torch.cat([*x], 1))
    assert_close(functional.reduce_scatter_tensor(own, "sum", 0, world)[0] + 0, x.sum(0)[rank])
    assert_equal(functional.all_to_all_single(own, None, None, world) + 0, x[:, rank])
    assert_equal(functional.broadcast(own, 1, world) + 0, x[1])
    assert_equal(own, x[rank])


def subgroups():
    rank, size = place()
    x = rows(3)
    halves = [list(range(parity, size, 2)) for parity in (0, 1)]
    groups = [dist.new_group(half) for half in halves]
    for _ in range(2):
        part = reduced(x[rank], group=groups[rank % 2])
        assert_close(reduced(part), x.sum(0) * (size // 2))
    own = x[rank].to("tpu")
    dist.broadcast(own, halves[rank % 2][-1], groups[rank % 2])
    assert_equal(own, x[halves[rank % 2][-1]])
    split = dist.split_group(split_ranks=halves)
    assert_close(reduced(x[rank], group=split), x[rank % 2 :: 2].sum(0))


def bad_arguments():
    _, size = place()
    x = torch.ones(3, device="tpu")
    with pytest.raises(TypeError, match=r"all_reduce.*BAND.*float32"):
        dist.all_reduce(x, Op.BAND)
    with pytest.raises(ValueError, match=rf"all_gather.*\[3\] must have {size} times"):
        dist.all_gather_into_tensor(x.clone(), x)
    with pytest.raises(ValueError, match=r"all_to_all.*do not part 3 rows"):
        dist.all_to_all_single(x.clone(), x, [2] * size, [2] * size)
    with pytest.raises(ValueError, match="expects a size that its peer does not send"):
        dist.all_to_all_single(x.clone(), x, [3] + [0] * (size - 1), [0] * (size - 1) + [3])
    assert_equal(reduced(x), torch.full((3,), float(size)))


def ranks_that_differ():
    """Each does other work around the same collectives, and one reads now and then."""
    rank, size = place()
    x = torch.ones(4, device="tpu")
    for step in range(8):
        for _ in range(rank):
            x = x.neg().abs()
        dist.all_reduce(x)
        if rank == 1 and step in (0, 3, 4):
            assert x[0].item() == size
        x = x / size
    assert_equal(x, torch.ones(4))


def reading_before_the_others_block():
    """Rank 0 waits for a collective that the others have only recorded."""
    rank, size = place()
    host, store = dist.new_group(backend="gloo"), dist.distributed_c10d._get_default_store()
    for block in (lambda: dist.all_reduce(torch.ones(1), group=host), lambda: store.wait(["2"])):
        x = reduced(torch.ones(2))
        if rank == 0:
            assert x[0].item() == size
            store.set(str(store.add("reads", 1)), "")
        block()
        assert x[1].item() == size


def no_fallbacks():
    with counting() as moved:
        assert reduced(torch.ones(())).item() == dist.get_world_size()
    assert moved["collectives"] >= 1
    assert torch.tpu.counters()["fallbacks"] == 0


CASES = [
    reduce_ops,
    dtypes,
    sparse_tensors,
    views_scalars_and_empties,
    gathers,
    rooted,
    all_to_all,
    all_to_all_in_mixed_forms,
    messages,
    coalesced_and_polled_messages,
    futures_coalescing_and_objects,
    functional_forms,
    subgroups,
    bad_arguments,
    ranks_that_differ,
    reading_before_the_others_block,
    no_fallbacks,
]
