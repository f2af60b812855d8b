"""Finds the chips and sizes that a script fits, with one dry run for each number of ranks."""

import tempfile
from collections.abc import Iterator

from rich.console import Console
from rich.progress import Progress

from torch_pjrt._platform.chips import plannable_generations
from torch_pjrt._platform.targets import Target, parse_any_target
from torch_pjrt._tools.plan.planner import NoPlanError, Plan, Planner

# Past the usual number of ranks, the search goes on only until the script fits somewhere.
_USUAL_RANKS = 64
_MOST_RANKS = 4096
# A script that fails on each number of ranks up to this has some other fault.
_RANKS_TO_GIVE_UP = 8
_LARGEST_2D_SLICE = 256
_SHOWN_OUTPUT = 4000


def search(
    planner: Planner, chips: list[str], max_chips: int | None
) -> tuple[list[Plan], list[str]]:
    """Returns the plans, and why any number of ranks has none. Raises NoPlanError if none has."""
    plans: dict[str, Plan] = {}
    failures, first_output = [], ""
    runs = [
        (ranks, targets)
        for ranks in (2**power for power in range(_MOST_RANKS.bit_length()))
        if (targets := targets_with_ranks(chips, ranks, max_chips))
    ]
    if not runs:
        raise RuntimeError(f"no slice of {', '.join(chips)} has at most {max_chips} chips")
    usual = len(runs) if max_chips else sum(ranks <= _USUAL_RANKS for ranks, _ in runs)
    with Progress(console=Console(stderr=True), transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=usual)
        for done, (ranks, targets) in enumerate(runs):
            if done >= usual and any(plan["fits"] for plan in plans.values()):
                break
            label = f"Planning {len(targets)} targets with {ranks} rank{'s' * (ranks > 1)}"
            progress.update(
                task, completed=done, total=max(usual, done + 1), description=label, refresh=True
            )
            if not progress.console.is_terminal:
                progress.console.print(f"{label}...")
            with tempfile.TemporaryFile() as output:
                try:
                    found = planner.plan(targets, ranks, output=output)
                except NoPlanError as error:
                    failures.append(
                        f"There is no plan with {ranks} rank{'s' * (ranks > 1)}: {error}"
                    )
                    output.seek(0)
                    first_output = (
                        first_output or output.read().decode(errors="replace")[-_SHOWN_OUTPUT:]
                    )
                    if ranks >= _RANKS_TO_GIVE_UP and (not plans or done >= usual):
                        break
                    continue
            # A script that ignores the other ranks would do the same on any number.
            if found[0]["ranks"] < ranks and plans:
                break
            plans.update({plan["name"]: plan for plan in found})
    if not plans:
        raise NoPlanError(f"{first_output}\n{failures[0]}")
    return [*plans.values()], failures


def targets_with_ranks(chips: list[str], ranks: int, max_chips: int | None) -> list[Target]:
    return [t for t in _targets(chips, ranks) if t.chips <= (max_chips or t.chips)]


def _targets(chips: list[str], ranks: int) -> Iterator[Target]:
    """For one rank, each chip's smallest slice, even if that leaves some devices idle."""
    for chip in chips:
        known = plannable_generations()[chip]
        count = known.min_chips if ranks == 1 else ranks // known.devices_per_chip
        if count >= known.min_chips and (known.axes != 2 or count <= _LARGEST_2D_SLICE):
            yield parse_any_target(f"{chip}-{count * known.units_per_chip}")
