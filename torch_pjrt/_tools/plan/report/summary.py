"""The report as rows of text, for the terminal and the page alike."""

from collections.abc import Callable
from typing import Any

from torch_pjrt._tools import triton_costs
from torch_pjrt._tools.display import count, duration, lines_of, money, place, size
from torch_pjrt._tools.plan.report import ranking

MEMORY_PARTS = {
    "weights": "Weights",
    "optimizer": "Optimizer state",
    "activations": "Activations and gradients",
    "temporaries": "Temporaries",
    "allocator": "Lost to a GPU's allocator",
}
WASTES = {
    "copies": "Copies",
    "kernels": "Ops with no fused kernel",
    "cuts": "Cuts between programs",
    "collectives": "Collectives that do not overlap",
    "host": "Waits for the host",
    "sends": "Sends through the host",
    "slices": "Gradients between slices",
}
_MAX_RANKED = 6  # In the terminal.
_MIN_WASTE = 0.01  # Of a step.
Table = tuple[str, list[str], list[list[str]]]


def _range(times: list[float]) -> str:
    return " to ".join(map(duration, times))


_ROWS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("Chips", "chips", str),
    ("Fits", "fits", lambda fits: "yes" if fits else "NO"),
    ("Peak memory a chip", "peak_bytes_per_chip", size),
    *((f"  {label}", f"memory.{part}", size) for part, label in MEMORY_PARTS.items()),
    ("Usable memory a chip", "limit_bytes_per_chip", size),
    ("Step time", "step_seconds", duration),
    ("  Range", "step_seconds_range", _range),
    ("  Compute", "time.compute", duration),
    ("  Memory and other ops", "time.memory", duration),
    ("  Collectives", "time.collectives", duration),
    ("  Waiting for the host", "time.host", duration),
    ("  Waiting for other stages", "time.pipeline", duration),
    ("Step time, tuned", "tuned_seconds", duration),
    ("Programs to compile at the start", "cold_start.programs", str),
    ("libtpu's time of the device", "libtpu.device_seconds", duration),
    ("libtpu's peak memory a chip", "libtpu.peak_bytes_per_chip", size),
    ("Data loading a step, here", "loading_seconds", duration),
    ("Starved by data loading", "starves", lambda starves: "YES" if starves else "no"),
    ("Matrix unit utilisation", "utilisation", "{:.1%}".format),
    ("Tokens a step", "tokens_per_step", "{:,.0f}".format),
    ("Time to first token", "serving.first_token_seconds", duration),
    ("Time per token", "serving.token_seconds", duration),
    ("Cost an hour", "cost.per_hour", money),
    ("Cost a step", "cost.per_step", money),
    ("Cost per million tokens", "cost.per_million_tokens", money),
    ("  Tuned", "tuned_cost.per_million_tokens", money),
    ("Cost a request", "cost.per_request", money),
    ("Length of the run", "cost.run_seconds", duration),
    ("Cost of the run", "cost.per_run", money),
    ("  Tuned", "tuned_cost.per_run", money),
]


def tables(report: dict[str, Any]) -> list[Table]:
    """Those for the terminal."""
    if not report["searched"]:
        each = [table for plan in report["targets"] for table in details(plan)]
        return [*each, comparison(report), *(rankings(report) if report["targets"][1:] else [])]
    best = featured(report)[0]
    own = [table for table in details(best) if not table[0].endswith(("lines", "notes"))]
    return [*own, *rankings(report, _MAX_RANKED)]


def featured(report: dict[str, Any]) -> list[dict[str, Any]]:
    """Of a search, the cheapest and the fastest, or if none works the one that comes nearest."""
    plans, order = report["targets"], report["ranking"]
    if not report["searched"]:
        return list(plans)
    names = dict.fromkeys(order["by_cost"][:1] + order["by_time"][:1])
    nearest = min(
        plans, key=lambda plan: plan["peak_bytes_per_chip"] / plan["limit_bytes_per_chip"]
    )
    return [plan for name in names for plan in plans if plan["name"] == name] or [nearest]


def rankings(report: dict[str, Any], most: int | None = None) -> list[Table]:
    unit, plans = report["ranking"]["unit"], {plan["name"]: plan for plan in report["targets"]}

    def row(job: dict[str, Any], today: ranking.Rate) -> list[str]:
        is_plan = "tuned_seconds" in job
        tuned = ranking.rate(job, unit, "tuned_seconds") if is_plan else None
        costs = [rate and rate.dollars_per_million for rate in (today, tuned)]
        return [
            job["name"],
            size(job["peak_bytes_per_chip"]) if is_plan else "",
            duration(job["step_seconds"]),
            duration(job["tuned_seconds"]) if is_plan else "",
            count(today.per_second),
            *("" if cost is None else money(cost) for cost in costs),
        ]

    baseline = ranking.baseline_rate(report)
    last = [row(report["baseline"], baseline)] if baseline else []
    headers = ["Target", "Peak a chip", "Step", "Tuned", f"{unit.title()}/s", f"1M {unit}", "Tuned"]
    orders = {"Cheapest": report["ranking"]["by_cost"], "Fastest": report["ranking"]["by_time"]}
    return [
        (title, headers, [row(plans[n], ranking.rate(plans[n], unit)) for n in names[:most]] + last)
        for title, names in orders.items()
        if names
    ]


def verdict(report: dict[str, Any]) -> str:
    plans = report["targets"]
    working = [plan for plan in plans if ranking.works(plan)]
    words = []
    if report["searched"]:
        words.append(f"Of {len(plans)} targets, {len(working)} fit and have no refused program.")
        if unpriced := dict.fromkeys(
            p["generation"] for p in working if p["cost"]["per_hour"] is None
        ):
            words.append(
                f"No price is known for {', '.join(unpriced)}: give --price {min(unpriced)}=PRICE."
            )
        if untested := dict.fromkeys(
            p["generation"] for p in plans if not p["tested_by"] and not p["calibrated"]
        ):
            words.append(f"No published run tests the estimates for {', '.join(untested)}.")
    if report["baseline"] and not ranking.baseline_rate(report):
        words.append("To rank the baseline, give --baseline-step-tokens: the steps differ in size.")
    compiled = [plan["name"] for plan in plans if plan["compiled_for_target"]]
    seen = (
        f"libtpu compiled the programs for {', '.join(compiled)}"
        if compiled
        else "no target's compiler saw the programs"
    )
    words.append(
        "These are estimates, from a model of each chip and this machine's host times. "
        f"Nothing ran on a chip, and {seen}."
    )
    return "\n".join(words)


def comparison(report: dict[str, Any]) -> Table:
    jobs = [*featured(report), *filter(None, [report["baseline"]])]
    rows = []
    for label, path, show in _ROWS:
        values = jobs
        for key in path.split("."):
            values = [value and value.get(key) for value in values]
        if any(value is not None for value in values) and (
            path != "memory.allocator" or any(values)
        ):
            rows.append([label, *("" if value is None else show(value) for value in values)])
    return "Estimates", ["", *(job["name"] for job in jobs)], rows


def details(plan: dict[str, Any]) -> list[Table]:
    lines = [[lines_of(x), duration(x["seconds"]), ", ".join(x["ops"])] for x in plan["lines"]]
    refusals = [[lines_of(x), x["message"]] for x in plan["refusals"]]
    wastes = [
        [WASTES[x["kind"]], duration(x["seconds"]), lines_of(x), x["cure"]]
        for x in plan["wastes"]
        if x["seconds"] >= _MIN_WASTE * plan["step_seconds"]
    ]
    stages = [
        [
            str(x["rank"]),
            size(x["peak_bytes_per_chip"]),
            duration(x["step_seconds"]),
            duration(x["tuned_seconds"]),
        ]
        for x in plan["stages"] or []
    ]
    largest = [[size(x["bytes"]), place(x["what"])] for x in plan["largest"] if not plan["fits"]]
    placeholder_reads = [[place(x["line"]), str(x["reads"])] for x in plan["stand_ins"]]
    kernels = [triton_costs.as_text(x) for x in plan["triton_kernels"]]
    unsaved = [[place(x["path"])] for x in plan["unsaved"]]
    tables: list[Table] = [
        ("programs that the compiler refuses", ["Line", "Why"], refusals),
        ("stages of the pipeline", ["Rank", "Peak a chip", "Own work", "Tuned"], stages),
        ("largest tensors", ["Size", "Tensor"], largest),
        ("costliest lines", ["Line", "Device time", "Mostly"], lines),
        ("Triton kernels, in a step", triton_costs.HEADERS, kernels),
        ("wastes", ["Waste", "A step", "Mostly at", "Cure"], wastes),
        ("advice", [""], [[place(text)] for text in plan["advice"]]),
        ("reads of placeholders (1 for floats, else 0)", ["Line", "Reads"], placeholder_reads),
        ("files that the script wrote, now discarded", [""], unsaved),
        ("notes", [""], [[note] for note in plan["notes"]]),
    ]
    return [(f"{plan['name']}: {title}", headers, rows) for title, headers, rows in tables if rows]
