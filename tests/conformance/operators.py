"""Trials from the OpInfo databases."""

import functools
import itertools
import random
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_utils import noncontiguous_like
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo

from . import distributions, special_cases
from .compare import Tolerance, describe
from .job import Job
from .place import CPU, Place, map_nested, tensors_in
from .trial import Failure, Recording, Trial, discard_pending, summarize

# This wrapper restores the generator, which would hide that a sample draws random numbers.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

OPS = {
    op.full_name: op
    for op in database.op_db
    if op.supported_dtypes("cpu") and not re.fullmatch(special_cases.NOT_DENSE, op.full_name)
}
FOREACH_OPS = {
    op.full_name: op
    for family in ("unary", "binary", "pointwise", "reduce", "other")
    for op in getattr(database, f"foreach_{family}_op_db")
}


def tolerance_of(name: str, decorators: Any, pointwise: bool = False) -> Tolerance:
    """The widest that PyTorch grants the entry in eager mode on the CPU or CUDA, or our own."""
    bounds = [
        (dtype, rtol, atol)
        for (entry, dtype), (rtol, atol, _) in special_cases.WIDER_TOLERANCE.items()
        if entry == name
    ]
    for group in decorators:
        if getattr(group, "device_type", None) not in (None, "cpu", "cuda"):
            continue
        if getattr(group, "cls_name", None) in ("TestInductorOpInfo", "TestConsistency"):
            continue
        for decorator in getattr(group, "decorators", [group]):
            if type(decorator).__name__ == "toleranceOverride":
                bounds += [(dtype, tol.rtol, tol.atol) for dtype, tol in decorator.d.items()]
            elif type(decorator).__name__ == "precisionOverride":
                bounds += [(dtype, 0.0, atol) for dtype, atol in decorator.d.items()]
    overrides: dict[torch.dtype, tuple[float, float]] = {}
    for dtype, rtol, atol in bounds:
        known = overrides.get(dtype, (0.0, 0.0))
        overrides[dtype] = max(rtol, known[0]), max(atol, known[1])
    return Tolerance(overrides, pointwise)


def trials(job: Job, left_out: list[str]) -> list[Trial]:
    op, dtype = (OPS | FOREACH_OPS)[job.entry], getattr(torch, job.dtype)
    gradients = job.gradients and dtype in op.supported_backward_dtypes("cpu")
    samples = _samples(op, dtype, gradients, left_out)
    if job.suite == "target":
        # A sample without elements would leave nothing to compile.
        samples.sort(key=lambda s: any(x.numel() < 2 for x in tensors_in(s.input)))
    accepted = ((s, trial) for s in samples if (trial := plain_trial(op, s, gradients, left_out)))
    chosen = list(itertools.islice(accepted, job.stop))
    found = [trial for _, trial in chosen[job.start :]]
    for variant in (in_place, _with_out, _non_contiguous):
        candidates = (variant(op, sample, index) for index, (sample, _) in enumerate(chosen))
        found += itertools.islice(
            (t for t in candidates if t and t.accepted_by_cpu(left_out)), job.variants
        )
    if job.suite == "target":
        for trial in found:
            trial.by_metadata = True
    elif job.start == 0 and job.entry in distributions.DRAWS:
        draw = _draw(job.entry, dtype)
        if draw.accepted_by_cpu(left_out):
            found.append(draw)
    return found


def check_errors(job: Job, left_out: list[str]) -> tuple[int, list[Failure]]:
    """How many of an entry's error inputs the CPU rejects, and where the device differs."""
    op, count, failures = OPS[job.entry], 0, []
    for index, error_input in enumerate(op.error_inputs_func(op, "cpu")):
        sample = error_input.sample_input
        label = _label(f"input {index} ", sample)
        if not _is_dense(sample):
            left_out.append(f"{label}: it is not dense and on the CPU")
            continue
        if not (expected := _raised(op, sample, CPU)):
            left_out.append(f"{label}: the CPU raises nothing")
            continue
        count += 1
        if job.device == "none":
            continue
        actual = _raised(op, sample, Place(job.device))
        if type(actual) is not type(expected):
            got = summarize(actual) if actual else "no error"
            failures.append(Failure("wrong", f"{label}: {got}; expected {summarize(expected)}"))
    return count, failures


def _raised(op: Any, sample: Any, place: Place) -> Exception | None:
    first, args, kwargs = _arguments(op, sample, place)
    try:
        results = op(first, *args, **kwargs)
        place.synchronize()
        del results
    except Exception as error:
        discard_pending(place)
        return error
    return None


def _samples(op: Any, dtype: torch.dtype, gradients: bool, left_out: list[str]) -> list[Any]:
    # The default lists of a foreach op are long, which adds only compile time.
    options = {"num_input_tensors": [3]} if op.full_name in FOREACH_OPS else {}
    samples = []
    for sample in op.sample_inputs_func(op, "cpu", dtype, gradients, **options):
        if _is_dense(sample):
            samples.append(sample)
        else:
            left_out.append(f"{_label('call', sample)}: it is not dense and on the CPU")
    if define := special_cases.DEFINED_INPUT.get(op.full_name):
        for sample in samples:
            sample.input = define(sample.input)
    if replace := special_cases.DEFINED_OPTIONS.get(op.full_name):
        for sample in samples:
            sample.kwargs |= replace(sample)
    random.Random(op.full_name).shuffle(samples)
    return samples


def _is_dense(sample: Any) -> bool:
    tensors = tensors_in((sample.input, sample.args, sample.kwargs))
    return all(x.layout == torch.strided and x.is_cpu for x in tensors)


def _arguments(op: Any, sample: Any, place: Place, gradients: bool = False) -> tuple[Any, ...]:
    first, args, kwargs = place.put((sample.input, list(sample.args), sample.kwargs), gradients)
    position = special_cases.HOST_ARGUMENT.get(op.full_name, len(args))
    if position < len(args):
        args[position] = sample.args[position]
    is_factory = not tensors_in((first, args, kwargs)) and op.name != "broadcast_shapes"
    if is_factory or "device" in kwargs:
        kwargs["device"] = place.device
    if "requires_grad" in kwargs:
        kwargs["requires_grad"] = False
    return first, args, kwargs


def _label(variant: str, sample: Any) -> str:
    call = describe((sample.input, *sample.args, *([sample.kwargs] if sample.kwargs else [])))
    return f"{variant}{call}"


def _trial(op: Any, sample: Any, variant: str, run: Callable[[Place], Recording]) -> Trial:
    pointwise = isinstance(op, (UnaryUfuncInfo, BinaryUfuncInfo))
    reconstruct = special_cases.RECONSTRUCTION.get(op.full_name)
    return Trial(
        _label(variant, sample),
        run,
        tolerance_of(op.full_name, op.decorators, pointwise),
        canonical=functools.partial(reconstruct, sample) if reconstruct else None,
        by_metadata=op.full_name in special_cases.UNINITIALIZED,
    )


def plain_trial(op: Any, sample: Any, gradients: bool, left_out: list[str]) -> Trial | None:
    """With gradients if the CPU has them for this sample; None if it rejects the sample."""

    def run(place: Place, gradients: bool) -> Recording:
        first, args, kwargs = _arguments(op, sample, place, gradients)
        inputs = tensors_in((first, args, kwargs))
        results = op(first, *args, **kwargs)
        if op.name != "to" and any(x.device.type != place.device for x in tensors_in(results)):
            raise AssertionError(f"a result is not on {place.device}")
        if not gradients:
            return Recording(results, inputs)
        select = special_cases.DIFFERENTIATED.get(op.full_name)
        roots = select(*tensors_in(results)) if select else sample.output_process_fn_grad(results)
        roots = [x.to_dense() for x in tensors_in(roots)]
        return Recording(results, inputs, roots, [x for x in inputs if x.requires_grad])

    for attempt in [True, False] if gradients else [False]:
        variant = "call with gradients" if attempt else "call"
        trial = _trial(op, sample, variant, functools.partial(run, gradients=attempt))
        if trial.accepted_by_cpu(left_out):
            return trial
    return None


def in_place(op: Any, sample: Any, index: int) -> Trial | None:
    def run(place: Place) -> Recording:
        first, args, kwargs = _arguments(op, sample, place)
        op.inplace_variant(first, *args, **kwargs)
        return Recording(first)

    if op.inplace_variant and not sample.broadcasts_input:
        return _trial(op, sample, "in place", run)
    return None


def _with_out(op: Any, sample: Any, index: int) -> Trial | None:
    """Alternates between outputs of the right size and empty ones, which the op must resize."""
    if not op.supports_out or op.full_name in FOREACH_OPS:
        return None

    def run(place: Place) -> Recording:
        first, args, kwargs = _arguments(op, sample, Place("cpu", place.wide))
        like = op(first, *args, **kwargs)
        outs = [torch.ones(0 if index % 2 else x.shape, dtype=x.dtype) for x in tensors_in(like)]
        outs = [x.to(place.device) for x in outs]
        first, args, kwargs = _arguments(op, sample, place)
        op(first, *args, **kwargs, out=outs[0] if isinstance(like, torch.Tensor) else tuple(outs))
        return Recording(outs)

    return _trial(op, sample, "out=", run)


def _non_contiguous(op: Any, sample: Any, index: int) -> Trial | None:
    """Alternates between gaps in memory and permuted dimensions, such as channels last."""

    def scatter(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        if index % 2 and x.dim() > 1:
            dim = 1 if x.dim() > 2 else 0
            return x.detach().movedim(dim, -1).contiguous().movedim(-1, dim)
        return noncontiguous_like(x.detach())

    if not tensors_in((sample.input, sample.args)):
        return None
    first, args, kwargs = map_nested(scatter, (sample.input, sample.args, sample.kwargs))
    scattered = database.SampleInput(first, args=args, kwargs=kwargs)

    def run(place: Place) -> Recording:
        misreads = place.device == "cpu" and op.full_name in special_cases.CPU_IGNORES_STRIDES
        first, args, kwargs = _arguments(op, sample if misreads else scattered, place)
        return Recording(op(first, *args, **kwargs))

    return _trial(op, scattered, "permuted" if index % 2 else "strided", run)


def _draw(name: str, dtype: torch.dtype) -> Trial:
    def run(place: Place) -> Recording:
        ones = torch.ones(distributions.SIZE, dtype=dtype)
        return Recording(distributions.DRAWS[name](place.put(ones)))

    return Trial("a large draw", run, by_distribution=True)
