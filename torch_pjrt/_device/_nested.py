"""Jagged attention, and the ops of strided nested tensors that cannot borrow the CPU's kernel."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_pjrt._base.imports import when_imported
from torch_pjrt._base.patching import around
from torch_pjrt._device._packed_attention import attend


def _is_packed(x: Any, like: Any) -> bool:
    """Whether it is [batch, heads, jagged, features], with no gaps between its sequences."""
    is_jagged = x.layout == torch.jagged and x.dim() == 4 and x._ragged_idx == 2
    return is_jagged and x.lengths() is None and x.size(0) == like.size(0)


def _causal_from_starts(
    run: Any, q: Tensor, k: Tensor, v: Tensor, query_starts: Tensor, key_starts: Tensor
) -> Tensor:
    """SDPA aligns the first query with the first key, but the packed kernel the last ones."""
    tokens = torch.arange(len(q), dtype=torch.int32, device=q.device)
    sequences = torch.searchsorted(query_starts[1:-1], tokens, right=True)
    own_keys = key_starts[sequences] + tokens - query_starts[sequences]
    square = (x[own_keys.clamp(max=len(k) - 1)] for x in (k, v))
    causal = run(q, *square, query_starts, query_starts, is_causal=True)[0]
    sees_all = own_keys >= key_starts[sequences + 1]
    return torch.where(sees_all[:, None, None], run(q, k, v, query_starts, key_starts)[0], causal)


def _attention(
    original: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    from torch.nested._internal import sdpa

    tensors = query, key, value
    fits = query.device.type == "tpu" and all(_is_packed(x, query) for x in tensors)
    if not fits or attn_mask is not None or not (enable_gqa or key.size(1) == query.size(1)):
        return original(*tensors, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    query, key, value, _ = sdpa._autocast(*tensors, None)
    sdpa._validate_sdpa_input(query, key, value, None, dropout_p, is_causal, scale)
    scale = 1 / math.sqrt(query.size(-1)) if scale is None else scale
    width = max(query.size(-1), value.size(-1))
    q, k, v = (
        F.pad(x.transpose(1, 2).values(), (0, width - x.size(-1))) for x in (query, key, value)
    )
    starts = query.offsets().int(), key.offsets().int()
    run = functools.partial(attend, dropout=dropout_p, scale=scale)
    if is_causal and query.size(2) != key.size(2):
        out = _causal_from_starts(run, q, k, v, *starts)
    else:
        out = run(q, k, v, *starts, is_causal=is_causal)[0]
    return torch.nested._internal.nested_tensor.nested_view_from_values_offsets(
        out[..., : value.size(-1)].contiguous(),
        query.offsets(),
        min_seqlen=query._maybe_min_seqlen,
        max_seqlen=query._maybe_max_seqlen,
    ).transpose(1, 2)


def _buffer(x: Tensor) -> Tensor:
    return x.contiguous().values()[: x.numel()]


def _nested(buffer: Tensor, sizes: Tensor) -> Tensor:
    strides, offsets = torch._nested_compute_contiguous_strides_offsets(sizes)
    return torch._nested_view_from_buffer(buffer.flatten(), sizes, strides, offsets)


def _layer_norm(x: Tensor, shape: list[int], *rest: Any) -> tuple[Tensor, ...]:
    sizes = x._nested_tensor_size()
    if sizes[:, -len(shape) :].tolist() != [list(shape)] * len(sizes):
        raise RuntimeError(
            f"layer_norm: each part of a nested tensor must end in {shape}, got {sizes.tolist()}"
        )
    out, *statistics = torch.native_layer_norm(_buffer(x).view(-1, *shape), shape, *rest)
    return _nested(out, sizes), *statistics


def _layer_norm_backward(grad: Tensor, x: Tensor, shape: list[int], *rest: Any) -> Any:
    rows = (_buffer(each).view(-1, *shape) for each in (grad, x))
    first, *others = torch.ops.aten.native_layer_norm_backward(*rows, shape, *rest)
    return None if first is None else _nested(first, x._nested_tensor_size()), *others


def _rows_of_elements(x: Tensor) -> tuple[Tensor, int]:
    """For each element, which run along the last dimension it is in. Then how many there are."""
    sizes = x._nested_tensor_size()
    lengths = sizes[:, -1].repeat_interleave(sizes[:, :-1].prod(1))
    return torch.repeat_interleave(lengths.to(x.device), output_size=x.numel()), len(lengths)


def _sum(x: Tensor, dims: Any, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    if not keepdim or list(dims or ()) not in ([-1], [x.dim() - 1]):
        raise RuntimeError(
            "sum: a nested tensor is summed along its last dimension alone, with keepdim=True, "
            f"got dim={dims} and keepdim={keepdim}"
        )
    values, sizes = _buffer(x).to(dtype or x.dtype), x._nested_tensor_size().clone()
    rows, count = _rows_of_elements(x)
    sizes[:, -1] = 1
    return _nested(values.new_zeros(count).index_add_(0, rows, values), sizes)


def _sum_backward(grad: Tensor, x: Tensor, *_: Any) -> Tensor:
    return _nested(_buffer(grad)[_rows_of_elements(x)[0]], x._nested_tensor_size())


@functools.cache
def register() -> torch.library.Library:
    """The kernels last as long as the result, which the cache keeps."""
    when_imported(
        "torch.nested._internal.ops",
        lambda ops: around(ops, "jagged_scaled_dot_product_attention")(_attention),
    )
    library = torch.library.Library("aten", "IMPL", "NestedTensorPrivateUse1")
    library.impl("native_layer_norm", _layer_norm)
    library.impl("native_layer_norm_backward", _layer_norm_backward)
    library.impl("sum.dim_IntList", _sum)
    library.impl("_nested_sum_backward", _sum_backward)
    return library
