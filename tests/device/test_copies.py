"""Copies to, from and within the device, for every dtype."""

import copy
import io
import pickle

import pytest
import torch

from tests.support import DEVICE, assert_close, assert_matches_cpu, counting, sample

DTYPES = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype)
        and not str(dtype).startswith(("torch.q", "torch.bits"))
        and not (str(dtype)[-1] in "1234567" and "int" in str(dtype) and dtype.itemsize == 1)
    },
    key=str,
)


def random_bits(dtype, *shape):
    high = 2 if dtype == torch.bool else 256
    generator = torch.Generator().manual_seed(0)
    raw = torch.randint(high, (*shape, dtype.itemsize), dtype=torch.uint8, generator=generator)
    return raw.view(dtype).squeeze(-1)


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_bit_survives_a_round_trip_with_no_program(dtype):
    original = random_bits(dtype, 3, 5)
    with counting() as moved:
        back = original.to(DEVICE).cpu()
    assert back.dtype == dtype
    assert torch.equal(back.view(torch.uint8), original.view(torch.uint8))
    assert moved["launches"] == moved["fallbacks"] == 0


@pytest.mark.filterwarnings("ignore:Casting complex")
@pytest.mark.parametrize(
    "source", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64, torch.cfloat]
)
def test_conversions_match_the_cpu(source):
    targets = [torch.bool, torch.int8, torch.uint16, torch.int32, torch.half, torch.cdouble]

    def run(device):
        x = (sample(7).abs() * 20).to(source).to(device)
        return [x.to(target) for target in targets] + [x.to(torch.float8_e4m3fn).float()]

    assert_matches_cpu(run, rtol=0, atol=0)


@pytest.mark.parametrize("rows", [4, 4000], ids=["small", "large"])
def test_strided_tensors_keep_their_strides_both_ways(rows):
    for make in (
        lambda x: x.transpose(0, 3),
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[1::3, :, 1:],
        lambda x: x[2, 1].expand(2, 4, 5),
    ):
        host = sample(rows, 3, 4, 5)
        expected = make(host).clone()
        for actual in (make(host).to(DEVICE), make(host.to(DEVICE)).cpu()):
            assert actual.stride() == expected.stride()
            assert torch.equal(actual.cpu(), expected)


def test_copies_broadcast_and_convert_into_views():
    def run(device):
        target = torch.zeros(4, 6, device=device)
        target[:, 1:3].copy_(torch.arange(2))
        target[1].copy_(torch.tensor(7, device=device))
        host = torch.zeros(6, 4, dtype=torch.float64)
        host.t()[1:].copy_(target[2])
        return [target, host.to(device)]

    assert_matches_cpu(run)


def test_conjugate_and_negative_bits_are_applied():
    def run(device):
        z = torch.view_as_complex(sample(3, 3, 2)).to(device)
        written = torch.zeros_like(z)
        written.conj()[1:].copy_(z[:2])
        return [z.conj(), z.conj().imag, z.conj().clone(), written, z.mH @ z]

    assert_matches_cpu(run)


def test_host_memory_may_be_reused_as_soon_as_a_copy_returns():
    staging = torch.empty(1 << 18, pin_memory=True)
    sent = [staging.fill_(i).to(DEVICE, non_blocking=True) for i in range(8)]
    assert [x.cpu().unique().tolist() for x in sent] == [[i] for i in range(8)]


def test_pinned_memory_is_recognised():
    pinned = sample(8).pin_memory()
    assert pinned.is_pinned()
    assert pinned[3:].is_pinned()
    assert not sample(8).is_pinned()
    assert torch.equal(pinned, sample(8))


def test_mixing_devices_names_the_op_and_the_argument():
    with pytest.raises(RuntimeError, match=r"add: .*same device.*other is on cpu"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


def saved_and_loaded(state, **options):
    file = io.BytesIO()
    torch.save(state, file, **options)
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        saved_and_loaded,
        lambda state: saved_and_loaded(state, _use_new_zipfile_serialization=False),
    ],
    ids=["deepcopy", "save", "legacy_save"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.bool], ids=str)
def test_a_duplicate_shares_within_itself_and_not_with_the_original(duplicate, dtype):
    expected = (sample(3, 4) * 2).round().to(dtype).t()
    base = expected.to(DEVICE)
    whole, row = duplicate([base, base[1]])
    assert (whole.device, whole.stride()) == (base.device, base.stride())
    assert torch.equal(whole.cpu(), expected)
    row.fill_(1)
    assert whole[1].tolist() == [1, 1, 1]
    assert torch.equal(base.cpu(), expected)


def test_printing_is_one_read_and_no_program():
    x = sample(3, 2).to(DEVICE)
    with counting() as moved:
        text = str(x)
    assert text == str(sample(3, 2)).replace(")", ", device='tpu:0')")
    assert (moved["host_reads"], moved["launches"]) == (1, 0)


def test_pickle_round_trips():
    back = pickle.loads(pickle.dumps(sample(2, 3).to(DEVICE)))
    assert back.device.type == DEVICE
    assert_close(back + 1, sample(2, 3) + 1)
