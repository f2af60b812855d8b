"""When a result from the device counts as the CPU's. Each check returns what differs, or None."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.testing._comparison import default_tolerances

# Another order of summation may lose this many times what the CPU loses against float64.
CPU_ERROR_FACTOR = 4
# How often a correct generator may fail the test of a distribution.
FALSE_ALARM_RATE = 1e-6


@dataclass(frozen=True)
class Tolerance:
    """Lower bounds on PyTorch's default tolerances, as (rtol, atol) by the result's dtype."""

    overrides: dict[torch.dtype, tuple[float, float]] = field(default_factory=dict)
    pointwise: bool = False

    def of(self, dtype: torch.dtype) -> tuple[float, float]:
        rtol, atol = default_tolerances(dtype)
        wider_rtol, wider_atol = self.overrides.get(dtype, (0.0, 0.0))
        return max(rtol, wider_rtol), max(atol, wider_atol)


def metadata(actual: Any, expected: Any) -> str | None:
    if type(actual) is not type(expected):
        return f"a {type(actual).__name__}, expected a {type(expected).__name__}"
    if not isinstance(expected, torch.Tensor):
        return None
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{describe(actual)}, expected {describe(expected)}"
    return None


def values(actual: Any, expected: Any, tolerance: Tolerance, reference: Any = None) -> str | None:
    """Compares with the CPU's result, and elements that miss it with a float64 `reference`."""
    if not isinstance(expected, torch.Tensor):
        same = actual == expected or (actual != actual and expected != expected)
        return None if same else f"{actual!r}, expected {expected!r}"
    if expected.is_floating_point() or expected.is_complex():
        rtol, atol = tolerance.of(expected.dtype)
        actual, expected = _widen(actual), _widen(expected)
        close = _close(actual, expected, rtol, atol)
        if isinstance(reference, torch.Tensor) and reference.shape == expected.shape:
            reference = reference.to(expected.dtype)
            slack = CPU_ERROR_FACTOR * _finite((expected - reference).abs())
            if not tolerance.pointwise and slack.numel():
                # Where terms cancel, the error follows the terms' size and not the element's.
                slack = slack.max() + rtol * _finite(reference.abs()).max()
            close |= _close(actual, reference, rtol, atol + slack)
    else:
        close = actual == expected
    if close.all():
        return None
    index = tuple((~close).nonzero()[0].tolist())
    return (
        f"{int((~close).sum())} of {close.numel()} differ; at {list(index)} "
        f"{actual[index].item()!r}, expected {expected[index].item()!r}"
    )


def distribution(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """The two-sample Kolmogorov-Smirnov test."""
    if expected.is_complex():
        actual, expected = torch.view_as_real(actual), torch.view_as_real(expected)
    # Rounding keeps the atoms of a discrete distribution together when their last bits differ.
    a, b = (x.flatten().double().round(decimals=4).sort().values for x in (actual, expected))
    points = torch.cat([a, b])
    below_a, below_b = (torch.searchsorted(x, points, right=True) for x in (a, b))
    distance = (below_a - below_b).abs().max().item() / len(a)
    limit = math.sqrt(math.log(2 / FALSE_ALARM_RATE) / len(a))
    if distance <= limit and not a.isnan().any():
        return None
    return (
        f"the distributions are {distance:.3f} apart, over {limit:.3f}; mean {a.mean():.3f} and "
        f"deviation {a.std():.3f}, expected {b.mean():.3f} and {b.std():.3f}"
    )


def describe(x: Any) -> str:
    """A short form of a value or of a call's arguments."""
    if isinstance(x, torch.Tensor):
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"
    if isinstance(x, (list, tuple)):
        return f"({', '.join(map(describe, x))})"
    if isinstance(x, dict):
        return ", ".join(f"{key}={describe(item)}" for key, item in x.items())
    return repr(x)


def _widen(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64)


def _finite(x: torch.Tensor) -> torch.Tensor:
    return x.nan_to_num(0.0, 0.0, 0.0)


def _close(a: torch.Tensor, b: torch.Tensor, rtol: float, atol: Any) -> torch.Tensor:
    near = b.isfinite() & ((a - b).abs() <= atol + rtol * b.abs())
    return near | (a == b) | (a.isnan() & b.isnan())
