"""Tensor semantics that deferred, compiled backends tend to get wrong."""

import io
import math

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, assert_close, assert_matches_cpu, counting, sample, sync

# A result must not depend on where pending work happens to be run.
with_and_without_syncs = pytest.mark.parametrize(
    "maybe_sync", [lambda: None, lambda: sync()], ids=["unsynced", "synced"]
)


# Views and aliasing


@with_and_without_syncs
@pytest.mark.parametrize("sync_before_write", [False, True])
def test_view_keeps_its_base_across_a_sync(sync_before_write, maybe_sync):
    base = torch.zeros(6, device=DEVICE)
    view = base.view(2, 3)
    if sync_before_write:
        sync()
    view[1] += 2
    maybe_sync()
    assert base.tolist() == [0, 0, 0, 2, 2, 2]
    base[0] = 9
    maybe_sync()
    assert view.tolist() == [[9, 0, 0], [2, 2, 2]]


@with_and_without_syncs
def test_split_pieces_write_to_their_base(maybe_sync):
    base = torch.zeros(7, device=DEVICE)
    for value, piece in enumerate(base.split(3), start=1):
        maybe_sync()
        piece.add_(value)
    maybe_sync()
    assert base.tolist() == [1, 1, 1, 2, 2, 2, 3]


@with_and_without_syncs
@pytest.mark.parametrize("length", [4, 6], ids=["same_shape", "new_shape"])
def test_assigning_data_leaves_old_views_alone(length, maybe_sync):
    base = torch.arange(4.0, device=DEVICE)
    view = base.view(2, 2)
    maybe_sync()
    base.data = torch.ones(length, device=DEVICE) * 7
    maybe_sync()
    base.add_(1)
    assert base.tolist() == [8] * length
    assert view.tolist() == [[0, 1], [2, 3]]


@with_and_without_syncs
def test_in_place_op_on_data_shows_in_views(maybe_sync):
    base = torch.arange(4.0, device=DEVICE)
    view = base.view(2, 2)
    maybe_sync()
    base.data.add_(10)
    maybe_sync()
    assert view.tolist() == [[10, 11], [12, 13]]
    assert base.tolist() == [10, 11, 12, 13]


@with_and_without_syncs
def test_write_to_an_expanded_view_shows_in_every_row(maybe_sync):
    base = torch.arange(6, device=DEVICE)
    rows = base.expand(2, 6)
    maybe_sync()
    rows[0, 0] = 5
    maybe_sync()
    assert base.tolist() == [5, 1, 2, 3, 4, 5]
    assert rows.tolist() == [[5, 1, 2, 3, 4, 5]] * 2


@with_and_without_syncs
@pytest.mark.parametrize(
    "geometry, expected",
    [
        pytest.param(((8,), (1,), 0), [0, 1, 2, 3, 4, 5, 6, 7], id="whole_storage"),
        pytest.param(((2, 3), (1, 1), 2), [[2, 3, 4], [3, 4, 5]], id="overlapping_rows"),
        pytest.param(((2,), (2,)), [4, 6], id="default_offset"),
    ],
)
def test_as_strided_addresses_the_storage(geometry, expected, maybe_sync):
    tail = torch.arange(8.0, device=DEVICE)[4:]
    maybe_sync()
    assert tail.as_strided(*geometry).tolist() == expected


@pytest.mark.parametrize("op", ["addcdiv_", "addcmul_"])
@pytest.mark.parametrize("layouts", ["ccc", "cct", "ctc", "ctt", "tcc", "tct", "ttc", "ttt"])
def test_in_place_op_accepts_transposed_operands(op, layouts):
    def run(device):
        bases, operands = [], []
        for seed, layout in enumerate(layouts):
            shape = (4, 3) if layout == "t" else (3, 4)
            bases.append((sample(*shape, seed=seed).abs() + 1).to(device))
            operands.append(bases[-1].t() if layout == "t" else bases[-1])
        getattr(operands[0], op)(*operands[1:], value=0.5)
        return [operands[0], *bases]

    assert_matches_cpu(run)


# Buffer reuse


def test_updating_a_scalar_tensor_does_not_change_later_ones():
    made = []
    for _ in range(2):
        made.append(torch.tensor(42.0, device=DEVICE))
        sync()
        made[-1].add_(1)
        sync()
    assert [t.item() for t in made] == [43, 43]


def test_operands_stay_usable_after_an_in_place_update():
    step, total = torch.tensor([1.0], device=DEVICE), torch.tensor([2.0], device=DEVICE)
    total.add_(step)
    sync()
    again = step + total
    sync()
    assert (step.item(), total.item(), again.item()) == (1, 3, 4)


@pytest.mark.parametrize(
    "read", [lambda t: torch.save(t, io.BytesIO()), lambda t: t.cpu()], ids=["save", "copy"]
)
def test_pending_result_uses_the_input_as_it_was(read):
    left, right = torch.full((3,), 1.0).to(DEVICE), torch.full((3,), 2.0).to(DEVICE)
    sync()
    pending = left + right
    left.mul_(10)
    read(left)
    assert pending.tolist() == [3, 3, 3]
    assert left.tolist() == [10, 10, 10]


# Dtypes and special values


def test_in_place_scaling_keeps_bfloat16_through_backward():
    def run(device):
        x = sample(3, 4).bfloat16().to(device).requires_grad_()
        activation = x + x
        activation *= 0.3
        activation.sum().backward()
        return [activation, x.grad]

    assert_matches_cpu(run, rtol=2e-2)


@pytest.mark.parametrize("exponent", [0.5, 1.7, 2.0, -1.0])
def test_float_exponent_keeps_bfloat16(exponent):
    def run(device):
        power = (sample(6).abs() + 0.5).bfloat16().to(device) ** exponent
        return [power, torch.cat([power, power.new_ones(1)])]

    assert_matches_cpu(run, rtol=2e-2)


@pytest.mark.parametrize("factor_on_cpu", [True, False])
def test_zero_dim_double_does_not_widen_float16(factor_on_cpu):
    def run(device):
        factor = torch.tensor(1.3, dtype=torch.float64, device="cpu" if factor_on_cpu else device)
        x = sample(6).half().to(device)
        return [x * factor, factor * x]

    assert_matches_cpu(run, rtol=2e-3)


def test_dot_product_of_int64_is_exact():
    left = torch.tensor([2**40 + 1, -3, 7], device=DEVICE)
    right = torch.tensor([2**15 + 1, 5, 11], device=DEVICE)
    product = torch.dot(left, right)
    assert product.dtype == torch.int64
    assert product.item() == (2**40 + 1) * (2**15 + 1) - 15 + 77
    assert (right + 1).tolist() == [2**15 + 2, 6, 12]


@pytest.mark.parametrize("position", [0, 2, 4])
def test_nan_comes_through_max_clamp_and_relu(position):
    values = torch.tensor([1.0, -2.0, 0.5, 8.0, -0.25])
    values[position] = math.nan
    x = values.to(DEVICE)
    assert math.isnan(x.max().item())
    assert x.argmax().item() == position
    assert_close(tuple(x.max(dim=0)), tuple(values.max(dim=0)))
    assert_close(x.clamp(-1, 1).cpu(), values.clamp(-1, 1))
    assert_close(x.relu().cpu(), values.relu())


# Empty tensors


def no_indices(x, *shape):
    return torch.zeros(shape, dtype=torch.int64, device=x.device)


EMPTY_OPS = {
    "cummax_along_empty": lambda x: list(x.cummax(0)),
    "cummax_across_empty": lambda x: list(x.cummax(1)),
    "gather": lambda x: [x.gather(1, no_indices(x, 0, 2))],
    "index_select_nothing": lambda x: [x.index_select(0, no_indices(x, 0))],
    "index_select_columns": lambda x: [x.index_select(1, torch.tensor([2, 0], device=x.device))],
}


@pytest.mark.parametrize("name", EMPTY_OPS)
def test_empty_input_gives_an_empty_result(name):
    assert_matches_cpu(lambda device: EMPTY_OPS[name](torch.zeros(0, 3, device=device)))


def test_max_of_an_empty_tensor_raises():
    empty = torch.zeros(0, 3, device=DEVICE)
    with pytest.raises(RuntimeError):
        empty.max()
    assert torch.ones(2, device=DEVICE).max().item() == 1


# Indexing

INDEXED_OPS = {
    "embedding": lambda table, index: F.embedding(index, table),
    "gather": lambda table, index: table.gather(1, index[:, None]),
    "scatter": lambda table, index: table.scatter(1, index[:, None], 9.0),
    "cross_entropy": lambda table, index: F.cross_entropy(table, index),
}


@pytest.mark.parametrize("name", INDEXED_OPS)
def test_out_of_range_index_raises_by_the_next_sync(name):
    op, table = INDEXED_OPS[name], sample(3, 3)
    good, bad = torch.tensor([0, 2, 1]), torch.tensor([0, 3, 1])
    assert_close(op(table.to(DEVICE), good.to(DEVICE)).cpu(), op(table, good))
    with pytest.raises((IndexError, RuntimeError)):
        _kept = op(table.to(DEVICE), bad.to(DEVICE))
        sync()
    assert_close(op(table.to(DEVICE), good.to(DEVICE)).cpu(), op(table, good))


def test_cpu_and_device_indices_can_be_mixed():
    def run(device):
        matrix, columns = sample(3, 5).to(device), torch.tensor([4, 0, 2], device=device)
        return [matrix[torch.arange(3), columns], matrix[range(3), columns]]

    assert_matches_cpu(run)


def shift_columns(buffer, columns):
    for i in columns:
        buffer[:, i] = buffer[:, i - 1] * 0.5 + buffer[:, i]
        sync()
    return buffer


def test_column_updates_in_a_loop_match_the_cpu():
    assert_matches_cpu(lambda device: [shift_columns(sample(3, 8).to(device), range(1, 8))])


def test_python_index_does_not_cause_a_compile_per_value():
    buffer = shift_columns(sample(3, 41).to(DEVICE), range(1, 5))
    with counting() as moved:
        shift_columns(buffer, range(5, 40))
    assert moved["programs"] <= 2
    assert_close(buffer.cpu(), shift_columns(sample(3, 41), range(1, 40)))


def assign_through_mask(device, true_entries):
    x = torch.arange(9.0).to(device)
    x[(torch.arange(9) < true_entries).to(device)] = -3.0
    sync()
    return x


def test_masked_assignment_matches_the_cpu():
    assert_matches_cpu(lambda device: [assign_through_mask(device, n) for n in (0, 1, 4, 9)])


def test_masked_assignment_needs_one_program_and_no_host_read():
    assign_through_mask(DEVICE, 3)
    with counting() as moved:
        results = [assign_through_mask(DEVICE, n) for n in range(10)]
    watched = ("compiles", "cache_loads", "host_reads", "fallbacks")
    assert {name: moved[name] for name in watched} == dict.fromkeys(watched, 0)
    assert_close([x.cpu() for x in results], [assign_through_mask("cpu", n) for n in range(10)])
