"""Tables of the entries that an element-by-element comparison with the CPU does not suit."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# Sparse layouts, and kernels that exist only for CUDA.
NOT_DENSE = r"sparse\..*|to_sparse|jiterator_.*|bmm\.triton_optimized"

# Their values are unspecified, so only shape and dtype are compared.
UNINITIALIZED = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "resize_as_",
}

# The position, after the input, of a tensor that PyTorch requires to be on the CPU.
HOST_ARGUMENT = {"tensor_split": 0, "_foreach_addcdiv": 2, "_foreach_addcmul": 2}

# The CPU's kernel reads a strided weight as if it were contiguous, so it gets the plain sample.
CPU_IGNORES_STRIDES = {"native_group_norm"}

# Moves a sample's input to where the result is defined.
DEFINED_INPUT: dict[str, Callable[[Tensor], Tensor]] = {
    # C++ leaves the conversion of a negative float to an unsigned integer undefined.
    "byte": lambda x: x.abs().to(x.dtype) if x.is_floating_point() or x.is_complex() else x,
}

# Keyword arguments that replace a sample's, so that the result does not depend on random draws.
DEFINED_OPTIONS: dict[str, Callable[[Any], dict[str, Any]]] = {
    # Subtracting M gives full rank, and a smaller q would then keep a random subspace.
    "svd_lowrank": lambda s: {} if s.kwargs["M"] is None else {"q": min(s.kwargs["M"].shape[-2:])},
}

# Tolerances wider than PyTorch's: (entry, dtype of the result) to (rtol, atol, the reason).
WIDER_TOLERANCE: dict[tuple[str, torch.dtype], tuple[float, float, str]] = {
    ("__rpow__", torch.float32): (
        4e-6,
        1e-5,
        "A broadcast gradient is a sum whose terms cancel, and XLA adds them in another order.",
    ),
    ("special.hermite_polynomial_he", torch.float32): (
        1e-5,
        1e-5,
        "The recurrence cancels near a root, so fusing a multiply and an add moves the result.",
    ),
}


def _argument(sample: Any, position: int, name: str, default: Any) -> Any:
    if position < len(sample.args):
        return sample.args[position]
    return sample.kwargs.get(name, default)


def _selected(dim_position: int) -> Callable[..., Sequence[Tensor]]:
    """Any of several equal elements may be chosen, so an index stands for the element there."""

    def reconstruct(sample: Any, values: Tensor, indices: Tensor | None = None) -> list[Tensor]:
        if indices is None or not sample.input.numel():
            return [values]
        dim = _argument(sample, dim_position, "dim", -1)
        if indices.dim() < sample.input.dim():
            indices = indices.unsqueeze(dim)
        return [values, sample.input.detach().gather(dim, indices)]

    return reconstruct


def _topk(sample: Any, values: Tensor, indices: Tensor) -> list[Tensor]:
    if not values.dim():
        return [values, indices]
    dim = _argument(sample, 1, "dim", -1)
    repeats = indices.sort(dim).values.diff(dim=dim) == 0
    chosen = [values, sample.input.detach().gather(dim, indices)]
    if not _argument(sample, 3, "sorted", True):
        chosen = [x.sort(dim).values for x in chosen]
    return [*chosen, repeats]


def _svd(sample: Any, u: Tensor, s: Tensor, vh: Tensor) -> list[Tensor]:
    k = s.shape[-1]
    return [s, (u[..., :k] * s.unsqueeze(-2)) @ vh[..., :k, :], u.mH @ u, vh @ vh.mH]


def _eigh(sample: Any, w: Tensor, v: Tensor) -> list[Tensor]:
    return [w, (v * w.unsqueeze(-2)) @ v.mH, v.mH @ v]


def _eigvals(sample: Any, w: Tensor) -> list[Tensor]:
    # A slanted key separates conjugate pairs, whose real parts differ only by rounding.
    return [w.gather(-1, (w.real + 0.37 * w.imag).argsort(-1))]


def _eig(sample: Any, w: Tensor, v: Tensor) -> list[Tensor]:
    residual = sample.input.detach().to(v.dtype) @ v - v * w.unsqueeze(-2)
    return [*_eigvals(sample, w), residual, torch.linalg.vector_norm(v, dim=-2)]


def _qr(sample: Any, q: Tensor, r: Tensor) -> list[Tensor]:
    return [r.abs(), q @ r, q.mH @ q] if q.dim() > 1 else [r.abs()]


# Results that are not unique. Each function takes the sample and the results, on the CPU, and
# returns tensors that every correct result agrees on.
RECONSTRUCTION: dict[str, Callable[..., Sequence[Tensor]]] = {
    "kthvalue": _selected(1),
    "linalg.eig": _eig,
    "linalg.eigh": _eigh,
    "linalg.eigvals": _eigvals,
    "linalg.qr": _qr,
    "linalg.svd": _svd,
    "median": _selected(0),
    "mode": _selected(0),
    "nanmedian": _selected(0),
    "pca_lowrank": lambda sample, u, s, v: _svd(sample, u, s, v.mH)[:2],
    "qr": _qr,
    "svd": lambda sample, u, s, v: _svd(sample, u, s, v.mH),
    "svd_lowrank": lambda sample, u, s, v: _svd(sample, u, s, v.mH)[:2],
    "topk": _topk,
}

# What to differentiate, where OpInfo's own choice depends on which valid result was returned.
# Each function takes the results, on the device.
DIFFERENTIATED: dict[str, Callable[..., Any]] = {
    "pca_lowrank": lambda u, s, v: (u * s.unsqueeze(-2)) @ v.mH,
    "svd_lowrank": lambda u, s, v: (u * s.unsqueeze(-2)) @ v.mH,
}
