"""torchao takes every device but the CPU for a GPU, and asks CUDA what the hardware can do."""

import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from torch_pjrt._base.patching import around, assign, assign_item
from torch_pjrt._substitutes import int4

VERSIONS = "~=0.18.0"


def _allow_float8_activations(quant_api: Any) -> None:
    # The check is of the machine, not of the weight, which may be quantised before it is moved.
    # Each configuration has already checked its granularities.
    assign(quant_api, "_check_hardware_support", lambda granularities: None)


def _multiply_int8_on_the_device(intmm: Any) -> None:
    # torchao reads each input for its repr, and multiplies sizes unfit for cuBLAS on the CPU.
    @around(intmm, "safe_int_mm")
    def _(original: Callable[..., Any], input: torch.Tensor, mat2: torch.Tensor) -> Any:
        return torch._int_mm(input, mat2) if input.device.type == "tpu" else original(input, mat2)


def _multiply_blocks_without_triton(float8_tensor: Any) -> None:
    @around(float8_tensor, "blockwise_fp8_gemm")
    def _(
        original: Callable[..., Any],
        a: torch.Tensor,
        a_s: torch.Tensor,
        b: torch.Tensor,
        b_s: torch.Tensor,
        block_size: int = 128,
    ) -> Any:
        if a.device.type != "tpu":
            return original(a, a_s, b, b_s, block_size)
        # The scales change along the summed dimension, so they go in before the product.
        rows = a.float().unflatten(1, (-1, block_size)) * a_s.reshape(len(a), -1, 1)
        tiles = b.float().reshape(len(b_s), block_size, -1, block_size) * b_s[:, None, :, None]
        return rows.reshape(a.shape).bfloat16() @ tiles.reshape(b.shape).bfloat16().T


def _supply_int4(module: Any) -> None:
    if module.int4_row_quantize_zp is None:
        assign(module, "int4_row_quantize_zp", int4.quantize)
        assign(module, "pack_int4", int4.pack)
    kind = module.Int4Tensor

    def multiply(theirs: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        x, weight, *rest = args
        if x.device.type != "tpu":
            return theirs(func, types, args, kwargs)
        if weight.act_pre_scale is not None:
            x = x * weight.act_pre_scale
        return func(x, int4.dequantize(weight, x.dtype), *rest, **kwargs)

    for table, op in (
        (kind._ATEN_OP_TABLE[kind], torch.ops.aten.linear.default),
        (kind._TORCH_FN_TABLE[kind], torch.nn.functional.linear),
        (kind._TORCH_FN_TABLE[kind], torch.bmm),
    ):
        assign_item(table, op, functools.partial(multiply, table[op]))


def _allow_tiled_int4(module: Any) -> None:
    @around(module.Int4TilePackedTo4dTensor, "from_hp")
    def _(original: Callable[..., Any], hp_tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if hp_tensor.device.type != "tpu":
            return original(hp_tensor, *args, **kwargs)
        with mock.patch.object(torch.cuda, "get_device_capability", lambda: (8, 0)):
            return original(hp_tensor, *args, **kwargs)


_INT4 = "torchao.quantization.quantize_.workflows.int4"

PATCHES = {
    f"{_INT4}.int4_tensor": _supply_int4,
    f"{_INT4}.int4_tile_packed_to_4d_tensor": _allow_tiled_int4,
    "torchao.quantization.quant_api": _allow_float8_activations,
    "torchao.kernel.intmm": _multiply_int8_on_the_device,
    "torchao.quantization.quantize_.workflows.float8.float8_tensor": (
        _multiply_blocks_without_triton
    ),
}
