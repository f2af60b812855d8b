"""The optimizers' steps, with states in float32 or in 8 bits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

_BLOCK = 256
# These take their weight decay through the gradient.
_COUPLED = ("momentum", "lars", "rmsprop", "adagrad")


class _Settings(NamedTuple):
    name: str
    beta1: float
    beta2: float
    beta3: float
    alpha: float
    eps: float
    step: int
    lr: float
    weight_decay: float
    gradient_scale: float


def _average(old: Tensor, new: Tensor, beta: float) -> Tensor:
    return old * beta + new * (1 - beta)


def _direction(s: _Settings, grad: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """What the learning rate multiplies, and the next states."""
    first = states[0]
    if s.name in ("adam", "lamb", "ademamix"):
        squares = _average(states[-1], grad * grad, s.beta2)
        root = squares.sqrt() / math.sqrt(1 - s.beta2**s.step) + s.eps
        mean = _average(first, grad, s.beta1)
        corrected = mean / (1 - s.beta1**s.step)
        if s.name != "ademamix":
            return corrected / root, [mean, squares]
        slow = _average(states[1], grad, s.beta3)
        return (corrected + s.alpha * slow) / root, [mean, slow, squares]
    if s.name in ("momentum", "lars"):
        velocity = first * (s.beta1 if s.step > 1 else 0.0) + grad
        return velocity, [velocity]
    if s.name == "lion":
        return _average(first, grad, s.beta1).sign(), [_average(first, grad, s.beta2)]
    if s.name not in ("rmsprop", "adagrad"):
        raise ValueError(f"bitsandbytes: there is no optimizer named {s.name!r}")
    squares = first + grad * grad if s.name == "adagrad" else _average(first, grad * grad, s.beta1)
    return grad / (squares.sqrt() + s.eps), [squares]


def _step(
    s: _Settings, grad: Tensor, weight: Tensor, states: list[Tensor], longest: float | None = None
) -> tuple[Tensor, list[Tensor]]:
    """Updates the weight by at most `longest`. Returns the direction and the next states."""
    grad, old = grad.float() * s.gradient_scale, weight.float()
    if s.name in _COUPLED:
        grad = grad + old * s.weight_decay
    else:
        old = old * (1 - s.lr * s.weight_decay)
    direction, states = _direction(s, grad, states)
    change = direction * s.lr
    if longest is not None:
        norm = torch.linalg.vector_norm(direction)
        change = change * torch.where(norm > longest, longest / norm, 1)
    weight.copy_(old - change)
    return direction, states


def _each(name: str, first: Any, second: Any) -> list[Any]:
    """AdEMAMix stacks its two means."""
    return [*(first if name == "ademamix" else [first]), *([] if second is None else [second])]


def _refuse_skipping(skip_zeros: bool) -> None:
    if skip_zeros:
        raise NotImplementedError("bitsandbytes: skip_zeros=True is only for CUDA")


def _update_32bit(
    name: str, grad: Tensor, weight: Tensor, first: Tensor, second: Any, norm: Any, *numbers: Any
) -> None:
    most, weight_norm, beta1, beta2, beta3, alpha, eps, decay, step, lr, scale, *skips = numbers
    _refuse_skipping(any(skips))
    settings = _Settings(name, beta1, beta2, beta3, alpha, eps, step, lr, decay, scale)
    longest = most * weight_norm + (eps if second is None else 0) if most > 0 else None
    states = _each(name, first, second)
    direction, made = _step(settings, grad, weight, states, longest)
    if most > 0:
        norm.copy_(direction.square().sum())
    for state, new in zip(states, made, strict=True):
        state.copy_(new)


def _update_8bit(
    name: str, grad: Tensor, weight: Tensor, first: Tensor, second: Any, *rest: Any
) -> None:
    *numbers, signed, unsigned, first_scales, second_scales, decay, scale = rest[:13]
    _refuse_skipping(any(rest[13:]))
    codes, scales = _each(name, first, second), _each(name, first_scales, second_scales)
    levels = [signed] * len(codes) if second is None else [*[signed] * (len(codes) - 1), unsigned]
    stored, ops = list(zip(codes, scales, levels, strict=True)), torch.ops.bitsandbytes
    states = [ops.dequantize_blockwise.default(*each, _BLOCK, torch.float32) for each in stored]
    _, made = _step(_Settings._make([name, *numbers, decay, scale]), grad, weight, states)
    for (own_codes, own_scales, own_levels), new in zip(stored, made, strict=True):
        new_codes, new_scales = ops.quantize_blockwise.default(new, own_levels, _BLOCK)
        own_codes.copy_(new_codes)
        own_scales.copy_(new_scales)


def register() -> None:
    for name, kernel in (("32bit", _update_32bit), ("8bit_blockwise", _update_8bit)):
        torch.library.register_kernel(f"bitsandbytes::optimizer_update_{name}", "tpu", kernel)
