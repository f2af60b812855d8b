"""4-bit and 8-bit weights."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._base import _C

hlo = _C.hlo


@functools.cache
def _levels(kind: str) -> list[float]:
    from bitsandbytes.functional import get_4bit_type

    with torch.utils._python_dispatch._disable_current_modes():
        return list(get_4bit_type(kind, device="cpu").tolist())


def _look_up(codes: Any, levels: list[float]) -> Any:
    """By a tree of selects, which fuses and is far faster on a TPU than a gather."""
    values = [hlo.constant(level, hlo.DType.float32, []) for level in levels]
    for bit in (1, 2, 4, 8):
        is_set = (codes & bit).ne(0)
        values = [hlo.select(is_set, b, a) for a, b in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def _scaled(flat: Any, scales: Any, block: int, dims: list[int], dtype: Any) -> Any:
    count = math.prod(dims)
    blocks = -(-count // block)
    if math.prod(scales.dims) < blocks or flat.dims[0] < count:
        raise ValueError(
            f"bitsandbytes: shape {dims} in blocks of {block} needs {count} codes and {blocks} "
            f"scales, got {flat.dims[0]} and {math.prod(scales.dims)}"
        )
    scales = hlo.slice(hlo.reshape(scales, [-1, 1]), 0, 0, blocks, 1).to(hlo.DType.float32)
    spread = hlo.reshape(hlo.broadcast_to(scales, [blocks, block]), [-1])
    product = hlo.slice(flat, 0, 0, count, 1) * hlo.slice(spread, 0, 0, count, 1)
    return hlo.reshape(product, dims).to(dtype)


def _dequantize_4bit(call: Any) -> list[Any]:
    packed, scales, block, kind, shape, dtype = call.args
    pairs = hlo.reshape(hlo.bitcast(packed.value(), hlo.DType.uint8), [-1, 1])
    codes = hlo.reshape(hlo.concatenate([pairs >> 4, pairs & 15], 1), [-1])
    values = _look_up(codes, _levels(kind.string()))
    return [_scaled(values, scales.value(), block.integer(), shape.integers(), dtype.dtype())]


def _dequantize_blockwise(call: Any) -> list[Any]:
    codes, scales, levels, block, dtype = call.args
    flat = hlo.gather(levels.to(hlo.DType.float32), [0], [hlo.reshape(codes.value(), [-1])])
    return [_scaled(flat, scales.value(), block.integer(), codes.value().dims, dtype.dtype())]


def _gemv_4bit(
    x: Tensor, packed: Tensor, shape: Any, scales: Tensor, code: Tensor, block: int
) -> Any:
    """It is given the levels and not their name, and `code` is on the device."""
    pairs = packed.view(torch.uint8).flatten()
    codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: math.prod(shape)].view(shape)
    weight = torch.ops.bitsandbytes.dequantize_blockwise(codes, scales, code, block, x.dtype)
    return torch.nn.functional.linear(x, weight)


def _int8_product(a: Tensor, b: Tensor) -> Tensor:
    return torch._int_mm(a.reshape(-1, a.size(-1)), b.t()).view(*a.shape[:-1], len(b))


def _quantize_rows(x: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    """The columns with outliers are left out of the product, and their number is read."""
    rows, columns = x.reshape(-1, x.size(-1)), None
    if threshold > 0:
        is_outlier = rows.abs() >= threshold
        has_outlier = is_outlier.any(0)
        rows, columns = rows.masked_fill(is_outlier, 0), has_outlier.nonzero()[:, 0]
    largest = rows.abs().amax(1).float()
    codes = (rows * (127 / largest[:, None])).round().nan_to_num(0).to(torch.int8)
    if threshold > 0:
        codes = codes.masked_fill(has_outlier, 0)
    return codes.view(x.shape), largest, columns


def _into(op: Any, *args: Any) -> None:
    args[-1].copy_(op(*args[:-1]).view_as(args[-1]))


def register() -> None:
    hlo.register_lowering("bitsandbytes::dequantize_4bit", "", _dequantize_4bit)
    hlo.register_lowering("bitsandbytes::dequantize_blockwise", "", _dequantize_blockwise)
    kernels: dict[str, Any] = {
        "gemv_4bit": _gemv_4bit,
        "int8_linear_matmul": _int8_product,
        "int8_vectorwise_quant": _quantize_rows,
    }
    for name in ("dequantize_4bit", "dequantize_blockwise", "gemv_4bit", "int8_linear_matmul"):
        op = getattr(torch.ops.bitsandbytes, name).default
        kernels[f"{name}.out"] = functools.partial(_into, op)
    for name, kernel in kernels.items():
        torch.library.register_kernel(f"bitsandbytes::{name}", "tpu", kernel)
