"""Runs trials on the CPU and on the device, in as few programs as possible, and judges them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from . import compare
from .place import CPU, REFERENCE, Place, tensors_in


@dataclass
class Recording:
    """What one run of a trial computed. On the device, nothing has been read yet."""

    results: Any
    side_effects: Any = ()  # Inputs and buffers, which the run may or may not have changed.
    roots: Sequence[torch.Tensor] = ()  # What to differentiate,
    leaves: Sequence[torch.Tensor] = ()  # and with respect to what.


@dataclass
class Outcome:
    """A recording's values on the host, by name."""

    values: dict[str, Any]
    contiguous: set[str]


@dataclass
class Trial:
    """One computation that can run anywhere, and how to judge it."""

    label: str
    run: Callable[[Place], Recording]
    tolerance: compare.Tolerance = field(default_factory=compare.Tolerance)
    # Maps results that are not unique to something that is.
    canonical: Callable[..., Sequence[Any]] | None = None
    by_metadata: bool = False
    by_distribution: bool = False
    expected: Outcome | None = None

    def accepted_by_cpu(self, left_out: list[str]) -> bool:
        """Computes the expected outcome, and adds to `left_out` what cannot be checked."""
        generator_state = torch.get_rng_state()
        try:
            (self.expected,) = _execute([self], CPU)
        except Exception as error:
            left_out.append(f"{self.label}: the CPU raises {summarize(error)}")
            return False
        if not self.canonical and not torch.equal(generator_state, torch.get_rng_state()):
            self.by_metadata = True
        if self.by_metadata and not self.by_distribution:
            left_out.append(f"{self.label}: its values are random or unspecified")
        return True


@dataclass(frozen=True)
class Failure:
    status: str
    message: str


def check(trials: Sequence[Trial], place: Place) -> list[Failure]:
    """Runs trials that the CPU accepted, together if possible, as compiling is the main cost."""
    try:
        outcomes = _execute(trials, place)
    except Exception as error:
        discard_pending(place)
        alone = [f for trial in trials for f in check([trial], place)] if len(trials) > 1 else []
        label = trials[0].label if len(trials) == 1 else "the samples in one program"
        return alone or [Failure("error", f"{label}: {summarize(error)}")]
    differences = map(_difference, trials, outcomes)
    return [
        Failure("wrong", f"{trial.label}: {difference}")
        for trial, difference in zip(trials, differences, strict=True)
        if difference
    ]


def discard_pending(place: Place) -> None:
    """Keeps what a failed trial left in the queue from failing the next one."""
    try:
        place.synchronize()
    except Exception:
        place.synchronize()


def summarize(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _execute(trials: Sequence[Trial], place: Place) -> list[Outcome]:
    recordings = [trial.run(place) for trial in trials]
    outcomes = [Outcome({}, set()) for _ in trials]
    for recording, outcome in zip(recordings, outcomes, strict=True):
        _keep(outcome, "result", recording.results)
        _keep(outcome, "input", recording.side_effects)
    for gradients, outcome in zip(_backward(recordings, place), outcomes, strict=True):
        _keep(outcome, "gradient", gradients)
    place.synchronize()
    for outcome in outcomes:
        for name, value in outcome.values.items():
            if isinstance(value, torch.Tensor):
                outcome.values[name] = _checked(value.cpu()).to_dense()
    return outcomes


def _checked(x: torch.Tensor) -> torch.Tensor:
    """Raises if a sparse tensor breaks the rules of its layout."""
    if x.is_sparse:
        torch._validate_sparse_coo_tensor_args(x._indices(), x._values(), x.shape, x.is_coalesced())
    elif x.layout != torch.strided:
        by_row = x.layout in (torch.sparse_csr, torch.sparse_bsr)
        indices = (
            (x.crow_indices(), x.col_indices()) if by_row else (x.ccol_indices(), x.row_indices())
        )
        torch._validate_sparse_compressed_tensor_args(*indices, x.values(), x.shape, x.layout)
    return x


def _keep(outcome: Outcome, kind: str, tree: Any) -> None:
    for index, value in enumerate(torch.utils._pytree.tree_leaves(tree)):
        name = f"{kind} {index}"
        if isinstance(value, torch.Tensor) and value.layout != torch.strided:
            outcome.values[f"layout of {name}"] = str(value.layout), value.sparse_dim()
            value = value.detach().clone()
        elif isinstance(value, torch.Tensor):
            if kind == "result" and value.is_contiguous():
                outcome.contiguous.add(name)
            # Reading a view would take a program of its own; this copy joins the pending one.
            value = value.detach().clone(memory_format=torch.contiguous_format)
        outcome.values[name] = value


def _backward(recordings: Sequence[Recording], place: Place) -> list[list[torch.Tensor]]:
    roots, cotangents = [], []
    for recording in recordings:
        generator = torch.Generator().manual_seed(0)
        for root in tensors_in(recording.roots):
            if root.requires_grad:
                roots.append(root)
                cotangents.append(_cotangent(root, generator).to(root.device))
    leaves = [leaf for recording in recordings for leaf in recording.leaves]
    found: Sequence[torch.Tensor | None] = [None] * len(leaves)
    if roots and leaves:
        found = torch.autograd.grad(roots, leaves, cotangents, allow_unused=True)
    gradients = (
        torch.zeros(leaf.shape, dtype=leaf.dtype) if gradient is None else gradient
        for leaf, gradient in zip(leaves, found, strict=True)
    )
    return [[next(gradients) for _ in recording.leaves] for recording in recordings]


def _cotangent(root: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Multiples of 1/64, which every dtype holds exactly."""
    real, imaginary = torch.randint(-64, 65, (2, *root.shape), generator=generator) / 64
    return (torch.complex(real, imaginary) if root.is_complex() else real).to(root.dtype)


def _difference(trial: Trial, outcome: Outcome) -> str | None:
    assert trial.expected is not None
    actual, expected = outcome.values, trial.expected.values
    if actual.keys() != expected.keys():
        return f"gave {list(actual)}, expected {list(expected)}"
    if difference := _first(expected, lambda name: compare.metadata(actual[name], expected[name])):
        return difference
    if strided := trial.expected.contiguous - outcome.contiguous:
        return f"{min(strided)}: not contiguous, unlike the CPU's"
    if trial.by_distribution:
        return _first(expected, lambda name: compare.distribution(actual[name], expected[name]))
    if trial.by_metadata:
        return None
    try:
        actual, expected = _canonical(trial, actual), _canonical(trial, expected)
    except (RuntimeError, IndexError) as error:
        return f"cannot be reconstructed: {summarize(error)}"

    def against(reference: dict[str, Any]) -> str | None:
        return _first(
            expected,
            lambda name: compare.values(
                actual[name], expected[name], trial.tolerance, reference.get(name)
            ),
        )

    return against({}) and against(_reference(trial) or expected)


def _first(names: dict[str, Any], differ: Callable[[str], str | None]) -> str | None:
    return next((f"{name}: {found}" for name in names if (found := differ(name))), None)


def _canonical(trial: Trial, values: dict[str, Any]) -> dict[str, Any]:
    if not trial.canonical:
        return values
    results = [value for name, value in values.items() if name.startswith("result")]
    others = {name: value for name, value in values.items() if not name.startswith("result")}
    return {f"reconstruction {i}": x for i, x in enumerate(trial.canonical(*results))} | others


def _reference(trial: Trial) -> dict[str, Any] | None:
    try:
        return _canonical(trial, _execute([trial], REFERENCE)[0].values)
    except Exception:  # The CPU has no float64 form of this call.
        return None
