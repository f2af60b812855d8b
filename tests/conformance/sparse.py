"""Trials from OpInfo's sparse samples. An entry is an op in one layout, such as `add.csr`."""

import itertools
import random
from collections.abc import Iterator
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as database

from . import operators
from .job import Job
from .place import tensors_in
from .trial import Trial

_LAYOUTS = {name: getattr(torch, f"sparse_{name}") for name in ("coo", "csr", "csc", "bsr", "bsc")}


def _is_sparse_only(op: Any) -> bool:
    return op.name.startswith("sparse.") or op.name == "to_sparse"


ENTRIES = {
    f"{op.full_name}.{name}": op
    for op in database.op_db
    for name, layout in _LAYOUTS.items()
    if op.supports_sparse_layout(layout)
} | {f"{op.full_name}.own": op for op in database.op_db if _is_sparse_only(op)}


def _samples(op: Any, name: str, dtype: torch.dtype, gradients: bool) -> Iterator[Any]:
    if name == "own":
        yield from op.sample_inputs(device="cpu", dtype=dtype, requires_grad=gradients)
        return
    layout = _LAYOUTS[name]
    if getattr(op, f"sample_inputs_sparse_{name}_func").__name__ != "_sample_inputs_unspecified":
        for sample in getattr(op, f"sample_inputs_sparse_{name}")("cpu", dtype):
            sample.input = sample.input.detach().requires_grad_(gradients)
            yield sample
        return
    # As PyTorch's own tests do, an entry without sparse samples gets its dense ones converted.
    for sample in op.sample_inputs("cpu", dtype, gradients):
        x = sample.input
        if not isinstance(x, torch.Tensor) or (name != "coo" and x.dim() != 2):
            continue
        if x.layout == torch.strided:
            x = x.detach().to_sparse(layout=layout, blocksize=(1, 1) if name[0] == "b" else None)
            sample.input = x.requires_grad_(gradients)
        yield sample


def trials(job: Job, left_out: list[str]) -> list[Trial]:
    op, dtype = ENTRIES[job.entry], getattr(torch, job.dtype)
    gradients = job.gradients and dtype in op.supported_backward_dtypes("cpu")
    samples = list(_samples(op, job.entry.rpartition(".")[2], dtype, gradients))
    random.Random(job.entry).shuffle(samples)
    # Many samples have no elements, and they would crowd out the others.
    samples.sort(key=lambda s: any(x.numel() == 0 for x in tensors_in(s.input)))
    samples = [*samples[-1:], *samples[:-1]]
    accepted = ((s, t) for s in samples if (t := operators.plain_trial(op, s, gradients, left_out)))
    chosen = list(itertools.islice(accepted, job.stop))
    in_place = (operators.in_place(op, sample, index) for index, (sample, _) in enumerate(chosen))
    return [
        *(trial for _, trial in chosen[job.start :]),
        *itertools.islice((t for t in in_place if t and t.accepted_by_cpu(left_out)), job.variants),
    ]
