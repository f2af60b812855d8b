"""Which jobs each suite holds, and how one runs."""

import dataclasses
import random
import re
import sys
import time
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from . import modules, operators, optimizers, sparse
from .job import Job, Result, worst
from .options import Options
from .place import Place
from .trial import Failure, check, summarize

OP_DTYPES = ("float32", "bfloat16", "float64", "int64", "bool", "complex64")
SHIPPED_SAMPLES = 2


@dataclasses.dataclass(frozen=True)
class Suite:
    entries: dict[str, Any]
    dtypes: tuple[str, ...] = ("float32",)


SUITES = {
    "ops": Suite(operators.OPS, OP_DTYPES),
    "foreach": Suite(operators.FOREACH_OPS, OP_DTYPES),
    "errors": Suite({name: op for name, op in operators.OPS.items() if op.error_inputs_func}),
    "modules": Suite(modules.MODULES),
    "optimizers": Suite(optimizers.OPTIMIZERS),
    "padding": Suite(operators.OPS),
    "sparse": Suite(sparse.ENTRIES, ("float32", "int64", "bool", "complex64")),
    "target": Suite(operators.OPS, ("float32", "bfloat16", "int64")),
}


def has_case(name: str) -> bool:
    """Whether the full sweep has a case of this name."""
    suite, _, rest = name.partition(" ")
    entry, _, dtype = rest.rpartition(" ")
    return suite in SUITES and dtype in SUITES[suite].dtypes and _takes(suite, entry, dtype)


def _takes(suite: str, entry: str, dtype: str) -> bool:
    if not (info := SUITES[suite].entries.get(entry)):
        return False
    if suite in ("errors", "optimizers"):
        return True
    return getattr(torch, dtype) in info.supported_dtypes("cpu")


def plan(options: Options) -> Iterator[Job]:
    for name in options.suites:
        suite = SUITES[name]
        for entry in suite.entries:
            if not any(re.fullmatch(pattern, entry) for pattern in options.names or [".*"]):
                continue
            for dtype in suite.dtypes if name == "errors" else options.dtypes or suite.dtypes:
                if name == "errors":
                    yield Job(name, entry, dtype, options.device)
                elif _takes(name, entry, dtype):
                    yield from _sampled(Job(name, entry, dtype, options.device), options)


def _sampled(job: Job, options: Options) -> list[Job]:
    """Splits an entry's samples between the shipped compile options and the quick ones."""
    main = job.dtype == "float32"
    job = dataclasses.replace(job, gradients=main or options.gradients)
    if job.suite == "target":
        return [dataclasses.replace(job, stop=options.samples or 1)]
    if job.suite == "padding":
        return [dataclasses.replace(job, stop=options.samples or 10, quick=True)]
    count = options.samples or (sys.maxsize if job.suite == "optimizers" else 10 if main else 3)
    job = dataclasses.replace(job, stop=count, variants=options.variants)
    if options.compile != "mixed" or not main:
        return [dataclasses.replace(job, quick=options.compile != "shipped")]
    split = min(count, SHIPPED_SAMPLES)
    return [
        dataclasses.replace(job, stop=split, variants=0),
        dataclasses.replace(job, start=split, quick=True),
    ]


def run(job: Job) -> Result:
    warnings.simplefilter("ignore")
    seed = zlib.crc32(job.entry.encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    start, before = time.perf_counter(), _counts(job)
    left_out: list[str] = []
    try:
        count, failures = _check(job, left_out)
    except Exception as error:
        count, failures = 1, [Failure("error", f"outside any trial: {summarize(error)}")]
    fallbacks, files = (
        sorted(name for name in new if new[name] > old.get(name, 0))
        for old, new in zip(before, _counts(job), strict=True)
    )
    passed = "fallback" if fallbacks else "native" if count else "empty"
    status = worst([passed, *(failure.status for failure in failures)])
    messages = [failure.message for failure in failures]
    seconds = time.perf_counter() - start
    return Result(job, status, count, messages, left_out, fallbacks, files, seconds)


def _check(job: Job, left_out: list[str]) -> tuple[int, list[Failure]]:
    if job.suite == "errors":
        return operators.check_errors(job, left_out)
    source = {"modules": modules, "optimizers": optimizers, "sparse": sparse}
    trials = source.get(job.suite, operators).trials(job, left_out)
    if job.suite == "padding" and len(trials) < 3:  # Padding starts with the third size.
        left_out += [f"{trial.label}: too few samples to be padded" for trial in trials]
        return 0, []
    if job.device == "none" or not trials:
        return len(trials), []
    if job.suite == "padding":
        # One at a time, their sizes are seen to vary.
        return len(trials), [f for trial in trials for f in check([trial], Place(job.device))]
    return len(trials), check(trials, Place(job.device))


def _counts(job: Job) -> tuple[dict[str, int], dict[str, int]]:
    """Fallbacks by op, and lowerings by source file."""
    if job.device != "tpu":
        return {}, {}
    from torch_pjrt._base import _C

    return _C.fallback_counts(), _C.lowered_counts()
