"""Turns a finished dry run into one target's part of the report."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch_pjrt._tools.compiler_limits import known_limits
from torch_pjrt._tools.device_model import DeviceModel
from torch_pjrt._tools.journal import Journal, distinct_programs, ops_of
from torch_pjrt._tools.plan.dry_run.model_state import ModelState
from torch_pjrt._tools.plan.dry_run.steps import Steps
from torch_pjrt._tools.plan.estimation import libtpu, memory, timing
from torch_pjrt._tools.plan.estimation.advice import advise
from torch_pjrt._tools.plan.estimation.costs import Costs, where
from torch_pjrt._tools.plan.estimation.wastes import wastes

_LOOK_UPS = ("aten::_embedding_bag", "torch_pjrt::_embedding", "torch_pjrt::_add_rows_")


@dataclass(frozen=True)
class DryRun:
    journal: Journal
    steps: Steps
    state: ModelState
    loading_seconds: float | None  # Of the batches of the steps' interval.
    has_workers: bool


def estimate(run: DryRun, target: dict[str, Any], folder: str) -> dict[str, Any]:
    """`target` is as the command describes it. A `folder` gets libtpu's executables."""
    steps, step, entries = run.steps, run.steps.step, run.journal.entries()
    model = DeviceModel(**target["model"])
    costs = Costs(entries, model)
    host = steps.host_seconds
    fed = timing.seconds(step, costs, host, steps.kind != "whole")
    times, loaded = fed, run.loading_seconds
    if loaded is not None and run.has_workers:
        times = [max(time, loaded / step.steps) for time in fed]
    elif loaded is not None:
        times = timing.seconds(step, costs, host + loaded)
    parts, op_parts = costs.parts(step), costs.op_parts(step)
    low, likely, high = times[0], max(times[1], sum(parts)), times[2]
    starves = likely > 1.1 * fed[1]
    tuned = costs.tuned(step)
    tuned_seconds = min(tuned.seconds / step.steps, sum(parts))
    tuned_parts = [seconds * tuned_seconds / (tuned.seconds or 1) for seconds in tuned.parts]
    flops = costs.total(step, "flops")
    programs = distinct_programs(entries)
    placeholder_reads = Counter(entry.site for entry in entries if entry.kind == "placeholder")
    plan = {
        **{name: target[name] for name in ("name", "topology", "chips")},
        "ranks": run.state.ranks,
        "kind": steps.kind,
        **memory.account(entries, step, costs, run.state, _devices_in_use(run, target)),
        "step_seconds": likely,
        "step_seconds_range": [low, high],
        "time": timing.report_parts(parts, likely),
        "tuned_seconds": tuned_seconds,
        "tuned_time": timing.report_parts(tuned_parts, tuned_seconds),
        "wastes": wastes(
            step,
            op_parts,
            parts,
            tuned_parts,
            likely - sum(parts),
            starves,
        ),
        "host_seconds": host / step.steps,
        "loading_seconds": None if loaded is None else loaded / step.steps,
        "starves": starves,
        "work": {
            "flops": flops,
            "bytes_moved": costs.total(step, "bytes_moved"),
            "bytes_sent": costs.total(step, "bytes_sent"),
            "gradient_bytes": run.state.gradients,
        },
        "utilisation": flops / (likely * model["peak_flops"]),
        "tokens_per_step": steps.tokens and steps.tokens * run.state.replicas,
        "samples_per_step": steps.samples and steps.samples * run.state.replicas,
        "serving": _serving(steps, costs, likely, len(run.journal.calls)),
        "lines": timing.costliest_lines([(op, sum(seconds)) for op, seconds in op_parts]),
        "triton_kernels": costs.triton_kernels(step),
        "programs": len(programs),
        "cold_start": {
            "programs": len(programs),
            "ops": sum(len(ops_of(p)) for p in programs.values()),
        },
        "launches_per_step": len(step.programs()) / step.steps,
        "stand_ins": [{"line": line, "reads": count} for line, count in placeholder_reads.items()],
        "notes": _notes(steps, costs),
    }
    limits = [*known_limits(entries, target["generation"], model.platform)]
    plan.update(_compiler(run, target, model, limits, folder))
    if any(entry.kind in ("send", "receive") for entry in step.entries):
        plan["messages"] = timing.simulate(step, costs, host).messages
        plan["messages_span"] = step.steps
    return {**plan, "advice": list(advise(plan, step, costs, limits))}


def _devices_in_use(run: DryRun, target: dict[str, Any]) -> int:
    """Of one chip. The memory of its other devices is neither used nor usable."""
    return int(min(target["devices_per_chip"], run.state.ranks))


def _compiler(
    run: DryRun, target: dict[str, Any], model: DeviceModel, limits: list[Any], folder: str
) -> dict[str, Any]:
    if not target["compiles"]:
        refused = {
            (op.line, op.library_line): {**where(op), "message": why}
            for kind, op, why in limits
            if kind == "refused"
        }
        return {"compiled_for_target": False, "refusals": [*refused.values()], "libtpu": None}
    figures, refusals = libtpu.compile_all(
        run.journal.entries(), run.steps.step, target["name"], model, folder
    )
    beside = {
        "device_seconds": figures["device_seconds"],
        "peak_bytes_per_chip": figures["peak_bytes"] * _devices_in_use(run, target),
    }
    return {"compiled_for_target": True, "refusals": refusals, "libtpu": beside}


def _serving(steps: Steps, costs: Costs, per_token: float, calls: int) -> Any:
    prefill, request, decode = steps.prefill, steps.request, steps.step
    if not prefill or not request or not request[0].tokens:
        return None
    host = prefill.end.time - prefill.start.time
    if calls <= len(request) + 1:  # The first request's own time is mostly set-up.
        ops = [part.end.op_number - part.start.op_number for part in (prefill, decode)]
        host = min(host, steps.host_seconds * ops[0] / ops[1])
    first = timing.simulate(prefill, costs, host, is_loop=False).seconds
    return {
        "batch": request[0].tokens[0],
        "prompt_tokens": request[0].tokens[1],
        "new_tokens": len(request),
        "first_token_seconds": first,
        "token_seconds": per_token,
        "request_seconds": first + per_token * (len(request) - 1),
    }


def _notes(steps: Steps, costs: Costs) -> list[str]:
    notes = []
    if steps.kind == "whole":
        notes.append("No optimizer stepped and no model was called, so the whole run is one step.")
    elif not steps.repeats:
        notes.append(f"Steps did not repeat, so this is the mean of the last {steps.step.steps}.")
    if any(op.name.startswith(_LOOK_UPS) for op, _ in costs.op_parts(steps.step)):
        notes.append(
            "Look-ups in embedding tables are priced by the bytes of their rows. SparseCore is not "
            "used, and a TPU may gather and scatter more slowly than that."
        )
    if names := sorted({op.name for op in costs.unknown_ops(steps.step)}):
        notes.append(f"The arithmetic of {', '.join(names)} is not known, so the time may be low.")
    return notes
