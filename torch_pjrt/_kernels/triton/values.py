"""TTIR's types as StableHLO's. Its integers have no sign, and are held as signed ones."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from torch_pjrt._base import _C
from torch_pjrt._kernels.triton.ttir import Variable

hlo = _C.hlo
DType, Value = hlo.DType, hlo.Value

DTYPES: dict[str, Any] = {
    "i1": DType.bool,
    "i8": DType.int8,
    "i16": DType.int16,
    "i32": DType.int32,
    "i64": DType.int64,
    "f8E4M3FN": DType.float8_e4m3fn,
    "f8E5M2": DType.float8_e5m2,
    "f8E4M3FNUZ": DType.float8_e4m3fnuz,
    "f8E5M2FNUZ": DType.float8_e5m2fnuz,
    "f16": DType.float16,
    "bf16": DType.bfloat16,
    "f32": DType.float32,
    "f64": DType.float64,
}
UNSIGNED = {1: DType.uint8, 2: DType.uint16, 4: DType.uint32, 8: DType.uint64}


def dtype_of(variable: Variable) -> Any:
    return DType.int64 if variable.type.is_pointer else DTYPES[variable.type.element]


def scalar(number: float, dtype: Any) -> Any:
    return hlo.constant(number, dtype, [])


def as_unsigned(x: Any) -> Any:
    unsigned = UNSIGNED[x.dtype.bytes]
    return x.to(unsigned) if x.dtype == DType.bool else hlo.bitcast(x, unsigned)


def as_signed(x: Any) -> Any:
    """As a signed number, a true i1 is -1."""
    return -x.to(DType.int8) if x.dtype == DType.bool else x


def integer_as(x: Any, dtype: Any) -> Any:
    """Keeps the low bits."""
    return (x & 1).ne(0) if dtype == DType.bool and x.dtype != dtype else x.to(dtype)


def whole_tile(x: Any, shape: Sequence[int]) -> Any:
    return hlo.broadcast_to(x, [x.dims[0], *shape])


def with_rank(x: Any, rank: int) -> Any:
    """Adds dimensions at the end, so that a value for each lane applies to its whole tile."""
    return hlo.reshape(x, x.dims + [1] * (rank - len(x.dims)))


def broadcast_together(values: Sequence[Any]) -> list[Any]:
    dims = [max(sizes) for sizes in zip(*(x.dims for x in values), strict=True)]
    return [hlo.broadcast_to(x, dims) for x in values]


def where(condition: Any, a: Any, b: Any) -> Any:
    return hlo.select(with_rank(condition, len(a.dims)), a, b)


def reduce_all(x: Any, identity: Any, combine: Callable[[Any, Any], Any]) -> Any:
    return hlo.reduce(x, identity, list(range(len(x.dims))), combine)


def any_true(x: Any) -> Any:
    return reduce_all(x, scalar(0, DType.bool), operator.or_)
