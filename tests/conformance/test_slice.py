"""A fixed slice of the conformance sweep, which runs a lowering from every file in csrc/ops."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

from tests.conformance import report
from tests.conformance.compare import Tolerance
from tests.conformance.job import Result
from tests.conformance.place import Place
from tests.conformance.trial import Recording, Trial, check
from tests.ops.attention import reference
from tests.ops.spatial.test_detection import check_case
from tests.support import ROOT, counting, sample
from torch_pjrt._base import _C

# A new file of lowerings needs an entry here, or a call in unlisted_trials.
ENTRIES = """
    add addmm cat copysign cumsum eq erf exp eye fft.rfft histc index_put lgamma linalg.cholesky
    linalg.eigvalsh linalg.ldl_factor linalg.lu_factor linalg.qr matrix_exp scatter_add softmax sort
    special.bessel_j0 special.legendre_polynomial_p uniform unique_consecutive var
    _segment_reduce.lengths _foreach_add cdist grid_sampler_2d nn.functional.avg_pool2d
    nn.functional.batch_norm nn.functional.conv2d nn.functional.ctc_loss nn.functional.embedding
    nn.functional.gelu nn.functional.interpolate.bilinear nn.functional.layer_norm
    nn.functional.max_pool2d nn.functional.nll_loss nn.functional.pad.reflect
    nn.functional.scaled_dot_product_attention nn.functional.unfold nn.GRUCell AdamW
""".split()  # noqa: SIM905
ENTRIES_IN_EVERY_DTYPE = ["add", "cumsum", "gather", "mm", "sum", "where"]


def call(op, *args, **judging) -> Trial:
    return Trial(op.__name__, lambda place: Recording(op(*place.put(args))), **judging)


def grouped_mm(x, weights, ends):
    return F.grouped_mm(x, weights, offs=ends)


def unscale(gradient, found, factor):
    torch._amp_foreach_non_finite_check_and_unscale_([gradient], found, factor)
    return gradient, found


def attend_to_one_sequence(q, k, v, paged):
    """The CPU has neither of the ragged ops, so there it is plain attention."""
    if q.is_cpu:
        return reference.attend(q, k, v, after=0)
    starts = torch.tensor([0, len(q)], dtype=torch.int32, device=q.device)
    if not paged:
        return varlen_attn(q, k, v, starts, starts, len(q), len(q), window_size=(-1, 0))
    cache, table = q.new_zeros(1, 48, 4, 8), starts[None, :1]
    return torch.tpu.paged_attention(q, k, v, cache, table, starts[1:], starts)


def swap_ends(x):
    """The op that lays out experts' rows, which the CPU lacks too."""
    if x.is_cpu:
        return torch.cat([x[30:], x.new_zeros(2, 3), x[:30]])
    runs = torch.tensor([[0, 30], [9, 0], [30, 7]], device=x.device)
    return torch.ops.torch_pjrt._move_rows(x, *runs, 39)


def unlisted_trials() -> list[Trial]:
    """Ops that no database reaches. A lowering runs once a shape, so no other test uses these."""
    # The CPU's gradient of a gamma sample is an approximation, good to three digits.
    three_digits = Tolerance({torch.float32: (1e-3, 0.0)})
    ends = torch.tensor([4, 4, 28], dtype=torch.int32)
    return [
        call(torch._int_mm, (sample(37, 16) * 30).char(), (sample(16, 8) * 30).char()),
        call(torch._standard_gamma_grad, *sample(2, 37).exp(), tolerance=three_digits),
        call(torch._transform_bias_rescale_qkv, sample(1, 37, 24), sample(24), 2),
        call(torch.fake_quantize_per_tensor_affine, sample(37), 0.1, 3, -8, 7),
        call(unscale, sample(37), torch.zeros(1), torch.full((1,), 0.25)),
        call(torch._convert_indices_from_coo_to_csr, torch.arange(37) // 3, 14),
        call(torch.ops.aten._jagged_to_padded_dense_forward, sample(37, 2), [ends.long()], [30]),
        call(grouped_mm, sample(28, 8), sample(3, 8, 44), ends),
        *(call(attend_to_one_sequence, *sample(3, 37, 2, 8), paged) for paged in (False, True)),
        call(swap_ends, sample(37, 3)),
        call(torch.poisson, torch.full((4037,), 6.0), by_distribution=True),
    ]


def run(folder: Path, entries: list[str], options: str) -> list[Result]:
    path = folder / "results.jsonl"
    command = [sys.executable, "-m", "tests.conformance", "--results", str(path), "--workers", "1"]
    command += [*options.split(), *map(re.escape, entries)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return [Result.from_json(line) for line in path.read_text().splitlines()]


def sweep(folder: Path, entries: list[str], options: str) -> set[str]:
    """Requires that the entries pass natively, and returns the files of the lowerings they ran."""
    results = run(folder, entries, options)
    cases = report.cases_of(results)
    assert {result.job.entry for result in results if result.trials} == set(entries)
    assert {name: case.fallbacks for name, case in cases.items() if case.fallbacks} == {}
    return {file for result in results for file in result.lowering_files}


def run_unlisted() -> set[str]:
    trials, before = unlisted_trials(), _C.lowered_counts()
    assert all(trial.accepted_by_cpu([]) for trial in trials)
    with counting() as moved:
        assert check(trials, Place("tpu")) == []
        for name in ("roi_align(2, True)", "deform_conv2d(1, 1, False)"):
            check_case(name, torch.float64)
    assert moved["fallbacks"] == 0
    return {file for file, count in _C.lowered_counts().items() if count > before[file]}


def test_the_slice_passes_and_touches_every_lowering_file(tmp_path):
    suites = "--suites ops,foreach,errors,modules,optimizers --dtypes float32"
    touched = sweep(tmp_path, ENTRIES, f"{suites} --samples 2 --variants 1 --compile shipped")
    assert set(_C.lowered_counts()) - touched - run_unlisted() == set()


@pytest.mark.parametrize("suite", ["ops", pytest.param("target", marks=pytest.mark.needs_libtpu)])
def test_common_ops_pass_in_every_dtype(tmp_path, suite):
    assert sweep(tmp_path, ENTRIES_IN_EVERY_DTYPE, f"--suites {suite} --samples 1 --variants 0")


def test_the_lowerings_for_a_tpu_pass_through_the_stand_in(tmp_path):
    """These are the ops that have a quirk, for a TPU or for the CPU plugin."""
    entries = [
        "amax",
        "fft.rfft",
        "mm",
        "nn.functional.conv2d",
        "nn.functional.max_pool2d",
        "sort",
        "sum",
        "topk",
    ]
    options = "--as-tpu --suites ops --dtypes float32,int64 --samples 1 --variants 0"
    assert sweep(tmp_path, entries, options)


def test_each_known_failure_still_happens(tmp_path):
    suites, entries, _ = zip(*(known.case.split() for known in report.KNOWN_FAILURES), strict=True)
    results = run(tmp_path, [*entries], f"--suites {','.join(set(suites))}")
    found = [(result.job.case, message) for result in results for message in result.messages]
    assert sorted(found) == sorted((known.case, known.message) for known in report.KNOWN_FAILURES)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ("--suites ops,foreach,errors --dtypes float32", 3),
        pytest.param("", len(report.COUNTS), marks=pytest.mark.slow),
    ],
    ids=["float32", "all"],
)
def test_the_sweep_has_the_pinned_samples(tmp_path, options, rows):
    found = report.rows_of(report.cases_of(run(tmp_path, [], f"--device none {options}")))
    assert len(found) == rows
    assert [row.totals for row in found] == [report.COUNTS[row.name] for row in found]
