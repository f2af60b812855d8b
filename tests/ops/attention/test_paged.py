"""Paged attention, against each sequence's plain attention."""

import itertools

import pytest
import torch

import torch_pjrt
from tests.hardware import stand_in
from tests.ops.attention import reference
from tests.support import DEVICE, assert_close, counting, run_for_json, run_python, sample, sync
from torch_pjrt._kernels import paged_attention as pallas_kernel

PAGE = 16
# For each sequence, its new tokens and its length: decoding, idle, a chunk, and whole prompts.
MIXED = [(1, 300), (0, 0), (150, 290), (1, 1), (7, 7), (1, 33)]


class Step:
    """The pages are shuffled, and whatever no sequence has written is NaN."""

    def __init__(self, sequences, heads=(4, 2), width=8, dtype=torch.float32, pages=64, padding=5):
        self.counts, self.lengths = zip(*sequences, strict=True)
        self.keys, self.values = (
            [
                sample(n, heads[1], width, seed=seed + i).to(dtype)
                for i, n in enumerate(self.lengths)
            ]
            for seed in (0, 100)
        )
        self.query = sample(sum(self.counts) + padding, heads[0], width, seed=200).to(dtype)
        self.cache = torch.full((pages, PAGE, 2 * heads[1], width), torch.nan, dtype=dtype)
        self.table = torch.full((len(sequences), 20), -1, dtype=torch.int32)
        free = iter(torch.randperm(pages, generator=torch.Generator().manual_seed(0)).tolist())
        for i, (count, length) in enumerate(sequences):
            for column in range(-(-length // PAGE)):
                self.table[i, column] = next(free)
            self.write(self.cache, i, length - count)
        self.starts = torch.tensor([0, *itertools.accumulate(self.counts)], dtype=torch.int32)

    def write(self, cache, i, count):
        at = torch.arange(count)
        both = torch.stack([self.keys[i], self.values[i]], 2).flatten(1, 2)
        cache[self.table[i, at // PAGE].long(), at % PAGE] = both[:count]

    def new(self, arrays):
        rows = [x[len(x) - count :] for x, count in zip(arrays, self.counts, strict=True)]
        padding = len(self.query) - sum(self.counts)
        return torch.cat([*rows, rows[0].new_full((padding, *rows[0].shape[1:]), torch.nan)])

    def arguments(self):
        lengths = torch.tensor(self.lengths, dtype=torch.int32)
        new = self.new(self.keys), self.new(self.values)
        arrays = self.query, *new, self.cache, self.table, lengths, self.starts
        return [x.to(DEVICE) for x in arrays]

    def expected(self, **options):
        queries = self.query[: sum(self.counts)].split(self.counts)
        each = zip(queries, self.keys, self.values, strict=True)
        rows = [reference.attend(*(x.float() for x in own), after=0, **options) for own in each]
        out = torch.zeros(self.query.shape)
        out[: sum(self.counts)] = torch.cat(rows)
        return out


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({}, {}),
        (
            {"window": 20, "soft_cap": 1.5, "scale": 0.9},
            {"before": 19, "soft_cap": 1.5, "scale": 0.9},
        ),
        (
            {"alibi_slopes": sample(4).abs() / 9, "sinks": sample(4, seed=1)},
            {"slopes": sample(4).abs() / 9, "sinks": sample(4, seed=1)},
        ),
    ],
    ids=["plain", "window and cap", "slopes and sinks"],
)
def test_a_mixed_batch_writes_its_tokens_and_sees_only_its_own(ours, theirs):
    step = Step(MIXED)
    arguments = step.arguments()
    options = {k: v.to(DEVICE) if isinstance(v, torch.Tensor) else v for k, v in ours.items()}
    assert_close(torch.tpu.paged_attention(*arguments, **options), step.expected(**theirs))
    for i, length in enumerate(step.lengths):
        step.write(step.cache, i, length)
    assert_close(arguments[3], step.cache, rtol=0, atol=0)


def test_a_chips_loop_takes_many_decoding_sequences_in_a_trip():
    code = """
        import torch
        from tests.ops.attention.test_paged import MIXED, Step, assert_close

        step = Step(MIXED + [(1, 7 * i + 1) for i in range(40)], pages=512)
        for window in (None, 40):
            out = torch.tpu.paged_attention(*step.arguments(), window=window)
            assert_close(out, step.expected(before=window and window - 1))
    """
    run_python(code, env=stand_in("as=tpu"))


def test_a_bad_token_reaches_only_those_after_it():
    step = Step([(40, 40)])
    clean = step.expected()
    step.values[0][30, 1, 3] = torch.nan
    out = torch.tpu.paged_attention(*step.arguments()).cpu()
    assert_close(out[:30], clean[:30])
    assert out[30:40, 2:].isnan().all()


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2])
def test_an_8_bit_cache_rounds_and_saturates(dtype):
    step, scales = Step([(30, 30), (1, 1)]), {"key_scale": 1 / 32, "value_scale": 1 / 64}
    step.values[0][4, 0, 0] = 1e6
    arguments = step.arguments()
    arguments[3] = torch.zeros(step.cache.shape, dtype=dtype, device=DEVICE)
    out = torch.tpu.paged_attention(*arguments, **scales)

    def rounded(x, scale):
        most = 127 if dtype == torch.int8 else torch.finfo(dtype).max
        x = (x / scale).clamp(-most, most)
        return (x.round() if dtype == torch.int8 else x).to(dtype).float() * scale

    step.keys = [rounded(x, scales["key_scale"]) for x in step.keys]
    step.values = [rounded(x, scales["value_scale"]) for x in step.values]
    assert_close(out, step.expected(), atol=1e-4)


@pytest.mark.parametrize("prepare", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_new_lengths_compile_nothing_and_the_cache_is_not_copied(prepare):
    attend = prepare(torch.tpu.paged_attention)

    def run(sequences):
        step = Step(sequences, dtype=torch.bfloat16, pages=2048, padding=20 - sequences[0][0])
        arguments = step.arguments()
        with counting() as moved:
            out = attend(*arguments)
        assert_close(out.float(), step.expected(), rtol=2e-2, atol=2e-2)
        return moved

    run([(9, 20), (1, 50)])
    moved = run([(1, 200), (1, 3)])
    assert (moved["programs"], moved["forced_copies"], moved["host_reads"]) == (0, 0, 0)


@pytest.mark.parametrize(
    ("position", "index", "value", "error", "message"),
    [
        (4, (0, 1), 64, IndexError, "page 64 is out of range for a cache of 64"),
        (5, 0, 999, RuntimeError, "room for 320 keys of a sequence, got a length of 999"),
        (5, 2, 3, RuntimeError, "cannot be as small as 3"),
        (6, 6, 10**9, RuntimeError, "query_starts must rise from 0 to at most"),
    ],
)
def test_bad_lengths_and_pages_raise(position, index, value, error, message):
    arguments = Step(MIXED).arguments()
    changed = arguments[position].cpu()
    changed[index] = value
    arguments[position] = changed.to(DEVICE)
    with pytest.raises(error, match=message):
        torch.tpu.paged_attention(*arguments).cpu()
    sync()


def test_a_backward_pass_raises():
    query, *rest = Step(MIXED).arguments()
    with pytest.raises(RuntimeError, match="derivative for torch_pjrt::paged_attention"):
        torch.tpu.paged_attention(query.requires_grad_(), *rest).sum().backward()


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float8_e4m3fn])
def test_the_pallas_kernel_when_interpreted_matches_the_cpu(stored, monkeypatch):
    import jax.numpy as jnp
    from jax.experimental.pallas import tpu

    def masked_store(ref, value, mask):
        ref[...] = jnp.where(mask, value, ref[...])

    # JAX's interpreter fails on its own masked store into a part of a reference.
    monkeypatch.setattr(tpu, "store", masked_store)
    tensors = ", ".join(f"Tensor {name}" for name in ("q", "cache", "table", "lengths", "starts"))
    kernel = torch_pjrt.jax_op(
        f"tests::paged_{stored.itemsize}",
        pallas_kernel.attend,
        schema=f"({tensors}, float scale, int window, float cap) -> Tensor",
    )
    step = Step([(1, 70), (0, 0), (40, 50), (1, 1)], width=128, dtype=torch.bfloat16)
    step.keys, step.values = (
        [x.to(stored).bfloat16() for x in arrays] for arrays in (step.keys, step.values)
    )
    for i, length in enumerate(step.lengths):
        step.write(step.cache, i, length)
    step.cache = step.cache.to(stored)
    query, _, _, *rest = step.arguments()
    expected = step.expected(scale=0.1, before=29, soft_cap=4.0)
    assert_close(kernel(query, *rest, 0.1, 30, 4.0).float(), expected, rtol=2e-2, atol=2e-2)


def test_a_tpu_gets_the_kernel_where_it_fits():
    code = """
        import json, torch
        from torch_pjrt._device import _state
        from torch_pjrt._tools import journal

        _state.keep_journal(64, ("tpu",))
        for width in (128, 64):
            new = [torch.zeros(16, 2, width, dtype=torch.bfloat16, device="tpu")] * 3
            cache = torch.zeros(8, 16, 4, width, dtype=torch.bfloat16, device="tpu")
            batch = [torch.zeros(size, dtype=torch.int32).to("tpu") for size in ((2, 4), 2, 3)]
            out = torch.tpu.paged_attention(*new, cache, *batch)
            torch.tpu.synchronize()
        texts = [e.program.text() for e in journal.take_launches()]
        print(json.dumps(["tpu_custom_call" in text for text in texts]))
    """
    assert run_for_json(code) == [True, False]
