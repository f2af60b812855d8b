"""Emits a kernel's ops for all the lanes. Where lanes branch apart, each side runs under a mask."""

import functools
import graphlib
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch_pjrt._kernels.triton import elementwise, tiles
from torch_pjrt._kernels.triton.analysis import waits
from torch_pjrt._kernels.triton.memory import Memory
from torch_pjrt._kernels.triton.trips import Trips
from torch_pjrt._kernels.triton.ttir import Block, Op, Region, UntranslatableError, Variable
from torch_pjrt._kernels.triton.values import (
    DType,
    any_true,
    as_signed,
    as_unsigned,
    dtype_of,
    hlo,
    scalar,
    where,
    with_rank,
)

_WITHOUT_EFFECT = ("gpu.barrier", "ttg.barrier", "llvm.intr.assume")
# Programs that wait run one at a time, so a wait that outlasts this many trips would never end.
_MAX_IDLE_TRIPS = 1 << 20

Values = list[Any]


def _merge(ways: Sequence[tuple[Any, Values]]) -> tuple[Any, Values]:
    """Joins ways into a block, each with the lanes that take it and the values that they bring."""
    active, values = ways[0]
    for taken, others in ways[1:]:
        active = active | taken
        values = [where(taken, a, b) for a, b in zip(others, values, strict=True)]
    return active, values


def _zeros(variable: Variable) -> Any:
    return hlo.constant(0, dtype_of(variable), [1] * (1 + len(variable.type.shape)))


def _in_order(region: Region) -> list[Block]:
    earlier: dict[Block, list[Block]] = {block: [] for block in region}
    for block in region:
        for successor in block.ops[-1].successors:
            earlier[successor].append(block)
    return list(graphlib.TopologicalSorter(earlier).static_order())


class Translation:
    def __init__(self, memory: Memory, trips: Trips, lanes: int) -> None:
        self._memory, self._trips, self._lanes = memory, trips, lanes
        self._values: dict[Variable, Any] = {}
        self._grid: Values = []
        self._ids: Values = []
        self._with_lanes: dict[str, Callable[..., Any]] = {
            "tt.load": memory.load,
            "tt.store": memory.store,
            "tt.atomic_rmw": memory.update,
            "tt.atomic_cas": memory.compare_and_swap,
            "tt.assert": self._assert,
            "tt.call": lambda op, active, *xs: self._region(op.callee.regions[0], active, xs),
            "tt.get_program_id": lambda op, _: self._ids[op.integer("axis")],
            "tt.get_num_programs": lambda op, _: with_rank(self._grid[op.integer("axis")], 1),
            "ub.poison": lambda op, _: _zeros(op.results[0]),
            "scf.if": self._if,
            "scf.for": self._for,
            "scf.while": self._while,
        }

    def run_grid(self, kernel: Op, arguments: Values, grid: Values, expected_programs: int) -> None:
        """The grid's sizes are run-time values, and each trip runs the next programs."""
        self._grid = grid
        x, y, z = grid

        def step(state: Values) -> Values:
            (first,) = state
            number = first + hlo.iota(DType.int32, [self._lanes], 0)
            self._ids = [number % x, number / x % y, number / x / y]
            self._region(kernel.regions[0], number < x * y * z, arguments)
            return [first + self._lanes]

        trips = math.ceil(expected_programs / self._lanes)
        self._loop([scalar(0, DType.int32)], lambda state: state[0] < x * y * z, step, trips)
        self._memory.checks.require()

    def _loop(
        self,
        start: Values,
        goes_on: Callable[[Values], Any],
        step: Callable[[Values], Values],
        trips: int,
    ) -> Values:
        """Carries the memory too. A failed check ends it, since its values might never do so."""
        memory = self._memory

        def condition(state: Values) -> Any:
            return goes_on(memory.restore(state)) & memory.checks.all_passed()

        def body(state: Values) -> Values:
            made = step(memory.restore(state))
            made = [hlo.broadcast_to(x, like.dims) for x, like in zip(made, start, strict=True)]
            return memory.state() + made

        return memory.restore(hlo.while_loop(memory.state() + start, condition, body, trips))

    def _region(self, region: Region, active: Any, arguments: Sequence[Any]) -> Values:
        ways: dict[Block | None, list[tuple[Any, Values]]] = defaultdict(list)
        ways[region[0]].append((active, list(arguments)))
        for block in _in_order(region):
            if not ways[block]:
                continue
            active, values = _merge(ways[block])
            self._values.update(zip(block.arguments, values, strict=True))
            for op in block.ops[:-1]:
                made = self._op(op, active, self._read(op.operands))
                made = made if isinstance(made, list) else [made]
                self._values.update(zip(op.results, made, strict=True))
            end = block.ops[-1]
            if not end.successors:
                ways[None].append((active, self._read(end.operands)))
            for side, (successor, passed) in enumerate(end.branches()):
                taken = active
                if end.name == "cf.cond_br":
                    condition = self._values[end.operands[0]]
                    taken = active & (~condition if side else condition)
                ways[successor].append((taken, self._read(passed)))
        return _merge(ways[None])[1]

    def _read(self, variables: Sequence[Variable]) -> Values:
        return [self._values[variable] for variable in variables]

    def _op(self, op: Op, active: Any, xs: Values) -> Any:
        name = op.name
        if name in _WITHOUT_EFFECT:
            return []
        if name in elementwise.FUNCTIONS:
            return elementwise.FUNCTIONS[name](*xs)
        if name in elementwise.CONVERSIONS:
            return elementwise.CONVERSIONS[name](xs[0], dtype_of(op.results[0]))
        if function := elementwise.WITH_PROPERTIES.get(name) or tiles.OPS.get(name):
            return function(op, *xs)
        if name in tiles.WITH_REGIONS:
            return tiles.WITH_REGIONS[name](op, functools.partial(self._on_elements, op), *xs)
        if name in self._with_lanes:
            return self._with_lanes[name](op, active, *xs)
        raise UntranslatableError(op, name)

    def _on_elements(self, op: Op, xs: Values) -> Values:
        """Runs a region that takes scalars, with each element as a lane."""
        dims = xs[0].dims
        lanes, self._lanes = self._lanes, math.prod(dims)
        every = hlo.constant(1, DType.bool, [1])
        made = self._region(op.regions[0], every, [hlo.reshape(x, [-1]) for x in xs])
        made = [hlo.reshape(hlo.broadcast_to(x, [self._lanes]), dims) for x in made]
        self._lanes = lanes
        return made

    def _assert(self, op: Op, active: Any, holds: Any) -> Values:
        has_failed = any_true(with_rank(active, len(holds.dims)) & ~holds)
        self._memory.checks.add(has_failed, f"{op.line}: {op.properties['message']}")
        return []

    def _if(self, op: Op, active: Any, condition: Any) -> Values:
        sides = zip(op.regions, (condition, ~condition), strict=True)
        made = [self._region(region, active & taken, []) for region, taken in sides if region]
        return [where(condition, a, b) for a, b in zip(made[0], made[-1], strict=True)]

    def _for_each_lane(self, values: Sequence[Any], variables: Sequence[Variable]) -> Values:
        pairs = zip(values, variables, strict=True)
        return [hlo.broadcast_to(x, [self._lanes, *variable.type.shape]) for x, variable in pairs]

    def _for(self, op: Op, active: Any, start: Any, end: Any, stride: Any, *initial: Any) -> Values:
        read = as_unsigned if "unsignedCmp" in op.properties else as_signed
        stalls = any_true(active & (read(start) < read(end)) & (read(stride) <= 0))
        self._memory.checks.add(stalls, f"the loop at {op.line} needs a positive step")
        count = max(x.dims[0] for x in (start, end, stride))

        def step(state: Values) -> Values:
            counter, *carried = state
            going = read(counter) < read(end)
            made = self._region(op.regions[0], active & going, state)
            if count > 1:
                made = [where(going, new, old) for new, old in zip(made, carried, strict=True)]
            # The last step may overflow, so a lane that has finished stays at its end.
            is_last = ~going | (as_unsigned(end - counter) <= as_unsigned(stride))
            return [hlo.select(is_last, end, counter + stride), *made]

        state = [hlo.broadcast_to(start, [count]), *self._for_each_lane(initial, op.results)]
        return self._loop(
            state,
            lambda state: any_true(active & (read(state[0]) < read(end))),
            step,
            self._trips.expected(op),
        )[1:]

    def _while(self, op: Op, active: Any, *initial: Any) -> Values:
        test, body = op.regions

        def step(state: Values) -> Values:
            idle, going, *carried = state
            holds, *made = self._region(test, going, self._region(body, going, carried))
            made = [where(going, new, old) for new, old in zip(made, carried, strict=True)]
            if waits(op):
                pairs = zip(map(as_unsigned, made), map(as_unsigned, carried), strict=True)
                changes = (any_true(new.ne(old)) for new, old in pairs)
                moved = functools.reduce(operator.or_, changes, scalar(0, DType.bool))
                idle = hlo.select(moved, 0, idle + 1)
                self._memory.checks.add(
                    idle > _MAX_IDLE_TRIPS,
                    f"the loop at {op.line} waits for a later program of the grid, but those of a "
                    "kernel that waits run one at a time; split the kernel in two there",
                )
            return [idle, going & holds, *made]

        holds, *made = self._region(test, active, initial)
        going = hlo.broadcast_to(active & holds, [self._lanes])
        state = [scalar(0, DType.int32), going, *self._for_each_lane(made, op.results)]
        return self._loop(state, lambda state: any_true(state[1]), step, 1)[2:]
