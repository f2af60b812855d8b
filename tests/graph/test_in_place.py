"""A small write costs what it writes, and a read waits only for its own value."""

import itertools
import re

import pytest
import torch

from tests.support import DEVICE, assert_close, counting, sample, sync

ROWS = torch.tensor([5, 200, 5, 77])
WRITES = {
    "slice": lambda x, i: x[:, i : i + 1].fill_(i),
    "spaced": lambda x, i: x[3, :, 2 * i : 2 * i + 4 : 2].fill_(i),
    "diagonal": lambda x, i: x[0].diagonal().fill_(i),
    "rows": lambda x, i: x.index_put_((ROWS.to(x.device) % 8, ROWS.to(x.device) + i), x[0, 0] * 2),
    "positions": lambda x, i: x.index_fill_(1, ROWS.to(x.device) + i, 3),
    "sums": lambda x, i: x.index_add_(1, ROWS.to(x.device) + i, x[:, :4].clone()),
    "after a read": lambda x, i: (x[ROWS.to(x.device) % 8, i].float().sum(), x[1, i].fill_(2))[0],
}


def whole_passes(program, elements):
    """The instructions of XLA's final program that write all of an array of that size."""
    text = program.hlo()
    outside_fusions = re.sub(r"^%(fused|wrapped)_.*?^}", "", text, flags=re.M | re.S)
    made = re.findall(r"%(\S+) = \w+\[([\d,]+)\]\S* (?:fusion|copy|convert)\(", outside_fusions)
    return [
        name
        for name, dims in made
        if torch.Size(map(int, dims.split(","))).numel() >= elements
        and not re.search("dynamic-update-slice_fusion|scatter|wrapped_dynamic-update", name)
    ]


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *itertools.product(WRITES, [torch.float32, torch.bfloat16]),
        ("slice", torch.float8_e4m3fn),
        ("positions", torch.bool),
    ],
)
def test_a_small_write_makes_no_pass_over_its_tensor(name, dtype):
    expected = sample(8, 512, 512).round().to(dtype)
    x, before = expected.to(DEVICE), len(torch.tpu.programs())
    with counting() as moved:
        for i in range(1, 3):
            kept = WRITES[name](x, i), x[2, i].float().sum()
            sync()
    for i in range(1, 3):
        wanted = WRITES[name](expected, i), expected[2, i].float().sum()
    programs = torch.tpu.programs()[before:]
    assert moved["forced_copies"] == 0
    for program in programs:
        assert whole_passes(program, x.numel()) == []
    assert_close([x.cpu().float(), kept[1]], [expected.float(), wanted[1]])


def test_a_padded_window_at_the_end_of_a_tensor_is_read_and_written():
    expected = sample(3, 40, 2)
    x = expected.to(DEVICE)
    for start, length in [(2, 9), (5, 11), (1, 13), (30, 10), (25, 14), (0, 15), (28, 12)]:
        for each in (x, expected):
            each[:, start : start + length] = each[:, 40 - length :].cos()
        assert_close(x, expected)


def test_a_copy_that_a_clone_forces_is_counted():
    x = sample(1024, 512).to(DEVICE)
    with counting() as moved:
        for i in range(3):
            snapshot = x.clone() if i < 2 else None
            x[i] = 1
            sync()
    assert (moved["forced_copies"], snapshot) == (2, None)


def test_a_read_does_not_wait_for_later_work():
    table = sample(4).to(DEVICE)
    early = table * 2
    torch.tpu.Event(enable_timing=True).record()
    late = table[torch.tensor([9]).to(DEVICE)]
    assert_close(early, sample(4) * 2)
    with pytest.raises(IndexError, match="9"):
        late.item()
