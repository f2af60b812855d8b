"""Estimates how often a loop turns, which is what `plan` prices it at."""

import operator
from collections.abc import Callable, Sequence

from torch_pjrt._kernels.triton.ttir import Op, Variable

_FUNCTIONS: dict[str, Callable[..., int]] = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": lambda a, b: a // (b or 1),
    "arith.remsi": lambda a, b: a % (b or 1),
    "arith.minsi": min,
    "arith.maxsi": max,
    **dict.fromkeys(("arith.extsi", "arith.extui", "arith.trunci"), int),
}


class Trips:
    """Follows the program in the middle of the grid, for one launch's numbers."""

    def __init__(self, arguments: dict[Variable, int], grid: Sequence[int]) -> None:
        self._known: dict[Variable, int | None] = dict(arguments)
        self._grid = grid

    def expected(self, loop: Op) -> int:
        """One, where the bounds depend on data."""
        start, end, step = map(self._value, loop.operands[:3])
        if start is None or end is None or not step:
            return 1
        return max(1, len(range(start, end, step)))

    def _value(self, variable: Variable) -> int | None:
        if variable not in self._known:
            self._known[variable] = self._compute(variable)
        return self._known[variable]

    def _compute(self, variable: Variable) -> int | None:
        op = variable.op
        if op is None or variable.type.element not in ("i32", "i64") or variable.type.shape:
            return None
        if op.name == "arith.constant":
            return op.integer("value")
        if op.name in ("tt.get_program_id", "tt.get_num_programs"):
            return self._grid[op.integer("axis")] // (2 if op.name.endswith("id") else 1)
        if op.name == "scf.for" and variable is op.regions[0][0].arguments[0]:
            function, operands = lambda a, b: (a + b) // 2, op.operands[:2]
        elif op.name in _FUNCTIONS:
            function, operands = _FUNCTIONS[op.name], op.operands
        else:
            return None
        numbers = [self._value(operand) for operand in operands]
        return None if None in numbers else function(*numbers)
