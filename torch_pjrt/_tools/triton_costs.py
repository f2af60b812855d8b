"""What each Triton kernel is estimated to cost, so that users know which to replace."""

from collections.abc import Iterable
from typing import Any

from torch_pjrt._kernels import names
from torch_pjrt._tools.display import duration, lines_of
from torch_pjrt._tools.journal import Op

HEADERS = ["Kernel", "Line", "Launches", "Estimated time", "Of the device's time"]


def is_kernel(op: Op) -> bool:
    return op.name.startswith(f"{names.TRITON}::")


def kernel_costs(uses: Iterable[tuple[Op, float, float]]) -> list[dict[str, Any]]:
    """Takes every op, with the number of its runs and the seconds of one. Sorts by time."""
    rows: dict[tuple[str, ...], dict[str, Any]] = {}
    total = 0.0
    for op, runs, seconds in uses:
        total += runs * seconds
        if is_kernel(op):
            name = op.name.partition("::")[2].partition(".")[0]
            place = {"name": name, "line": op.line, "library_line": op.library_line}
            row = rows.setdefault(tuple(place.values()), {**place, "launches": 0, "seconds": 0})
            row["launches"] += runs
            row["seconds"] += runs * seconds
    ordered = sorted(rows.values(), key=lambda row: -row["seconds"])
    return [{**row, "share": row["seconds"] / (total or 1)} for row in ordered]


def as_text(row: dict[str, Any]) -> list[str]:
    figures = f"{row['launches']:g}", duration(row["seconds"]), f"{row['share']:.0%}"
    return [row["name"], lines_of(row), *figures]
