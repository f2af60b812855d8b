"""The runner notices what it exists to notice. The CPU stands in for a faulty device."""

import os
import signal
from collections.abc import Callable

import pytest
import torch

from . import compare, pool
from .job import Job, Result
from .place import CPU, Place
from .trial import Recording, Trial, check

FAULTY = Place("cpu")  # Equal to CPU, but told apart by identity.


def trial_with(fault: Callable[[torch.Tensor], torch.Tensor]) -> Trial:
    sample = torch.linspace(1, 2, 6).view(2, 3).requires_grad_()

    def run(place: Place) -> Recording:
        x = place.put(sample, gradients=True)
        y = fault(x.exp()) if place is FAULTY else x.exp()
        return Recording(y, roots=[y], leaves=[x])

    trial = Trial("exp", run)
    assert trial.accepted_by_cpu()
    return trial


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda y: y * 1.0001, "result 0: 6 of 6 differ"),
        (lambda y: y.where(y < 7, torch.nan), "result 0: 1 of 6 differ"),
        (lambda y: y.double(), "float64[2, 3], expected float32[2, 3]"),
        (lambda y: y.T.contiguous().T, "not contiguous"),
        (lambda y: 2 * y - y.detach(), "gradient 0"),
    ],
)
def test_a_wrong_result_is_found(fault: Callable[..., torch.Tensor], message: str) -> None:
    (failure,) = check([trial_with(torch.clone), trial_with(fault)], FAULTY)
    assert failure.status == "wrong"
    assert message in failure.message


def test_an_error_is_traced_to_its_trial() -> None:
    failures = check([trial_with(lambda y: y[5]), trial_with(torch.clone)], FAULTY)
    assert [failure.status for failure in failures] == ["error"]


def test_a_shifted_distribution_is_found() -> None:
    a, b = torch.randn(2, 16384, generator=torch.Generator().manual_seed(0))
    assert compare.distribution(a, b) is None
    assert compare.distribution(a + 0.15, b)


def test_a_copy_keeps_strides_and_shared_storage() -> None:
    base = torch.arange(12.0).view(3, 4)
    column, whole = CPU.put([base[:, 1], base])
    column.zero_()
    assert (column.stride(), column.storage_offset()) == ((4,), 1)
    assert whole[:, 1].tolist() == [0, 0, 0]
    assert base[:, 1].tolist() == [1, 5, 9]


def test_the_pool_survives_a_death_and_a_hang() -> None:
    def run(job: Job) -> Result:
        if job.entry == "dies":
            os.kill(os.getpid(), signal.SIGKILL)
        if job.entry == "hangs":
            signal.pause()
        return Result(job, "native")

    jobs = [Job("ops", entry, "float32", "cpu") for entry in ("dies", "hangs", "works")]
    statuses = {r.job.entry: r.status for r in pool.run_all(run, jobs, workers=1, timeout=3)}
    assert statuses == {"dies": "abort", "hangs": "abort", "works": "native"}
