"""Turns the plan of one slice into that of several, which are replicas of it."""

from typing import Any

from torch_pjrt._tools.device_model import DeviceModel

_CURE = (
    "Gradients cross between slices through the hosts, and no program runs meanwhile. Give each "
    "rank more tokens, or use fewer and larger slices."
)

Plan = dict[str, Any]


def replicated(plan: Plan, count: int, model: DeviceModel) -> Plan:
    """Each device sums its share of the gradients with the other slices', in a ring."""
    share = plan["work"]["gradient_bytes"] * len(plan["stages"] or [0]) / plan["ranks"]
    speed = model.network["host_speed"] / model.network["devices_per_chip"]
    on_network = 2 * share * (count - 1) / count / speed
    added = on_network + 2 * share / model["pcie_speed"]
    # A tuned stack hides the crossing behind the rest of the step.
    exposed = max(on_network - plan["tuned_seconds"], 0)

    def with_more(parts: dict[str, float], seconds: float) -> dict[str, float]:
        return {**parts, "collectives": parts["collectives"] + seconds}

    waste = {"kind": "slices", "seconds": added - exposed, "line": "", "library_line": ""}
    wastes = [*plan["wastes"], {**waste, "cure": _CURE}]
    counted = ("chips", "ranks", "tokens_per_step", "samples_per_step")
    return {
        **plan,
        **{name: plan[name] and plan[name] * count for name in counted},
        "name": f"{count} x {plan['name']}",
        "step_seconds": plan["step_seconds"] + added,
        "step_seconds_range": [
            seconds * (1 + added / plan["step_seconds"]) for seconds in plan["step_seconds_range"]
        ],
        "time": with_more(plan["time"], added),
        "tuned_seconds": plan["tuned_seconds"] + exposed,
        "tuned_time": with_more(plan["tuned_time"], exposed),
        "wastes": sorted((w for w in wastes if w["seconds"] > 0), key=lambda w: -w["seconds"]),
        "utilisation": plan["utilisation"] * plan["step_seconds"] / (plan["step_seconds"] + added),
    }
