"""Indexing, factories and embeddings: what OpInfo's samples leave out."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_matches_cpu, counting, sample, sync

ROWS = torch.tensor([True, False, True])
COLUMNS = torch.tensor([False, True, False, False, True])
ONE_COLUMN = torch.arange(5) == 3
PLANE = sample(3, 4) > 0
ALL = slice(None)

SUBSCRIPTS = {
    "mask": (PLANE,),
    "empty_mask": (PLANE & False,),
    "inner_mask": (ALL, ALL, COLUMNS),
    "masks_apart": (ROWS, ALL, COLUMNS),
    "mask_that_broadcasts": (ROWS, ALL, ONE_COLUMN),
    "mask_and_vector": (ROWS, torch.tensor([-1, 0])),
    "mask_and_column": (ALL, torch.tensor([[3], [1], [0]]), COLUMNS),
    "one_true_and_vector": (ALL, torch.tensor([3, 1, 0]), ONE_COLUMN),
    "one_slice": (ALL, torch.tensor([-2])),
    "int32_apart": (torch.tensor([[2], [0]], dtype=torch.int32), ALL, torch.tensor([1, -1, 2])),
}


def on(device, subscript):
    return tuple(i.to(device) if isinstance(i, torch.Tensor) else i for i in subscript)


@pytest.mark.parametrize("name", SUBSCRIPTS)
def test_reading_matches_the_cpu_and_reads_one_count_at_most(name):
    x = sample(5, 3, 4).permute(1, 2, 0)
    with counting() as moved:
        ours = x.to("tpu")[on("tpu", SUBSCRIPTS[name])]
    assert moved["host_reads"] <= 1
    torch.testing.assert_close(ours.cpu(), x[SUBSCRIPTS[name]], rtol=0, atol=0)
    assert ours.numel() == 0 or ours.stride() == x[SUBSCRIPTS[name]].stride()


@pytest.mark.parametrize("name", SUBSCRIPTS)
def test_assigning_matches_the_cpu_and_reads_nothing(name):
    block = sample(3, 4, 5)[SUBSCRIPTS[name]].shape

    def run(device):
        subscript, results = on(device, SUBSCRIPTS[name]), []
        indices = [None if i is ALL else i for i in subscript]
        for shape in (block, block[-1:], ()):
            x, values = sample(3, 4, 5).to(device), torch.rand(shape, generator=source).to(device)
            results += [torch.ops.aten.index_put(x, indices, values, True), x]
            x[subscript] = values
        return results

    source = torch.Generator().manual_seed(0)
    with counting() as moved:
        ours = run("tpu")
        sync()
    assert moved["host_reads"] == moved["fallbacks"] == 0
    source.manual_seed(0)
    torch.testing.assert_close([x.cpu() for x in ours], run("cpu"))


def test_number_too_large_for_float16_is_assigned_as_infinity():
    x = torch.zeros(3, dtype=torch.float16, device="tpu")
    x[ROWS] = -1e9
    assert x.tolist() == [-torch.inf, 0, -torch.inf]


@pytest.mark.parametrize("op", ["gather", "scatter_add"])
def test_expanded_index_matches_the_cpu(op):
    def run(device):
        x = sample(2, 4, 3).to(device).requires_grad_()
        index = torch.tensor([[3, 0, 3, 1], [2, 2, 1, 0]], device=device)[..., None].expand(2, 4, 3)
        result = x.gather(1, index) if op == "gather" else x.scatter_add(1, index, x * x)
        return [result, *torch.autograd.grad(result, x, result.detach())]

    assert_matches_cpu(run)


BAD_INDEX = {
    "index": (IndexError, lambda x, i: x[i]),
    "index_below": (IndexError, lambda x, i: x[-i]),
    "index_beyond_int32": (IndexError, lambda x, i: x[i.sign() << 32]),
    "index_put": (IndexError, lambda x, i: x.index_put([i], x[0])),
    "index_select": (IndexError, lambda x, i: x.index_select(0, i)),
    "index_select_negative": (IndexError, lambda x, i: x.index_select(0, -i.sign())),
    "index_copy": (IndexError, lambda x, i: x.index_copy(0, i[1:], x[:1])),
    "index_fill": (IndexError, lambda x, i: x.index_fill(0, i, 1)),
    "take": (IndexError, lambda x, i: x.take(i * 2)),
    "embedding": (IndexError, lambda x, i: F.embedding(i, x)),
    "gather": (RuntimeError, lambda x, i: x.gather(0, i[None])),
    "scatter": (RuntimeError, lambda x, i: x.scatter(0, i[None], 1)),
    "masks_disagree": (IndexError, lambda x, i: x[x[:, 0] > 0, i >= 0]),
    "values_for_mask": (RuntimeError, lambda x, i: x.index_put([x > 0], x[0])),
    "masked_scatter": (RuntimeError, lambda x, i: x.masked_scatter(x > 0, x[0])),
    "repeats": (RuntimeError, lambda x, i: torch.repeat_interleave(i, output_size=3)),
    "bag_offsets": (RuntimeError, lambda x, i: F.embedding_bag(i * 0, x, i)),
}


@pytest.mark.parametrize("name", BAD_INDEX)
def test_bad_index_raises_what_the_cpu_raises(name):
    error, op = BAD_INDEX[name]
    for device in ("cpu", "tpu"):
        with pytest.raises(error):
            op(torch.ones(3, 2).to(device), torch.tensor([0, 7]).to(device)).cpu()


BY_NUMBER = {
    "arange": lambda x, n: torch.arange(n, n + 4 * n, n, device=x.device),
    "arange_float": lambda x, n: torch.arange(n / 2, n / 2 + 1, 0.25, device=x.device),
    "linspace": lambda x, n: torch.linspace(n, 9.5, 5, device=x.device),
    "fill": lambda x, n: torch.full_like(x, n),
    "triu": lambda x, n: x.triu(n),
    "pad": lambda x, n: F.pad(x, (1, 2), value=n),
    "narrow_copy": lambda x, n: x.narrow_copy(1, n, 2),
}


@pytest.mark.parametrize("name", BY_NUMBER)
def test_a_new_number_compiles_nothing(name):
    op, x = BY_NUMBER[name], sample(4, 6).to("tpu")
    op(x, 2).cpu()
    with counting() as moved:
        ours = op(x, 3).cpu()
    assert moved["programs"] == 0
    torch.testing.assert_close(ours, op(sample(4, 6), 3))


def test_arange_is_exact_beyond_float64():
    assert_matches_cpu(lambda d: [torch.arange(2**62 + 9, 2**62, -2, device=d)], rtol=0, atol=0)


@pytest.mark.parametrize("periodic", [False, True])
def test_kaiser_window_matches_the_cpu(periodic):
    assert_matches_cpu(lambda d: [torch.kaiser_window(9, periodic, b, device=d) for b in (0, 30)])


@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch.cat([x, x], 1),
        lambda x: torch.stack([x, x], 1),
        lambda x: x.flip(2),
        lambda x: x.roll(1, 2),
        lambda x: F.pad(x, (1, 1)),
        lambda x: F.pixel_shuffle(x, 2),
        lambda x: F.channel_shuffle(x, 2),
    ],
)
def test_channels_last_gives_the_strides_of_the_cpu(op):
    x = sample(2, 8, 3, 5).contiguous(memory_format=torch.channels_last)
    assert op(x.to("tpu")).stride() == op(x).stride()


@pytest.mark.parametrize("least", [-9, 0, 3.5])
def test_the_positions_in_a_long_mask(least):
    def positions(device):
        mask = sample(263, 257).to(device) > least
        return mask.nonzero(), torch.nonzero_static(mask, size=50)

    assert_matches_cpu(positions)
