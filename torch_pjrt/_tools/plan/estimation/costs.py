"""What each program of a run costs on one device."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from torch_pjrt._base import _C
from torch_pjrt._tools.device_model import DeviceModel
from torch_pjrt._tools.journal import Op, distinct_programs, launches, ops_of
from torch_pjrt._tools.plan.dry_run.steps import Interval
from torch_pjrt._tools.triton_costs import kernel_costs

# The positions in `Estimate.parts`, as in csrc/cost/estimate.h.
PRODUCTS, KERNEL_OPS, OTHER_OPS, COPIES, COLLECTIVES = PARTS = range(5)


class Costs:
    def __init__(self, entries: list[_C.Entry], model: DeviceModel) -> None:
        self.model, self.device = model, model.core()
        self.programs = {
            number: _C.estimate_program(program, self.device)
            for number, program in distinct_programs(entries).items()
        }

    def __getitem__(self, entry: _C.Entry) -> _C.Estimate:
        return self.programs[entry.program.id]

    def total(self, interval: Interval, name: str) -> float:
        """The sum of one of `Estimate`'s numbers over a step."""
        return (
            float(sum(getattr(self[e], name) for e in launches(interval.entries))) / interval.steps
        )

    def parts(self, interval: Interval) -> list[float]:
        rows = [self[entry].parts for entry in launches(interval.entries)]
        return [sum(column) / interval.steps for column in zip(*rows, strict=True)]

    def tuned(self, interval: Interval) -> _C.Estimate:
        """Of all the interval's steps together."""
        return _C.estimate_tuned(launches(interval.entries), self.device)

    def _uses(self, interval: Interval) -> Iterator[tuple[list[Op], _C.Estimate, float]]:
        for program, count in Counter(e.program for e in launches(interval.entries)).items():
            yield ops_of(program), self.programs[program.id], count / interval.steps

    def op_parts(self, interval: Interval) -> list[tuple[Op, list[float]]]:
        """Each op with its seconds in a step, by part."""
        return [
            (op, [seconds * times for seconds in parts])
            for ops, estimate, times in self._uses(interval)
            for op, parts in zip(ops, estimate.op_parts, strict=True)
            if any(parts)
        ]

    def triton_kernels(self, interval: Interval) -> list[dict[str, Any]]:
        return kernel_costs(
            (op, times, sum(parts))
            for ops, estimate, times in self._uses(interval)
            for op, parts in zip(ops, estimate.op_parts, strict=True)
        )

    def products(self, interval: Interval) -> list[tuple[float, Op, _C.Product]]:
        """Each with its arithmetic in a step, the largest first."""
        rows = [
            (product.flops * times, ops[op], product)
            for ops, estimate, times in self._uses(interval)
            for op, product in estimate.products
        ]
        return sorted(rows, key=lambda row: -row[0])

    def unknown_ops(self, interval: Interval) -> list[Op]:
        return [ops[op] for ops, estimate, _ in self._uses(interval) for op in estimate.unknown_ops]


def where(op: Op) -> dict[str, Any]:
    return {"line": op.line, "library_line": op.library_line}
