"""Adds up results by case, and holds them against the goals, pinned counts and known failures."""

import tomllib
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .job import STATUSES, Result, worst


@dataclass(frozen=True)
class KnownFailure:
    """One error of one sample."""

    case: str
    sample: str
    error: str
    reason: str

    @property
    def message(self) -> str:
        return f"{self.sample}: {self.error}"


_FOLDER = Path(__file__).parent
KNOWN_FAILURES = [
    KnownFailure(**fields)
    for fields in tomllib.loads((_FOLDER.parent / "known_failures.toml").read_text())["failure"]
]
COUNTS = tomllib.loads((_FOLDER / "counts.toml").read_text())


@dataclass
class Case:
    """The results of one entry of one suite in one dtype."""

    results: list[Result]

    @property
    def status(self) -> str:
        return worst([result.status for result in self.results])

    @property
    def messages(self) -> list[str]:
        return [message for result in self.results for message in result.messages]

    @property
    def left_out(self) -> list[str]:
        """The jobs of a case all read its samples from the first, so they report some twice."""
        union: Counter[str] = Counter()
        for result in self.results:
            union |= Counter(result.left_out)
        return list(union.elements())

    @property
    def unexcused(self) -> list[str]:
        return list((Counter(self.messages) - self._excused).elements())

    @property
    def unused_excuses(self) -> list[str]:
        return list((self._excused - Counter(self.messages)).elements())

    @property
    def _excused(self) -> Counter[str]:
        name = self.results[0].job.case
        return Counter(known.message for known in KNOWN_FAILURES if known.case == name)

    @property
    def fallbacks(self) -> list[str]:
        return sorted({name for result in self.results for name in result.fallbacks})


@dataclass
class Row:
    """One suite in one dtype. Error inputs are counted singly, all else by entry."""

    suite: str
    dtype: str
    counts: Counter[str]
    trials: int = 0
    left_out: int = 0

    @property
    def name(self) -> str:
        return f"{self.suite} {self.dtype}"

    @property
    def totals(self) -> dict[str, int]:
        return {"cases": self.counts.total(), "trials": self.trials, "left_out": self.left_out}

    @property
    def percent(self) -> float:
        return 100 * self.counts["native"] / max(self.counts.total(), 1)

    @property
    def goal(self) -> float:
        """The least percentage that a full sweep accepts."""
        if self.suite in ("modules", "optimizers"):
            return 100
        if self.suite == "sparse":  # Blocks and batches of compressed tensors fall back.
            return 80
        return 97 if self.suite in ("ops", "foreach") and self.dtype == "float32" else 95


def cases_of(results: Iterable[Result]) -> dict[str, Case]:
    grouped = defaultdict(list)
    for result in results:
        grouped[result.job.case].append(result)
    return {name: Case(group) for name, group in grouped.items()}


def rows_of(cases: dict[str, Case]) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    for case in cases.values():
        job, trials = case.results[0].job, sum(result.trials for result in case.results)
        row = rows.setdefault((job.suite, job.dtype), Row(job.suite, job.dtype, Counter()))
        row.trials += trials
        row.left_out += len(case.left_out)
        if case.status == "empty":
            continue
        if job.suite == "errors":
            row.counts["native"] += trials - len(case.messages)
            row.counts[case.status] += len(case.messages)
        else:
            row.counts[case.status] += 1
    return list(rows.values())


def table(rows: list[Row]) -> str:
    """Markdown that also lines up in a terminal."""
    lines = [
        ["Suite", "Dtype", "Trials", "Left out", "Cases", *map(str.title, STATUSES[1:]), "Native %"]
    ]
    for row in rows:
        counts = [
            row.trials,
            row.left_out,
            row.counts.total(),
            *(row.counts[s] for s in STATUSES[1:]),
        ]
        dtype = "" if row.suite == "errors" else row.dtype
        lines.append([row.suite, dtype, *map(str, counts), f"{row.percent:.1f}"])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def unexpected_failures(cases: dict[str, Case]) -> list[str]:
    return [name for name, case in cases.items() if case.unexcused]


def unexpected_passes(cases: dict[str, Case]) -> list[str]:
    return [f"{name} {message}" for name, case in cases.items() for message in case.unused_excuses]


def changed_counts(rows: list[Row]) -> list[str]:
    """For rows that hold every entry, with the standard samples."""
    return [
        f"{row.name} has {row.totals}, not {COUNTS.get(row.name)}"
        for row in rows
        if row.totals != COUNTS.get(row.name)
    ]
