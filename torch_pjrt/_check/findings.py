"""Problems that a run's journal shows."""

import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch_pjrt import _C
from torch_pjrt._compiling import for_each_program
from torch_pjrt._journal import Journal, Mark, Op, ops_of

# Two forms are usual: a last batch that is short, or training and evaluation.
_FEWEST_FORMS = 3
_FEWEST_STALLS = 3


class Finding(NamedTuple):
    kind: str
    line: str
    message: str


def fallbacks(journal: Journal) -> Iterator[Finding]:
    calls = Counter((e.site, e.what) for e in journal.entries() if e.kind == "fallback")
    for (line, what), count in calls.items():
        yield Finding("fallback", line, f"{what} (calls: {count})")


def refusals(journal: Journal, target: str) -> Iterator[Finding]:
    def refusal(program: _C.Program) -> Finding | None:
        if not program.devices() and any(op.name == "collective" for op in ops_of(program)):
            return None  # It went through the host.
        words = program.refusal()
        return Finding("refused", blamed_line(program, words), words[:600]) if words else None

    yield from filter(None, for_each_program(journal.entries(), target, refusal).values())


def blamed_line(program: _C.Program, refusal: str) -> str:
    ops = ops_of(program)
    named = (op for op in ops if f" {op.name}({', '.join(op.inputs)})" in refusal)
    return next(named, ops[-1]).line


def recompiles(journal: Journal) -> Iterator[Finding]:
    """The same ops from the same lines, which later flushes brought in other forms."""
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
        occasion = bisect.bisect_left(steps, entry.op_number) if by_step else entry.window
        forms[tuple((op.line, op.name) for op in ops)].setdefault(occasion, ops)
    causes: dict[str, tuple[str, int]] = {}
    for by_occasion in forms.values():
        first, *later = by_occasion.values()
        changed = [(a, b) for ops in later for a, b in zip(first, ops, strict=True) if a != b]
        if len(by_occasion) >= _FEWEST_FORMS and changed:
            before, after = changed[0]
            cause, count = causes.get(before.line, (_difference(before, after), 0))
            causes[before.line] = cause, count + len(later)
    for line, (cause, count) in causes.items():
        yield Finding("recompile", line, f"{cause}, which cost {count} more compiles")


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
    excused = {entry.site for entry in entries if entry.kind == "fallback"}
    reads = defaultdict(list)
    for entry in entries:
        if entry.kind in ("read", "guess") and entry.site not in excused:
            reads[entry.site].append(entry.op_number)
    launches = [Mark(entry.op_number, 0) for entry in entries if entry.kind == "launch"]
    rhythms = [marks for marks in (journal.updates, journal.calls) if len(marks) >= _FEWEST_STALLS]
    for line, numbers in reads.items():
        for marks in rhythms or [launches]:
            starts = sorted(mark.op_number for mark in marks)
            steps = len({bisect.bisect_left(starts, number) for number in numbers})
            if steps >= max(len(marks) / 2 if rhythms else 8, _FEWEST_STALLS):
                advice = "keep the value on the device, or read it less often"
                message = f"the host waits for the device {len(numbers)} times; {advice}"
                yield Finding("stall", line, message)
                break
