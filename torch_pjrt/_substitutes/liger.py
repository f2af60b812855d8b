"""Liger's commonest ops as plain ones, which XLA fuses. Its others run from their Triton code.

Each takes the arguments of Liger's `Function.apply`, of which some only tune the kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# The most logits that the fused linear loss holds at once.
_MAX_LOGITS = 1 << 27


def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0, mode: Any = "llama", *_: Any
) -> Tensor:
    if mode not in ("llama", "gemma", "none", 0, 1, -1):
        raise ValueError(f'rms_norm: casting_mode is "llama", "gemma" or "none", got {mode!r}')
    normed = F.rms_norm(x.float(), x.shape[-1:], None, eps)
    if weight is None:
        return normed.to(x.dtype)
    if mode not in ("gemma", 1):
        normed = normed.to(x.dtype)
    return (normed * (weight.float() + offset)).to(x.dtype)


def fused_add_rms_norm(x: Tensor, residual: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    total = (x + residual).to(x.dtype)
    return rms_norm(total, *args), total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), eps).to(x.dtype)


def swiglu(a: Tensor, b: Tensor, gate_multiplier: float = 1, down_multiplier: float = 1) -> Tensor:
    product = F.silu(a if gate_multiplier == 1 else a * gate_multiplier) * b
    return product if down_multiplier == 1 else product * down_multiplier


def geglu(a: Tensor, b: Tensor) -> Tensor:
    return F.gelu(a, approximate="tanh") * b


def rope(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: Any = None,
    unsqueeze_dim: int = 1,
    rotary_dim: int | None = None,
) -> tuple[Tensor, ...]:
    """The tensors are [batch, heads, length, features], whatever `unsqueeze_dim` says."""
    width = rotary_dim or q.size(-1)
    cos, sin = (x.reshape(-1, 1, q.size(2), x.size(-1))[..., : width // 2] for x in (cos, sin))

    def turned(x: Tensor) -> Tensor:
        a, b = x[..., :width].chunk(2, -1)
        rest = [x[..., width:]] if width < x.size(-1) else []
        return torch.cat([a * cos - b * sin, b * cos + a * sin, *rest], -1).to(x.dtype)

    return turned(q), turned(k)


class _Loss:
    """Cross-entropy, in two parts so that the logits can come a few rows at a time."""

    def __init__(self, *options: Any) -> None:
        self.weight, self.ignored, self.z_scale, self.smoothing, self.reduction, self.cap = options
        if self.reduction not in ("mean", "sum", "none"):
            raise ValueError(f'reduction is "mean", "sum" or "none", got {self.reduction!r}')

    def rows(self, logits: Tensor, target: Tensor, scales: bool, predicts: bool) -> list[Tensor]:
        """For each row: the loss, the z-loss and the predicted token."""
        logits = logits.float()
        if self.cap is not None:
            logits = self.cap * torch.tanh(logits / self.cap)
        options = {"ignore_index": self.ignored, "reduction": "none"}
        weight = None if self.weight is None else self.weight.float()
        loss = F.cross_entropy(logits, target, weight, label_smoothing=self.smoothing, **options)
        z_loss = torch.zeros_like(loss)
        if self.z_scale:
            z_loss = self.z_scale * logits.logsumexp(-1).square() * (target != self.ignored)
        if scales:
            chance = F.cross_entropy(logits.detach(), target, **options).neg().exp()
            loss, z_loss = loss * chance, z_loss * chance
        return [loss, z_loss, logits.argmax(-1) if predicts else target]

    def reduced(self, rows: list[Tensor], target: Tensor, wanted: list[bool]) -> list[Any]:
        """The loss, and those of the z-loss, the accuracy and the predictions that are wanted."""
        (loss, z_loss, predicted), counted = rows, target != self.ignored
        count, hits = counted.sum().clamp(min=1), ((predicted == target) & counted).float()
        if self.reduction != "none":
            loss, z_loss, hits = loss.sum(), z_loss.sum(), hits.sum() / count
        if self.reduction == "mean":
            total = count
            if self.weight is not None:
                total = (self.weight[target * counted] * counted).sum()
                total = torch.where(counted.any(), total, 1)
            loss, z_loss = loss / total, z_loss / count
        others = z_loss.detach(), hits, torch.where(counted, predicted, -1)
        return [
            loss + z_loss,
            *(x if wants else None for x, wants in zip(others, wanted, strict=True)),
        ]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    loss_dtype: torch.dtype | None = None,
    in_place: bool = False,
) -> tuple[Any, ...]:
    loss = _Loss(weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap)
    wanted = [return_z_loss, return_token_accuracy, return_predicted_tokens]
    made = loss.reduced(loss.rows(logits, target, False, any(wanted[1:])), target, wanted)
    return *(x if x is None else x.to(loss_dtype or logits.dtype) for x in made[:2]), *made[2:]


def fused_linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ce_weight: Tensor | None = None,
    ignore_index: int = -100,
    lse_square_scale: float = 0.0,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    softcap: float | None = None,
    return_z_loss: bool = False,
    accum_dtype: torch.dtype | None = None,
    use_token_scaling: bool = False,
    return_token_accuracy: bool = False,
    return_predicted_tokens: bool = False,
    *_: Any,
) -> tuple[Any, ...]:
    loss = _Loss(ce_weight, ignore_index, lse_square_scale, label_smoothing, reduction, softcap)
    wanted = [return_z_loss, return_token_accuracy, return_predicted_tokens]

    def rows(x: Tensor, target: Tensor) -> list[Tensor]:
        return loss.rows(F.linear(x, weight, bias), target, use_token_scaling, any(wanted[1:]))

    most = 1 << max((_MAX_LOGITS // len(weight)).bit_length() - 1, 0)
    if len(x) <= most:
        return tuple(loss.reduced(rows(x, target), target, wanted))
    pieces = zip(x.split(most), target.split(most), strict=True)
    parts = [checkpoint(rows, *piece, use_reentrant=False) for piece in pieces]
    return tuple(loss.reduced([*map(torch.cat, zip(*parts, strict=True))], target, wanted))


# By the name that Liger's dispatcher has for each, with that of its class.
OPS: dict[str, tuple[str, Callable[..., Any]]] = {
    "cross_entropy": ("LigerCrossEntropyFunction", cross_entropy),
    "fused_add_rms_norm": ("LigerFusedAddRMSNormFunction", fused_add_rms_norm),
    "fused_linear_cross_entropy": (
        "LigerFusedLinearCrossEntropyFunction",
        fused_linear_cross_entropy,
    ),
    "geglu": ("LigerGELUMulFunction", geglu),
    "layer_norm": ("LigerLayerNormFunction", layer_norm),
    "rms_norm": ("LigerRMSNormFunction", rms_norm),
    "rope": ("LigerRopeFunction", rope),
    "swiglu": ("LigerSiLUMulFunction", swiglu),
}

# Liger takes a vendor's classes from the names that its module exports.
__all__ = [name for name, _ in OPS.values()]
for _name, _function in OPS.values():
    globals()[_name] = type(_name, (), {"apply": staticmethod(_function)})
