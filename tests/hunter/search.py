"""Has Hypothesis draw programs until one is wrong, and shrink that one."""

import contextlib
import math
import re
import time
import warnings
from dataclasses import dataclass, field

import hypothesis
import torch

from tests.hunter.operations import OPERATIONS
from tests.hunter.strategy import programs
from tests.hunter.trial import try_program


class _Stop(BaseException):
    """Hypothesis lets it through."""


class _WrongError(Exception):
    pass


@dataclass
class Outcome:
    programs: int = 0
    seconds: float = 0  # Until the first finding.
    findings: list = field(default_factory=list)  # The first, then ever smaller ones.


@contextlib.contextmanager
def _one_quiet_thread():
    """The oracle flushes subnormals, which is a setting of each thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        torch.set_num_threads(threads)


def _steps(program):
    return {re.sub(r"\b[tx]\d+", "x", line) for line in program.lines}


def search(
    seed,
    *,
    seconds=math.inf,
    count=math.inf,
    shrink_seconds=120,
    trial=try_program,
    operations=OPERATIONS,
):
    outcome, start = Outcome(), time.monotonic()
    tried, recent, lengths = {}, [], []

    def is_worth_trying(program):
        if outcome.findings:
            return len(program.lines) <= lengths[-1]
        # Hypothesis follows each new example with mutations of it, which seldom repay a compile.
        steps = _steps(program)
        return all(2 * len(steps & earlier) < len(steps) for earlier in recent)

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=10**9,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
        suppress_health_check=list(hypothesis.HealthCheck),
        report_multiple_bugs=False,
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(programs(operations))
    def agrees(program):
        elapsed = time.monotonic() - start
        if outcome.findings:
            if elapsed >= outcome.seconds + shrink_seconds:
                raise _Stop
        elif elapsed >= seconds or outcome.programs >= count:
            raise _Stop
        # What the device pads depends on all that it has run, so a second try might differ.
        if program not in tried and is_worth_trying(program):
            recent[:] = [*recent[-3:], _steps(program)]
            tried[program] = trial(program)
            if not outcome.findings:
                outcome.programs += 1
                outcome.seconds = time.monotonic() - start
            if tried[program]:
                outcome.findings.append(tried[program])
                lengths.append(len(program.lines))
        if tried.get(program):
            raise _WrongError

    with _one_quiet_thread(), contextlib.suppress(_Stop, _WrongError):
        agrees()
    return outcome
