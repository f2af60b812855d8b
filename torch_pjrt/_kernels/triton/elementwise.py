"""The ops of the `arith` and `math` dialects, and Triton's own elementwise ones."""

import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from torch_pjrt._kernels.triton import libdevice
from torch_pjrt._kernels.triton.ttir import Op, UntranslatableError
from torch_pjrt._kernels.triton.values import (
    DTYPES,
    UNSIGNED,
    DType,
    Value,
    as_signed,
    as_unsigned,
    hlo,
    integer_as,
    scalar,
    where,
)

Function = Callable[..., Any]


def _on_integers(read: Function, function: Function) -> Function:
    return lambda *xs: integer_as(function(*map(read, xs)), xs[0].dtype)


_signed = functools.partial(_on_integers, as_signed)
_unsigned = functools.partial(_on_integers, as_unsigned)


def _in_float32(function: Function) -> Function:
    def widened(*xs: Any) -> Any:
        wide = [x.to(DType.float32) if x.dtype.bytes < 4 else x for x in xs]
        return function(*wide).to(xs[0].dtype)

    return widened


def _ignoring_nan(function: Function) -> Function:
    return lambda a, b: hlo.select(a.ne(a), b, hlo.select(b.ne(b), a, function(a, b)))


_ORDERS = (operator.lt, operator.le, operator.gt, operator.ge)
_MATH = "ceil cos erf exp exp2 floor fma log log2 rsqrt sin sqrt tanh"

# These need nothing but their operands.
FUNCTIONS: dict[str, Function] = {
    "arith.addi": _signed(operator.add),
    "arith.subi": _signed(operator.sub),
    "arith.muli": _signed(operator.mul),
    "arith.divsi": _signed(operator.truediv),
    "arith.remsi": _signed(operator.mod),
    "arith.shli": _signed(operator.lshift),
    "arith.shrsi": _signed(operator.rshift),
    "arith.maxsi": _signed(Value.maximum),
    "arith.minsi": _signed(Value.minimum),
    "math.absi": _signed(libdevice.FUNCTIONS["abs"]),
    "arith.divui": _unsigned(operator.truediv),
    "arith.remui": _unsigned(operator.mod),
    "arith.shrui": _unsigned(operator.rshift),
    "arith.maxui": _unsigned(Value.maximum),
    "arith.minui": _unsigned(Value.minimum),
    "tt.mulhiui": _unsigned(libdevice.high_product),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.select": where,
    "arith.addf": _in_float32(operator.add),
    "arith.subf": _in_float32(operator.sub),
    "arith.mulf": _in_float32(operator.mul),
    "arith.divf": _in_float32(operator.truediv),
    "arith.remf": _in_float32(operator.mod),
    "arith.negf": _in_float32(operator.neg),
    "arith.maximumf": _in_float32(Value.maximum),
    "arith.minimumf": _in_float32(Value.minimum),
    "arith.maxnumf": _in_float32(_ignoring_nan(Value.maximum)),
    "arith.minnumf": _in_float32(_ignoring_nan(Value.minimum)),
    "tt.precise_divf": operator.truediv,
    "tt.approx_divf": operator.truediv,
    "tt.precise_sqrt": libdevice.FUNCTIONS["sqrt"],
    "math.absf": _in_float32(libdevice.FUNCTIONS["abs"]),
    **{f"math.{name}": _in_float32(libdevice.FUNCTIONS[name]) for name in _MATH.split()},
}

# These also get the result's dtype.
CONVERSIONS: dict[str, Function] = {
    "arith.extsi": lambda x, dtype: as_signed(x).to(dtype),
    "arith.extui": lambda x, dtype: as_unsigned(x).to(dtype),
    "arith.trunci": integer_as,
    "arith.extf": Value.to,
    "arith.truncf": Value.to,
    "arith.sitofp": lambda x, dtype: as_signed(x).to(dtype),
    "arith.uitofp": lambda x, dtype: as_unsigned(x).to(dtype),
    "arith.fptosi": Value.to,
    "arith.fptoui": lambda x, dtype: x.to(UNSIGNED[dtype.bytes]).to(dtype),
    "arith.bitcast": hlo.bitcast,
    "tt.bitcast": hlo.bitcast,
    "tt.ptr_to_int": Value.to,
    "tt.int_to_ptr": Value.to,
}


def constant(op: Op) -> Any:
    shape, element, _ = op.results[0].type
    dtype = DTYPES[element]
    literals = re.findall(r"[\w.+-]+", op.properties["value"].split(" : ")[0].removeprefix("dense"))
    numbers = [_literal(text, dtype) for text in literals]
    if len(numbers) == 1:
        return hlo.reshape(numbers[0], [1] * (1 + len(shape)))
    if len(numbers) != math.prod(shape):
        raise UntranslatableError(op, "this constant")
    return hlo.reshape(hlo.concatenate([hlo.reshape(x, [1]) for x in numbers], 0), [1, *shape])


def _literal(text: str, dtype: Any) -> Any:
    if text in ("true", "false"):
        return scalar(int(text == "true"), dtype)
    if not dtype.is_float:
        return scalar(int(text), dtype)
    if not text.startswith("0x"):
        return scalar(float(text), dtype)
    bits = int(text, 16)
    return hlo.bitcast(scalar(bits - (bits >> 63 << 64), UNSIGNED[dtype.bytes]), dtype)


def _compare_integers(op: Op, a: Any, b: Any) -> Any:
    predicate = op.integer("predicate")
    read = as_unsigned if predicate >= 6 else as_signed
    return (Value.eq, Value.ne, *_ORDERS, *_ORDERS)[predicate](read(a), read(b))


def _compare_floats(op: Op, a: Any, b: Any) -> Any:
    if a.dtype.bytes == 1:
        a, b = a.to(DType.float32), b.to(DType.float32)
    # Predicates 0 to 7 are false for a NaN. Each of the rest is the negation of one of those.
    predicate = op.integer("predicate")
    ordered: tuple[Function, ...] = (
        lambda a, _: a < a,
        Value.eq,
        operator.gt,
        operator.ge,
        operator.lt,
        operator.le,
        lambda a, b: (a < b) | (a > b),
        lambda a, b: a.eq(a) & b.eq(b),
    )
    if predicate < 8:
        return ordered[predicate](a, b)
    return ~ordered[(6, 5, 4, 3, 2, 1, 7, 0)[predicate - 8]](a, b)


def _clamp(op: Op, x: Any, low: Any, high: Any) -> Any:
    kind = "imumf" if op.integer("propagateNan") else "numf"
    return FUNCTIONS[f"arith.min{kind}"](FUNCTIONS[f"arith.max{kind}"](x, low), high)


_LARGEST_FLOAT8 = {"f8E4M3FN": 448, "f8E4M3FNUZ": 240, "f8E5M2": 57344, "f8E5M2FNUZ": 57344}


def _convert_float(op: Op, x: Any) -> Any:
    element = op.results[0].type.element
    x = x if x.dtype.bytes >= 4 else x.to(DType.float32)
    if largest := _LARGEST_FLOAT8.get(element):  # A GPU saturates.
        x = x.maximum(-largest).minimum(largest)
    nearest = x.to(DTYPES[element])
    if "rounding" not in op.properties or op.integer("rounding") != 0:
        return nearest
    magnitude, bits = libdevice.FUNCTIONS["abs"], as_unsigned(nearest)
    went_up = magnitude(nearest.to(x.dtype)) > magnitude(x)
    return hlo.bitcast(hlo.select(went_up, bits - 1, bits), nearest.dtype)


def _call_library(op: Op, *xs: Any) -> Any:
    symbol = op.properties["symbol"]
    function = libdevice.find(symbol)
    if function is None:
        raise UntranslatableError(op, f"the external function {symbol}")
    return function(*xs).to(DTYPES[op.results[0].type.element])


def _add_to_pointer(op: Op, pointer: Any, offset: Any) -> Any:
    return pointer + as_signed(offset).to(pointer.dtype) * DTYPES[op.results[0].type.element].bytes


# These also get the op.
WITH_PROPERTIES: dict[str, Function] = {
    "arith.constant": constant,
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    "tt.addptr": _add_to_pointer,
    "tt.clampf": _clamp,
    "tt.fp_to_fp": _convert_float,
    "tt.extern_elementwise": _call_library,
}
