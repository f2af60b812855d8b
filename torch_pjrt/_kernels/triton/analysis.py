"""What is known of a kernel before any launch: which arguments each access may reach."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch_pjrt._kernels.triton.ttir import Op, UntranslatableError, Variable
from torch_pjrt._kernels.triton.values import DTYPES

ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas")
WRITES = ("tt.store", *ATOMICS)
ACCESSES = ("tt.load", *WRITES)
_UNTRANSLATABLE = {
    "tt.elementwise_inline_asm": "inline assembly",
    "tt.print": "device_print",
    "tt.dot_scaled": "dot_scaled",
}

Flow = tuple[Sequence[Variable], Sequence[Variable]]


def _flows(op: Op) -> Iterator[Flow]:
    """Pairs of lists, where each value of the second may come from its partner in the first."""
    bodies = [(region[0].arguments, region[-1].ops[-1].operands) for region in op.regions if region]
    if op.name == "scf.for":
        arguments, yielded = bodies[0]
        for source in (op.operands[3:], yielded):
            yield from ((source, arguments[1:]), (source, op.results))
    elif op.name == "scf.while":
        (tested, passed), (arguments, yielded) = bodies
        yield from ((op.operands, tested), (yielded, tested))
        yield from ((passed[1:], arguments), (passed[1:], op.results))
    elif op.name == "scf.if":
        yield from ((yielded, op.results) for _, yielded in bodies)
    elif op.callee:
        yield op.operands, op.callee.regions[0][0].arguments
        ends = (block.ops[-1] for block in op.callee.regions[0])
        yield from ((end.operands, op.results) for end in ends if end.name == "tt.return")
    elif op.successors:
        yield from ((passed, block.arguments) for block, passed in op.branches())
    elif op.name not in (*ACCESSES, "arith.cmpi"):
        sources = op.operands[:1] if op.name == "tt.addptr" else op.operands
        yield from (([source], [result]) for source in sources for result in op.results)


def waits(loop: Op) -> bool:
    """Whether a `while` may spin until another program does something."""
    return any(
        (op.name in ATOMICS and op.results[0].is_used) or op.properties.get("isVolatile") == "true"
        for op in loop.walk()
    )


class Analysis:
    def __init__(self, kernel: Op) -> None:
        ops = list(kernel.walk())
        for op in ops:
            if op.name in _UNTRANSLATABLE:
                raise UntranslatableError(op, _UNTRANSLATABLE[op.name])
        self.parameters = kernel.regions[0][0].arguments
        origins = self._trace_pointers(ops)
        # For each access, the positions of the parameters that its pointer may come from.
        self.targets = {op: origins[op.operands[0]] for op in ops if op.name in ACCESSES}
        for op, targets in self.targets.items():
            if not targets:
                raise UntranslatableError(op, "a pointer that it did not get as a tensor")
        self.written = {p for op in ops if op.name in WRITES for p in self.targets[op]}
        self.narrowest_bytes: dict[int, int] = {}
        for op, targets in self.targets.items():
            size = DTYPES[op.operands[0].type.element].bytes
            for target in targets:
                self.narrowest_bytes[target] = min(size, self.narrowest_bytes.get(target, size))

        self.has_loops = any(op.name in ("scf.for", "scf.while") for op in ops)
        self.runs_in_order = any(op.name == "scf.while" and waits(op) for op in ops)
        self.largest_tile = max(
            (math.prod(result.type.shape) for op in ops for result in op.results), default=1
        )

    def _trace_pointers(self, ops: list[Op]) -> dict[Variable, set[int]]:
        followers = defaultdict(list)
        for op in ops:
            for sources, targets in _flows(op):
                for source, target in zip(sources, targets, strict=True):
                    followers[source].append(target)
        origins: dict[Variable, set[int]] = defaultdict(set)
        for position, parameter in enumerate(self.parameters):
            pending = [parameter] if parameter.type.is_pointer else []
            while pending:
                variable = pending.pop()
                if position not in origins[variable]:
                    origins[variable].add(position)
                    pending += followers[variable]
        return origins
