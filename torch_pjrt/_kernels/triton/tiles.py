"""The ops that move or combine the elements of a tile."""

import math
import operator
from collections.abc import Callable
from typing import Any

from torch_pjrt._kernels.triton.elementwise import FUNCTIONS
from torch_pjrt._kernels.triton.ttir import Op
from torch_pjrt._kernels.triton.values import (
    DType,
    broadcast_together,
    hlo,
    scalar,
    whole_tile,
    with_rank,
)

# Runs an op's region on tensors of any one shape.
Combine = Callable[[list[Any]], list[Any]]


def _whole_operands(op: Op, xs: tuple[Any, ...]) -> list[Any]:
    lanes = max(x.dims[0] for x in xs)
    return [
        hlo.broadcast_to(x, [lanes, *v.type.shape]) for x, v in zip(xs, op.operands, strict=True)
    ]


def _range(op: Op) -> Any:
    start = op.integer("start")
    return hlo.iota(DType.int32, [1, op.integer("end") - start], 1) + start


def _expand(op: Op, x: Any) -> Any:
    place = 1 + op.integer("axis")
    return hlo.reshape(x, [*x.dims[:place], 1, *x.dims[place:]])


def _reshape(op: Op, x: Any) -> Any:
    whole = whole_tile(x, op.operands[0].type.shape)
    return hlo.reshape(whole, [x.dims[0], *op.results[0].type.shape])


def _join(op: Op, *xs: Any) -> Any:
    rank = len(xs[0].dims)
    return hlo.concatenate([with_rank(x, rank + 1) for x in _whole_operands(op, xs)], rank)


def _split(op: Op, x: Any) -> list[Any]:
    x = whole_tile(x, op.operands[0].type.shape)
    return [hlo.reshape(hlo.slice(x, -1, i, i + 1, 1), x.dims[:-1]) for i in range(2)]


def _dot(op: Op, a: Any, b: Any, total: Any) -> Any:
    a, b, _ = _whole_operands(op, (a, b, total))
    if not a.dtype.is_float:
        a, b = a.to(total.dtype), b.to(total.dtype)
    elif a.dtype.bytes == 1:
        a, b = a.to(DType.bfloat16), b.to(DType.bfloat16)
    product = hlo.matmul(a, b)
    return (product + total.to(product.dtype)).to(total.dtype)


def _histogram(op: Op, *xs: Any) -> Any:
    x, *masks = _whole_operands(op, xs)
    counts = hlo.constant(0, DType.int32, [x.dims[0], *op.results[0].type.shape])
    bins = hlo.select(masks[0], x, -1) if masks else x
    lanes = hlo.iota(DType.int32, x.dims, 0)
    return hlo.scatter(counts, [0, 1], [lanes, bins], scalar(1, DType.int32), operator.add)


def _gather(op: Op, *xs: Any) -> Any:
    x, index = _whole_operands(op, xs)
    return hlo.take_along(x, 1 + op.integer("axis"), index)


OPS: dict[str, Callable[..., Any]] = {
    "tt.make_range": _range,
    "tt.splat": lambda op, x: with_rank(x, 1 + len(op.results[0].type.shape)),
    "tt.unsplat": lambda op, x: hlo.reshape(x, x.dims[:1]),
    "tt.broadcast": lambda op, x: x,
    "tt.expand_dims": _expand,
    "tt.reshape": _reshape,
    "tt.trans": lambda op, x: hlo.transpose(x, [0, *(1 + d for d in op.integers("order"))]),
    "tt.cat": lambda op, *xs: hlo.concatenate(_whole_operands(op, xs), 1),
    "tt.join": _join,
    "tt.split": _split,
    "tt.dot": _dot,
    "tt.histogram": _histogram,
    "tt.gather": _gather,
}

_IDENTITIES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("addf", "addi", "ori", "xori", "maxui"), lambda dtype: scalar(0, dtype)),
    **dict.fromkeys(("mulf", "muli"), lambda dtype: scalar(1, dtype)),
    **dict.fromkeys(("maxnumf", "minnumf"), lambda dtype: scalar(math.nan, dtype)),
    **dict.fromkeys(("maximumf", "maxsi"), hlo.lowest),
    **dict.fromkeys(("minimumf", "minsi"), hlo.highest),
}


def _reduce_by_one_op(op: Op, x: Any, axis: int) -> Any:
    """None unless the region is one op whose identity is known, as XLA's reduction needs."""
    block = op.regions[0][0]
    step = block.ops[0]
    identity = _IDENTITIES.get(step.name.removeprefix("arith."))
    if len(block.ops) != 2 or set(step.operands) != set(block.arguments) or identity is None:
        return None
    if x.dtype == DType.bool:
        return None
    wide = x.to(DType.float32) if x.dtype.is_float and x.dtype.bytes < 4 else x
    return hlo.reduce(wide, identity(wide.dtype), [axis], FUNCTIONS[step.name]).to(x.dtype)


def reduce(op: Op, combine: Combine, *operands: Any) -> list[Any]:
    axis, xs = 1 + op.integer("axis"), _whole_operands(op, operands)
    if len(xs) == 1 and (reduced := _reduce_by_one_op(op, xs[0], axis)) is not None:
        return [reduced]
    # A tile's sizes are powers of two. Pairing neighbours keeps the order of the elements.
    while (size := xs[0].dims[axis]) > 1:
        xs = combine([hlo.slice(x, axis, start, size, 2) for start in (0, 1) for x in xs])
    return [hlo.reshape(x, x.dims[:axis] + x.dims[axis + 1 :]) for x in xs]


def scan(op: Op, combine: Combine, *operands: Any) -> list[Any]:
    axis, xs = 1 + op.integer("axis"), _whole_operands(op, operands)
    flipped = [axis] if op.properties["reverse"] == "true" else []
    xs = _scan([hlo.reverse(x, flipped) for x in xs], axis, combine)
    return [hlo.reverse(x, flipped) for x in xs]


def _scan(xs: list[Any], axis: int, combine: Combine) -> list[Any]:
    """Scans the totals of pairs, and fills in the elements between them."""
    size = xs[0].dims[axis]
    if size == 1:
        return xs
    evens, odds = ([hlo.slice(x, axis, start, size, 2) for x in xs] for start in (0, 1))
    odds = _scan(combine(evens + odds), axis, combine)
    if (half := size // 2) > 1:
        before = [hlo.slice(x, axis, 0, half - 1, 1) for x in odds]
        later = combine(before + [hlo.slice(x, axis, 1, half, 1) for x in evens])
        firsts = [hlo.slice(x, axis, 0, 1, 1) for x in evens]
        evens = [hlo.concatenate(pair, axis) for pair in zip(firsts, later, strict=True)]
    column = [*evens[0].dims[: axis + 1], 1, *evens[0].dims[axis + 1 :]]
    pairs = ([hlo.reshape(x, column) for x in pair] for pair in zip(evens, odds, strict=True))
    return [hlo.reshape(hlo.concatenate(pair, axis + 1), xs[0].dims) for pair in pairs]


def map_elements(op: Op, combine: Combine, *operands: Any) -> list[Any]:
    """The region takes `pack` neighbours of each operand, and gives as many of each result."""
    pack, xs = op.integer("pack"), broadcast_together(_whole_operands(op, operands))
    rows = [hlo.reshape(x, [-1, pack]) for x in xs]
    made = combine([hlo.slice(x, 1, i, i + 1, 1) for x in rows for i in range(pack)])
    joined = (hlo.concatenate(made[i : i + pack], 1) for i in range(0, len(made), pack))
    return [hlo.reshape(x, xs[0].dims) for x in joined]


WITH_REGIONS = {"tt.reduce": reduce, "tt.scan": scan, "tt.map_elementwise": map_elements}
