"""`cond`, `while_loop`, `scan` and `map` run on the device."""

import pytest
import torch
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan

from tests.support import DEVICE, assert_close, assert_matches_cpu, counting, sample, sync


def branch(x, weight):
    return torch.cond(x.sum() > 0, lambda: (x @ weight).T.sin(), lambda: (x @ weight).T * 2)


def doubling(x, weight):
    def body(count, x):
        return count + 1, torch.cond(count % 2 == 0, lambda: x * 2, lambda: x + weight[0])

    start = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda _, x: x.abs().sum() < 500, body, (start, x))


def shifting(x, _weight):
    def body(count, x):
        x = x.clone()
        x[1:2] = x[:1] * 2
        return count + 1, x

    start = torch.zeros((), dtype=torch.int32, device=x.device)
    return torch.while_loop(lambda count, _: count < 3, body, (start, x))


def recurrence(x, weight):
    def step(state, row):
        new = (state @ weight + row).tanh()
        return new, new * 2

    return scan(step, torch.zeros_like(x[0]), x)


def rows(x, weight):
    return map_rows(lambda row: (row @ weight).cos(), x)


def inputs(device, seed=0, length=3):
    return sample(length, 4, seed=seed).to(device), sample(4, 4, seed=9).to(device)


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("function", [branch, doubling, shifting, recurrence, rows])
def test_it_is_right_and_reads_nothing(function, compiles):
    ours = torch.compile(function, fullgraph=True) if compiles else function
    for seed in range(4):
        given = inputs(DEVICE, seed)
        with counting() as moved:
            actual = ours(*given)
        assert (moved["host_reads"], moved["launches"]) == (0, 1)
        assert seed < 2 or moved["programs"] == 0
        assert_close(actual, function(*inputs("cpu", seed)))


@pytest.mark.parametrize("function", [branch, recurrence])
def test_gradients(function):
    def gradients(device):
        given = [x.requires_grad_() for x in inputs(device)]
        with counting() as moved:
            loss = sum(y.sum() for y in torch.compile(function, backend="tpu")(*given))
            found = torch.autograd.grad(loss, given)
        assert moved["host_reads"] == 0
        return found

    assert_matches_cpu(gradients)


def test_a_scan_of_any_length_has_one_program():
    for n, length in enumerate([30, 20, 27, 23, 21, 29]):
        with counting() as moved:
            assert_close(
                recurrence(*inputs(DEVICE, 0, length)), recurrence(*inputs("cpu", 0, length))
            )
        assert n < 4 or moved["programs"] == 0


def test_each_trip_and_each_call_draws_anew():
    @torch.compile(fullgraph=True)
    def noise(x):
        return map_rows(lambda row: torch.rand_like(row) + torch.rand_like(row), x)

    x = torch.zeros(5, 2, device=DEVICE)
    assert len(set(torch.cat([noise(x) for _ in range(3)]).flatten().tolist())) == 30


def test_a_bad_index_ends_a_loop_and_raises_only_in_the_branch_that_runs():
    table, index = sample(5).to(DEVICE), torch.zeros(1, dtype=torch.int64, device=DEVICE)
    for_ever = torch.while_loop(lambda i: table[i].abs().sum() >= 0, lambda i: (i + 1,), (index,))
    with pytest.raises(IndexError, match="5"):
        for_ever[0].item()
    safe = torch.cond(index.sum() > 0, lambda: table[index + 9], lambda: table[index + 1])
    sync()
    assert_close(safe, table[1:2])


def test_a_body_that_needs_values_runs_on_the_host():
    def count_positive(x):
        return torch.cond(x.sum() > 0, lambda: x[x > 0].sum(), lambda: x.sum())

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert count_positive(torch.tensor([3.0, -1.0, 2.0]).to(DEVICE)).item() == 5
