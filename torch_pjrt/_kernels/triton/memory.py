"""Loads, stores and atomics. A pointer is an integer, which counts bytes."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_pjrt._kernels.triton.elementwise import FUNCTIONS
from torch_pjrt._kernels.triton.ttir import Op, UntranslatableError
from torch_pjrt._kernels.triton.values import (
    DTYPES,
    UNSIGNED,
    DType,
    Value,
    any_true,
    broadcast_together,
    hlo,
    reduce_all,
    scalar,
    with_rank,
)

# A TPU gathers and scatters whole rows far faster than single elements.
_SHORTEST_ROW, _LONGEST_ROW = 8, 128

_ATOMIC_OPS = "andi ori xori addi addf maxsi minsi maxui minui"


class Checks:
    """The first check that failed, which travels through the kernel's loops."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[bool, str], int] = {}
        self.state = [scalar(0, DType.int32), scalar(0, DType.int64)]

    def all_passed(self) -> Any:
        return self.state[0].eq(0)

    def add(self, has_failed: Any, message: str, bad_index: Any = None) -> None:
        key = bad_index is not None, message
        number = self._numbers.setdefault(key, len(self._numbers) + 1)
        is_first = has_failed & self.all_passed()
        self.state[0] = hlo.select(is_first, number, self.state[0])
        if bad_index is not None:
            self.state[1] = hlo.select(is_first, bad_index.to(DType.int64), self.state[1])

    def require(self) -> None:
        for (is_index, message), number in self._numbers.items():
            hlo.require(self.state[0].ne(number), is_index, message, self.state[1])


def _reinterpret(x: Any, dtype: Any) -> Any:
    return x.to(dtype) if DType.bool in (x.dtype, dtype) else hlo.bitcast(x, dtype)


def _update_if(condition: Any, array: Any, update: Callable[[Any], Any]) -> Any:
    """A loop of at most one trip. XLA copies an array that a branch updates, and it fuses a read
    into the ops that use it, even those after a write. A barrier would stop that too, but XLA:CPU
    refuses one in a small loop."""
    never = scalar(0, DType.bool)
    state = [condition, array]
    return hlo.while_loop(state, lambda s: s[0], lambda s: [never, update(s[1])], 0.5)[1]


class Storage:
    """A flat array of words, each as long as the shortest access."""

    def __init__(self, tensor: Any, word_bytes: int, base: int, is_written: bool) -> None:
        self._dtype, self._dims = tensor.dtype, tensor.dims
        self.base, self.is_written = base, is_written
        self.word_bytes = min(word_bytes, tensor.dtype.bytes)
        # A compiler may move narrow floats in a wider dtype, which copies all of the array.
        keeps_dtype = self.word_bytes == tensor.dtype.bytes >= 4
        self.word = tensor.dtype if keeps_dtype else UNSIGNED[self.word_bytes]
        self.words = hlo.reshape(_reinterpret(tensor, self.word), [-1])
        self.size = self.words.dims[0]
        self.reads_done = scalar(1, DType.bool)  # Always true, which XLA cannot know.
        self._row = math.gcd(self._dims[-1] if self._dims else 1, _LONGEST_ROW)

    def as_tensor(self) -> Any:
        parts = self._dtype.bytes // self.word_bytes
        return _reinterpret(
            hlo.reshape(self.words, self._dims + [parts] * (parts > 1)), self._dtype
        )

    def _word_indices(self, index: Any, dtype: Any) -> Any:
        parts = dtype.bytes // self.word_bytes
        if parts == 1:
            return index
        return with_rank(index, len(index.dims) + 1) + hlo.iota(index.dtype, [parts], 0)

    def _row_length(self, index: Any) -> int:
        length = math.gcd(self._row, index.dims[-1]) if len(index.dims) > 1 else 1
        # XLA makes a scatter of one row into an update of a slice, and then copies the array.
        is_worthwhile = _SHORTEST_ROW <= length < math.prod(index.dims)
        return length if is_worthwhile and self.size else 0

    @staticmethod
    def _as_rows(index: Any, length: int) -> tuple[Any, Any]:
        """The row of each group's first element, and where the group's elements are that row's."""
        groups = hlo.reshape(index, [*index.dims[:-1], index.dims[-1] // length, length])
        shift = length.bit_length() - 1
        rows = hlo.slice(groups, -1, 0, 1, 1) >> shift
        fits = groups.eq((rows << shift) + hlo.iota(index.dtype, [length], 0))
        return hlo.reshape(rows, rows.dims[:-1]), fits

    def read(self, index: Any, dtype: Any) -> Any:
        index = self._word_indices(index, dtype)

        def elements(_: Any) -> Any:
            return hlo.gather(self.words, [0], [index])

        def whole_rows(_: Any) -> Any:
            table = hlo.reshape(self.words, [-1, length])
            return hlo.reshape(hlo.gather(table, [0], [rows]), index.dims)

        words = hlo.constant(0, self.word, index.dims)
        if length := self._row_length(index):
            rows, fits = self._as_rows(index, length)
            is_ragged = any_true(~fits)
            words = _update_if(is_ragged, _update_if(~is_ragged, words, whole_rows), elements)
        else:
            words = _update_if(self.reads_done, words, elements) if self.is_written else elements(0)
        if self.is_written:
            # XLA copies an array to update it, unless the update depends on each earlier read.
            first = hlo.reshape(hlo.slice(hlo.reshape(words, [-1]), 0, 0, 1, 1), [])
            self.reads_done &= (hlo.bitcast(first, UNSIGNED[self.word_bytes]) | 1).ne(0)
        return _reinterpret(words, dtype)

    def write(self, index: Any, mask: Any, x: Any, combine: Callable[..., Any] | None) -> None:
        dtype = x.dtype

        def on_words(old: Any, new: Any) -> Any:
            assert combine
            return _reinterpret(combine(*(_reinterpret(w, dtype) for w in (old, new))), self.word)

        def scatter(array: Any, places: Any, is_kept: Any, updates: Any) -> Any:
            places = hlo.select(is_kept, places, -1)
            return hlo.scatter(array, [0], [places], updates, on_words if combine else None)

        index, mask, x = broadcast_together([index, mask & self.reads_done, x])
        index, x = self._word_indices(index, dtype), _reinterpret(x, self.word)
        mask = hlo.broadcast_to(with_rank(mask, len(index.dims)), index.dims)
        length = self._row_length(index)
        if not length:
            self.words = scatter(self.words, index, mask, x)
            return
        rows, fits = self._as_rows(index, length)
        masks = hlo.reshape(mask, fits.dims)
        is_kept = hlo.slice(masks, -1, 0, 1, 1)

        def whole_rows(words: Any) -> Any:
            table, kept = hlo.reshape(words, [-1, length]), hlo.reshape(is_kept, rows.dims)
            return hlo.reshape(scatter(table, rows, kept, hlo.reshape(x, fits.dims)), [-1])

        is_ragged = any_true((masks & ~fits) | (masks ^ is_kept))
        self.words = _update_if(~is_ragged, self.words, whole_rows)
        self.words = _update_if(is_ragged, self.words, lambda w: scatter(w, index, mask, x))


class Memory:
    def __init__(self, targets: dict[Op, list[Storage]], storages: Sequence[Storage]) -> None:
        self._targets = targets
        self._written = [storage for storage in storages if storage.is_written]
        self.checks = Checks()

    def state(self) -> list[Any]:
        """What a loop must carry."""
        return [x for s in self._written for x in (s.words, s.reads_done)] + self.checks.state

    def restore(self, values: Sequence[Any]) -> list[Any]:
        """Takes its state from the start of `values`, and returns the rest."""
        rest = iter(values)
        for storage in self._written:
            storage.words, storage.reads_done = next(rest), next(rest)
        self.checks.state = [next(rest), next(rest)]
        return list(rest)

    def _resolve(self, op: Op, address: Any, mask: Any) -> Iterator[tuple[Storage, Any, Any]]:
        """Each storage that the access may reach, with the words' indices and which are in it."""
        size = DTYPES[op.operands[0].type.element].bytes
        places, is_outside = [], mask
        for storage in self._targets[op]:
            index = (address - storage.base) >> (storage.word_bytes.bit_length() - 1)
            is_inside = (index >= 0) & (index <= storage.size - size // storage.word_bytes)
            places.append((storage, index, is_inside))
            is_outside = is_outside & ~is_inside
        storage, index, _ = places[0]
        lowest = hlo.lowest(index.dtype)
        shown = hlo.select(is_outside, index.maximum(lowest + 1), lowest)
        worst = reduce_all(shown, lowest, Value.maximum)
        line = op.line.replace("{}", "{ }")
        message = (
            f"the {op.name.removeprefix('tt.')} at {line} reaches index {{}}, which is out of "
            f"bounds for a storage of size {storage.size}"
        )
        self.checks.add(worst.ne(lowest), message, worst)
        return iter(places)

    def load(self, op: Op, active: Any, address: Any, mask: Any = None, other: Any = None) -> Any:
        dtype = DTYPES[op.results[0].type.element]
        result = scalar(0, dtype) if other is None else other
        places = list(self._resolve(op, address, _masked(active, address, mask)))
        for storage, index, is_inside in places:
            loaded = storage.read(index, dtype)
            if len(places) > 1:
                result = hlo.select(is_inside if mask is None else is_inside & mask, loaded, result)
            else:
                result = loaded if mask is None else hlo.select(mask, loaded, result)
        return result

    def store(self, op: Op, active: Any, address: Any, x: Any, mask: Any = None) -> list[Any]:
        mask = _masked(active, address, mask)
        for storage, index, is_inside in self._resolve(op, address, mask):
            storage.write(index, mask & is_inside, x, None)
        return []

    def update(self, op: Op, active: Any, address: Any, x: Any, mask: Any = None) -> Any:
        names, kind = _ATOMIC_OPS.split(), op.integer("atomic_rmw_op") - 1
        combine = FUNCTIONS[f"arith.{names[kind]}"] if kind < len(names) else lambda _, new: new
        return self._atomic(op, _masked(active, address, mask), address, [x], combine)

    def compare_and_swap(self, op: Op, active: Any, address: Any, *operands: Any) -> Any:
        def swap(old: Any, expected: Any, new: Any) -> Any:
            bits = UNSIGNED[old.dtype.bytes]
            return hlo.select(hlo.bitcast(old, bits).eq(hlo.bitcast(expected, bits)), new, old)

        return self._atomic(op, _masked(active, address, None), address, list(operands), swap)

    def _atomic(
        self, op: Op, mask: Any, address: Any, operands: list[Any], combine: Callable[..., Any]
    ) -> Any:
        # Every element takes effect, even where the pointer and the value do not vary.
        mask = hlo.broadcast_to(mask, [mask.dims[0], *op.operands[0].type.shape])
        result = hlo.constant(0, operands[0].dtype, [1] * len(mask.dims))
        for storage, index, is_inside in self._resolve(op, address, mask):
            if storage.word_bytes != result.dtype.bytes:
                raise UntranslatableError(op, "an atomic on memory that also has a narrower dtype")
            if len(operands) == 1 and not op.results[0].is_used:
                storage.write(index, mask & is_inside, operands[0], combine)
            else:
                kept = mask & is_inside & storage.reads_done
                old = _update_in_order(storage, [index, kept, *operands], combine)
                result = hlo.select(is_inside, old, result)
        return result


def _masked(active: Any, address: Any, mask: Any) -> Any:
    active = with_rank(active, len(address.dims))
    return active if mask is None else operator.and_(active, mask)


def _update_in_order(storage: Storage, operands: list[Any], combine: Callable[..., Any]) -> Any:
    """Takes the indices, the mask and the values. Each element sees what the earlier ones did."""
    operands = broadcast_together(operands)
    flat, dtype = [hlo.reshape(x, [-1]) for x in operands], operands[-1].dtype
    olds = hlo.constant(0, storage.word, flat[0].dims)

    def step(trip: Any, state: list[Any]) -> list[Any]:
        index, is_kept, *xs = (hlo.dynamic_slice(x, 0, trip, 1) for x in flat)
        index = hlo.reshape(index, [])

        def read(_: Any = None) -> Any:
            return hlo.dynamic_slice(state[0], 0, index, 1)

        old = _update_if(hlo.reshape(is_kept, []), hlo.constant(0, storage.word, [1]), read)
        new = _reinterpret(combine(_reinterpret(old, dtype), *xs), storage.word)
        words = hlo.dynamic_update(state[0], hlo.select(is_kept, new, read()), 0, index)
        return [words, hlo.dynamic_update(state[1], old, 0, trip)]

    if storage.size:
        storage.words, olds = hlo.for_loop(flat[0].dims[0], [storage.words, olds], step)
    return hlo.reshape(_reinterpret(olds, dtype), operands[0].dims)
