"""Adds up results by case, and holds them against the goals and the known failures."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tests import known_failures

from .job import FAILURES, STATUSES, Result, worst

KNOWN_FAILURES: dict[str, str] = {
    name: reason for name, reason in known_failures().items() if "::" not in name
}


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
    def fallbacks(self) -> list[str]:
        return sorted({name for result in self.results for name in result.fallbacks})


@dataclass
class Row:
    """One suite in one dtype. Error inputs are counted singly, all else by entry."""

    suite: str
    dtype: str
    counts: Counter[str]
    trials: int = 0

    @property
    def percent(self) -> float:
        return 100 * self.counts["native"] / self.counts.total()

    @property
    def goal(self) -> float:
        """The least percentage that a full sweep accepts."""
        if self.suite in ("modules", "optimizers"):
            return 100
        return 97 if self.suite in ("ops", "foreach") and self.dtype == "float32" else 95


def cases_of(results: Iterable[Result]) -> dict[str, Case]:
    grouped = defaultdict(list)
    for result in results:
        grouped[result.job.case].append(result)
    cases = {name: Case(group) for name, group in grouped.items()}
    return {name: case for name, case in cases.items() if case.status != "empty"}


def rows_of(cases: dict[str, Case]) -> list[Row]:
    rows: dict[tuple[str, str], Row] = {}
    for case in cases.values():
        job, trials = case.results[0].job, sum(result.trials for result in case.results)
        row = rows.setdefault((job.suite, job.dtype), Row(job.suite, job.dtype, Counter()))
        row.trials += trials
        if job.suite == "errors":
            row.counts["native"] += trials - len(case.messages)
            row.counts[case.status] += len(case.messages)
        else:
            row.counts[case.status] += 1
    return list(rows.values())


def table(rows: list[Row]) -> str:
    """Markdown that also lines up in a terminal."""
    lines = [["Suite", "Dtype", "Trials", "Cases", *map(str.title, STATUSES[1:]), "Native %"]]
    for row in rows:
        counts = [row.trials, row.counts.total(), *(row.counts[s] for s in STATUSES[1:])]
        dtype = "" if row.suite == "errors" else row.dtype
        lines.append([row.suite, dtype, *map(str, counts), f"{row.percent:.1f}"])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def unexpected_failures(cases: dict[str, Case]) -> list[str]:
    return [n for n, case in cases.items() if case.status in FAILURES and n not in KNOWN_FAILURES]


def unexpected_passes(cases: dict[str, Case]) -> list[str]:
    return [n for n, case in cases.items() if case.status not in FAILURES and n in KNOWN_FAILURES]
