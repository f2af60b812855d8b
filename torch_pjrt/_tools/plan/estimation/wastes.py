"""What stands between a step as it is lowered today and the same work, tuned."""

from collections import Counter
from typing import Any

from torch_pjrt._tools.journal import Op
from torch_pjrt._tools.plan.dry_run.steps import Interval
from torch_pjrt._tools.plan.estimation import costs
from torch_pjrt._tools.plan.estimation.timing import costliest_lines

_CURES = {
    "copies": (
        "Write into a tensor that already has its final size, such as a static KV cache, in place "
        "of `cat` or `clone`, and keep no other reference to it."
    ),
    "kernels": (
        "Attention or a grouped product runs as separate ops, not as one kernel. On a TPU, "
        "attention has a kernel if JAX is installed: for bfloat16, heads of 64, 128 or 256, "
        "lengths from 1,024 that are multiples of 128, and no mask or dropout."
    ),
    "cuts": (
        "Results pass through memory from one program to the next. `torch.compile` keeps fewer of "
        "them, and so does reading values less often."
    ),
    "collectives": (
        "A collective overlaps only the work of its own program. Give each rank more tokens, or "
        "shard over fewer ranks and replicate over the rest."
    ),
    "host": "The chip waits for Python. Read values less often, compile, or use a larger batch.",
    "loading": "The chip waits for data. Give the DataLoader more workers.",
}


def wastes(
    step: Interval,
    op_parts: list[tuple[Op, list[float]]],
    today: list[float],
    tuned: list[float],
    idle: float,
    starves: bool,
) -> list[dict[str, Any]]:
    """The largest first. They add up to the difference between the two times."""
    saved = [before - after for before, after in zip(today, tuned, strict=True)]
    parts = {
        "copies": [costs.COPIES],
        "kernels": [costs.KERNEL_OPS],
        "cuts": [costs.PRODUCTS, costs.OTHER_OPS],
        "collectives": [costs.COLLECTIVES],
    }
    rows = []
    for kind, own in parts.items():
        lines = costliest_lines([(op, sum(times[i] for i in own)) for op, times in op_parts])
        rows.append(_row(kind, sum(saved[i] for i in own), _CURES[kind], lines[0] if lines else {}))
    reads = Counter(
        (e.site, e.library_line) for e in step.entries if e.kind in ("read", "placeholder")
    )
    commonest = dict(
        zip(("line", "library_line"), max(reads, key=reads.__getitem__, default=()), strict=False)
    )
    rows.append(_row("host", idle, _CURES["loading" if starves else "host"], commonest))
    return scaled(rows, sum(saved) + idle)


def _row(kind: str, seconds: float, cure: str, place: dict[str, Any]) -> dict[str, Any]:
    lines = {name: place.get(name, "") for name in ("line", "library_line")}
    return {"kind": kind, "seconds": seconds, **lines, "cure": cure}


def scaled(rows: list[dict[str, Any]], total: float) -> list[dict[str, Any]]:
    """A copy that hid a collective saves less than its own time, so each gives up its share."""
    rows = [row for row in rows if row["seconds"] > 0 and total > 0]
    whole = sum(row["seconds"] for row in rows)
    rows = [{**row, "seconds": row["seconds"] * total / whole} for row in rows]
    return sorted(rows, key=lambda row: -row["seconds"])
