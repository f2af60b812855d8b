"""The functions of NVIDIA's libdevice that kernels call, by the names of their float64 forms."""

import functools
import math
import operator
import re
from collections.abc import Callable
from typing import Any

from torch_pjrt._kernels.triton.values import DType, as_unsigned, hlo

Function = Callable[..., Any]


def _unary(op: str) -> Function:
    return functools.partial(hlo.unary, op)


def _number(like: Any, number: float) -> Any:
    return hlo.constant(number, like.dtype, like.dims)


_abs, _exp = _unary("stablehlo.abs"), _unary("stablehlo.exponential")
_log, _sqrt = _unary("stablehlo.log"), _unary("stablehlo.sqrt")
_floor, _ceil = _unary("stablehlo.floor"), _unary("stablehlo.ceil")
_rint, _erfc = _unary("stablehlo.round_nearest_even"), _unary("chlo.erfc")
_sin, _cos = _unary("stablehlo.sine"), _unary("stablehlo.cosine")
_erfinv = _unary("chlo.erf_inv")


def _pow(x: Any, y: Any) -> Any:
    return hlo.binary("stablehlo.power", x, y.to(x.dtype))


def _exp2(x: Any) -> Any:
    # A whole power must be exact, since quantising kernels make their scales so.
    whole = _rint(x).maximum(-2048).minimum(2048)
    width, mantissa, bias = (
        (DType.int32, 23, 127) if x.dtype.bytes == 4 else (DType.int64, 52, 1023)
    )
    half = _floor(whole * 0.5)
    result = _exp((x - whole) * math.log(2))
    for part in (half, whole - half):
        exponent = (part.to(width) + bias).maximum(0).minimum(2 * bias + 1)
        result = result * hlo.bitcast(exponent << mantissa, x.dtype)
    return result


def _log2(x: Any) -> Any:
    near = _log(x) * (1 / math.log(2))
    return hlo.select(_exp2(_rint(near)).eq(x) & (_abs(near) < 2048), _rint(near), near)


def _trunc(x: Any) -> Any:
    return hlo.select(x < 0, _ceil(x), _floor(x))


def _signbit(x: Any) -> Any:
    return (as_unsigned(x) >> (8 * x.dtype.bytes - 1)).ne(0)


def _copysign(x: Any, sign: Any) -> Any:
    return hlo.select(_signbit(sign), -_abs(x), _abs(x))


def _round(x: Any) -> Any:
    whole = _trunc(x)
    return hlo.select(_abs(x - whole) >= 0.5, whole + _copysign(_number(x, 1), x), whole)


def _hypot(x: Any, y: Any) -> Any:
    large, small = _abs(x).maximum(_abs(y)), _abs(x).minimum(_abs(y))
    ratio = hlo.select(large.eq(small), _number(large, 1), small / large)
    return large * _sqrt(ratio * ratio + 1)


def _popcount(x: Any) -> Any:
    return hlo.unary("stablehlo.popcnt", x)


def high_product(a: Any, b: Any) -> Any:
    """The upper half of the product of two unsigned integers."""
    half = 4 * a.dtype.bytes
    low = (1 << half) - 1
    middle = (a >> half) * (b & low) + (((a & low) * (b & low)) >> half)
    other = (a & low) * (b >> half) + (middle & low)
    return (a >> half) * (b >> half) + (middle >> half) + (other >> half)


_CHLO = "acos acosh asin asinh atan atanh cosh lgamma sinh"
_ROUNDINGS = {"rn": _rint, "rz": _trunc, "rd": _floor, "ru": _ceil}
_NEAREST = {"add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv}

FUNCTIONS: dict[str, Function] = {
    **{name: _unary(f"chlo.{name}") for name in _CHLO.split()},
    **{name: _unary(f"stablehlo.{name}") for name in ("rsqrt", "tan", "tanh")},
    **{f"{kind}{name}_rn": f for kind in "fd" for name, f in _NEAREST.items()},
    **{
        f"{source}2{target}_{mode}": rounding
        for source in ("float", "double")
        for target in ("int", "ll")
        for mode, rounding in _ROUNDINGS.items()
    },
    **dict.fromkeys(("abs", "fabs", "llabs"), _abs),
    **dict.fromkeys(("sqrt", "fsqrt_rn", "dsqrt_rn"), _sqrt),
    **dict.fromkeys(("rint", "nearbyint", "llrint"), _rint),
    **dict.fromkeys(("round", "llround"), _round),
    **dict.fromkeys(("pow", "powi"), _pow),
    **dict.fromkeys(("ldexp", "scalbn"), lambda x, n: x * _exp2(n.to(x.dtype))),
    **dict.fromkeys(("fma", "fma_rn", "fmaf_rn"), lambda a, b, c: a * b + c),
    **dict.fromkeys(("frcp_rn", "drcp_rn"), lambda x: _number(x, 1) / x),
    **dict.fromkeys(("finite", "isfinited"), lambda x: _abs(x) < math.inf),
    **dict.fromkeys(("isinf", "isinfd"), lambda x: _abs(x).eq(math.inf)),
    **dict.fromkeys(("isnan", "isnand"), lambda x: x.ne(x)),
    **dict.fromkeys(("signbit", "signbitd"), _signbit),
    **dict.fromkeys(("popc", "popcll"), _popcount),
    **dict.fromkeys(("clz", "clzll"), _unary("stablehlo.count_leading_zeros")),
    **dict.fromkeys(("ffs", "ffsll"), lambda x: hlo.select(x.eq(0), 0, _popcount(x ^ (x - 1)))),
    **dict.fromkeys(("float_as_int", "float_as_uint"), lambda x: hlo.bitcast(x, DType.int32)),
    **dict.fromkeys(("int_as_float", "uint_as_float"), lambda x: hlo.bitcast(x, DType.float32)),
    **dict.fromkeys(("int2float_rn", "ll2float_rn", "double2float_rn"), lambda x: x),
    "atan2": functools.partial(hlo.binary, "stablehlo.atan2"),
    "cbrt": lambda x: _copysign(_pow(_abs(x), _number(x, 1 / 3)), x),
    "ceil": _ceil,
    "copysign": _copysign,
    "cos": _cos,
    "cospi": lambda x: _cos(x % 2 * math.pi),
    "erf": hlo.erf,
    "erfc": _erfc,
    "erfinv": _erfinv,
    "exp": _exp,
    "exp10": lambda x: _pow(_number(x, 10), x),
    "exp2": _exp2,
    "expm1": _unary("stablehlo.exponential_minus_one"),
    "fdim": lambda x, y: (x - y).maximum(0),
    "fdivide": operator.truediv,
    "floor": _floor,
    "fmod": operator.mod,
    "frsqrt_rn": _unary("stablehlo.rsqrt"),
    "hypot": _hypot,
    "log": _log,
    "log10": lambda x: _log(x) * (1 / math.log(10)),
    "log1p": _unary("stablehlo.log_plus_one"),
    "log2": _log2,
    "nextafter": functools.partial(hlo.binary, "chlo.next_after"),
    "normcdf": lambda x: _erfc(x * -math.sqrt(0.5)) * 0.5,
    "remainder": lambda x, y: x - _rint(x / y) * y,
    "saturate": lambda x: hlo.select(x > 0, x.minimum(1), 0),
    "sin": _sin,
    "sinpi": lambda x: _sin(x % 2 * math.pi),
    "trunc": _trunc,
}


def find(symbol: str) -> Function | None:
    name = re.sub("^__nv_(fast_)?", "", symbol)
    return FUNCTIONS.get(name) or FUNCTIONS.get(name.removesuffix("f"))
