"""What torchao's default int4 layout takes from MSLK, whose kernels are for NVIDIA's GPUs.

A byte holds two signed codes, the even column's in its low half. Scales and zeros are
[groups, rows].
"""

from typing import Any

import torch
from torch import Tensor


def quantize(weight: Tensor, group_size: int) -> tuple[Tensor, Tensor, Tensor]:
    groups = weight.float().unflatten(1, (-1, group_size))
    low, high = groups.aminmax(dim=2, keepdim=True)
    scales = (high - low).clamp(min=1e-6) / 15
    codes = ((groups - low) / scales).round().clamp(0, 15) - 8
    scales, zeros = (x[..., 0].t().contiguous() for x in (scales, low + 8 * scales))
    return codes.flatten(1).to(torch.int8), scales, zeros


def pack(codes: Tensor) -> Tensor:
    return (codes[:, 1::2] << 4) | (codes[:, ::2] & 15)


def dequantize(weight: Any, dtype: torch.dtype) -> Tensor:
    codes = torch.stack([(weight.qdata << 4) >> 4, weight.qdata >> 4], -1)
    groups = codes.view(*weight.shape[:-1], weight.scale.size(-2), -1)
    scales, zeros = (x.mT[..., None].float() for x in (weight.scale, weight.zero_point))
    return (groups * scales + zeros).flatten(-2).to(dtype)
