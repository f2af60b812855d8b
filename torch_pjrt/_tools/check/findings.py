"""Problems that a run's journal shows."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_pjrt._base import _C
from torch_pjrt._tools.compiler_limits import known_limits
from torch_pjrt._tools.compiling import blamed_op, for_each_program
from torch_pjrt._tools.device_model import DeviceModel
from torch_pjrt._tools.display import size
from torch_pjrt._tools.journal import Journal, Mark, Op, distinct_programs, launches, ops_of
from torch_pjrt._tools.triton_costs import is_kernel, kernel_costs

# Two forms are usual: a last batch that is short, or training and evaluation.
_MIN_FORMS = 3
_MIN_STALLS = 3
_MIN_COPIES = 2


class Finding(NamedTuple):
    kind: str
    line: str
    message: str
    library_line: str = ""


def fallbacks(journal: Journal) -> Iterator[Finding]:
    entries = journal.entries()
    calls = Counter((e.site, e.library_line, e.what) for e in entries if e.kind == "fallback")
    for (line, library_line, what), count in calls.items():
        yield Finding("fallback", line, f"{what} (calls: {count})", library_line)


def copies(journal: Journal) -> Iterator[Finding]:
    """One copy from a line is usually the price of a clone that the user asked for."""
    sizes = defaultdict(list)
    for entry in journal.entries():
        if entry.kind == "copy":
            sizes[entry.site, entry.library_line].append(entry.bytes)
    for (line, library_line), each in sizes.items():
        if len(each) >= _MIN_COPIES:
            message = (
                f"a small write copied all {size(max(each))} of its tensor {len(each)} times, "
                "because a clone or a saved result still held the old values"
            )
            yield Finding("copy", line, message, library_line)


def refusals(journal: Journal, target: str) -> Iterator[Finding]:
    """libtpu's own."""

    def refusal(program: _C.Program) -> Finding | None:
        if not program.devices() and any(op.name == "collective" for op in ops_of(program)):
            return None  # It went through the host.
        if not (message := program.refusal()):
            return None
        op = blamed_op(program, message)
        return Finding("refused", op.line, message[:600], op.library_line)

    yield from filter(None, for_each_program(journal.entries(), target, refusal).values())


def limits(journal: Journal, generation: str, platform: str) -> Iterator[Finding]:
    """What the target's compiler is known to do."""
    for kind, op, message in known_limits(journal.entries(), generation, platform):
        yield Finding(kind, op.line, message, op.library_line)


def oversized(journal: Journal, model: DeviceModel) -> Iterator[Finding]:
    """A compiler refuses a program that cannot fit even on an empty device."""
    device = model.core()
    for program in distinct_programs(journal.entries()).values():
        needed = _C.estimate_program(program, device).temporary_bytes
        if needed > model["usable_bytes"]:
            op = max(ops_of(program), key=lambda op: op.written_bytes)
            message = (
                f"its program needs an estimated {size(needed)} of temporaries, and a device has "
                f"{size(model['usable_bytes'])}"
            )
            yield Finding("refused", op.line, f"{op.name}: {message}", op.library_line)


def triton_kernels(journal: Journal, model: DeviceModel) -> list[dict[str, Any]]:
    counts = Counter(entry.program for entry in launches(journal.entries()))
    if not any(is_kernel(op) for program in counts for op in ops_of(program)):
        return []
    device = model.core()
    return kernel_costs(
        (op, count, sum(parts))
        for program, count in counts.items()
        for op, parts in zip(
            ops_of(program), _C.estimate_program(program, device).op_parts, strict=True
        )
    )


def recompiles(journal: Journal) -> Iterator[Finding]:
    """Finds the same ops from the same lines that later flushes compiled again with changes."""
    forms: dict[tuple[tuple[str, str], ...], dict[int, list[Op]]] = defaultdict(dict)
    firsts: dict[int, _C.Entry] = {}
    for entry in journal.entries():
        if entry.kind == "launch":
            firsts.setdefault(entry.program.id, entry)
    programs = [(entry, ops_of(entry.program)) for entry in firsts.values()]
    # Programs of one flush are different layers. Collectives flush often, so then steps count.
    by_step = any(op.name == "collective" for _, ops in programs for op in ops)
    steps = sorted(mark.op_number for mark in journal.calls or journal.updates)
    for entry, ops in programs:
        flush_or_step = (
            bisect.bisect_left(steps, entry.op_number) if by_step else entry.flush_number
        )
        forms[tuple((op.line, op.name) for op in ops)].setdefault(flush_or_step, ops)
    causes: dict[tuple[str, str], tuple[str, int]] = {}
    for by_flush in forms.values():
        first, *later = by_flush.values()
        pairs = (pair for ops in later for pair in zip(first, ops, strict=True))
        changed = [(a, b) for a, b in pairs if a.code_hash != b.code_hash]
        if len(by_flush) >= _MIN_FORMS and changed:
            before, after = changed[0]
            lines = before.line, before.library_line
            cause, count = causes.get(lines, (_difference(before, after), 0))
            causes[lines] = cause, count + len(later)
    for (line, library_line), (cause, count) in causes.items():
        yield Finding("recompile", line, f"{cause}, which cost {count} more compiles", library_line)


def _difference(before: Op, after: Op) -> str:
    sides = (("an input", before.inputs, after.inputs), ("a result", before.results, after.results))
    for side, old, new in sides:
        for a, b in zip(old, new, strict=False):
            if a != b:
                return f"{side} of {before.name} changed from {a} to {b}"
    return f"a fixed argument of {before.name} changed"


def stalls(journal: Journal) -> Iterator[Finding]:
    """Lines that read a value in at least half of the steps. Each read leaves the device idle."""
    entries = journal.entries()
    fallback_lines = {(e.site, e.library_line) for e in entries if e.kind == "fallback"}
    reads = defaultdict(list)
    for entry in entries:
        lines = entry.site, entry.library_line
        if entry.kind in ("read", "placeholder") and lines not in fallback_lines:
            reads[lines].append(entry.op_number)
    starts_of_programs = [Mark(entry.op_number, 0) for entry in launches(entries)]
    step_marks = [marks for marks in (journal.updates, journal.calls) if len(marks) >= _MIN_STALLS]
    for (line, library_line), numbers in reads.items():
        for marks in step_marks or [starts_of_programs]:
            starts = sorted(mark.op_number for mark in marks)
            steps = len({bisect.bisect_left(starts, number) for number in numbers})
            if steps >= max(len(marks) / 2 if step_marks else 8, _MIN_STALLS):
                advice = "keep the value on the device, or read it less often"
                message = f"the host waits for the device {len(numbers)} times; {advice}"
                yield Finding("stall", line, message, library_line)
                break
