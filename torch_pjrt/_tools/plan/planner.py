"""Plans targets that have one number of devices, from one dry run of the script."""

import argparse
import dataclasses
import math
import shutil
from pathlib import Path
from typing import IO, Any

from torch_pjrt._platform.chips import generations
from torch_pjrt._platform.targets import Target
from torch_pjrt._platform.tpu_slice import libtpu_flags
from torch_pjrt._tools import child
from torch_pjrt._tools.calibration import Calibration
from torch_pjrt._tools.device_model import DeviceModel, model_of
from torch_pjrt._tools.plan import pipeline, slices
from torch_pjrt._tools.plan.confinement import Confinement
from torch_pjrt._tools.plan.pricing import money

_MAX_UNSAVED = 50

Plan = dict[str, Any]


class NoPlanError(Exception):
    """The script failed, or used no device."""


@dataclasses.dataclass
class Planner:
    options: argparse.Namespace
    prices: dict[str, float]
    calibration: Calibration | None

    def plan(
        self,
        targets: list[Target],
        ranks: int,
        compiles: bool = False,
        output: IO[bytes] | None = None,
    ) -> list[Plan]:
        """With `compiles`, libtpu is asked about the one target. `output` gets what is printed."""
        confinement = Confinement(self.options.allow_network, output)
        status, reports = self._dry_run(targets, ranks, compiles, confinement)
        # Of a rank's processes, the one that did the most is the job.
        reports.sort(key=lambda report: report["plans"][0]["programs"])
        stages = {report["rank"]: report for report in reports}
        if status:
            raise NoPlanError(
                f"the script failed with status {status}. {confinement.limits}".strip()
            )
        if not stages:
            raise NoPlanError('the script launched nothing on "cuda" or "tpu".')
        started = {peer for report in reports for peer in report["started"]}
        if missing := sorted(started - stages.keys()):
            raise NoPlanError(f"the script failed, or launched nothing, as rank {missing[0]}.")

        plans = []
        for number, target in enumerate(targets):
            own = {rank: report["plans"][number] for rank, report in stages.items()}
            first = min(stages)
            plan: Plan = {**own[first], "stages": None}
            if len(own) > 1:
                plan = pipeline.join(own, self.device_model(target), stages[first]["counts_stages"])
            for name in ("messages", "messages_span"):
                plan.pop(name, None)
            if unplanned := {peer for r in reports for peer in r["peers"]} - stages.keys():
                plan["notes"].append(
                    f"Only {len(own)} stages were planned, and not rank {min(unplanned)}."
                )
            if self.options.slices > 1:
                plan = slices.replicated(plan, self.options.slices, self.device_model(target))
            plans.append(self._completed(plan, target, confinement.unsaved))
        return plans

    def _is_calibrated(self, target: Target) -> bool:
        return self.calibration is not None and self.calibration.chip == target.generation

    def device_model(self, target: Target) -> DeviceModel:
        measured = self.calibration if self._is_calibrated(target) else None
        return model_of(target, measured.constants if measured else None)

    def price(self, target: Target) -> float | None:
        """Of a chip-hour."""
        known = generations().get(target.generation)
        return self.prices.get(target.generation, known.figures.get("price") if known else None)

    def _dry_run(
        self, targets: list[Target], ranks: int, compiles: bool, confinement: Confinement
    ) -> tuple[int, list[Any]]:
        options, first = self.options, targets[0]
        request = {
            "tool": "plan",
            "ranks": ranks,
            "targets": [self._described(target, compiles) for target in targets],
            "small_bytes": options.small_bytes,
            "max_steps": options.max_steps,
            "keeps_executables": options.cache_dir is not None,
        }
        per_host = self.device_model(first).network["chips_per_host"]
        chips = math.prod(first.chips_per_host) if first.platform == "tpu" else per_host
        local = str(min(chips * first.devices_per_chip, ranks, 64))
        variables = dict.fromkeys(["RANK", "LOCAL_RANK", "GROUP_RANK"], "0")
        variables.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=local)
        variables.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500", TORCHELASTIC_RUN_ID="plan")
        variables.update(TORCH_PJRT_PLATFORM="cpu", TORCH_PJRT_DEVICE_COUNT=local)
        variables["TORCH_PJRT_CHECK_TARGET"] = first.name if compiles else ""
        if compiles and ranks > 1:
            variables["LIBTPU_INIT_ARGS"] = libtpu_flags()

        def run(command: list[str], env: dict[str, str], reports: Path) -> int:
            status = confinement.run(command, env, reports)
            for executable in reports.glob("*.pjrt"):
                shutil.move(executable, options.cache_dir / executable.name)
            return status

        return child.observe(options, request, run, **variables)

    def _described(self, target: Target, compiles: bool) -> dict[str, Any]:
        names = ("name", "generation", "topology", "chips", "devices_per_chip")
        described = {name: getattr(target, name) for name in names}
        return {
            **described,
            "model": dataclasses.asdict(self.device_model(target)),
            "compiles": compiles,
        }

    def _completed(self, plan: Plan, target: Target, unsaved: list[str]) -> Plan:
        """Adds what the script's process does not know."""
        known, notes = generations().get(target.generation), plan["notes"]
        plan["generation"], plan["calibrated"] = target.generation, self._is_calibrated(target)
        plan["tested_by"] = (known and known.tested_by) or None
        if self.calibration and plan["calibrated"]:
            notes.append(
                f"Its speeds, but not its links, were measured on {self.calibration.device}."
            )
        elif not plan["tested_by"]:
            notes.append(f"No published run tests the estimates for {target.generation}.")
        plan["unsaved"] = [{"path": path, "line": ""} for path in unsaved[:_MAX_UNSAVED]]
        if len(unsaved) > _MAX_UNSAVED:
            notes.append(f"In all, {len(unsaved):,} written files were discarded.")

        price = self.price(target)
        if price is None:
            notes.append(f"No price is known: give --price {target.generation}=PRICE.")
        elif known and target.generation not in self.prices:
            notes.append(f"A chip-hour is ${price:.2f}: {known.sources['price']}.")
        hourly = None if price is None else price * plan["chips"]
        per_request = money.per_request(plan, hourly)
        options = self.options
        tokens = plan["tokens_per_step"] = options.step_tokens or plan["tokens_per_step"]
        if options.run_tokens and not tokens:
            notes.append("No tokens were seen, so --run-tokens needs --step-tokens.")
        run = options.run_steps, options.run_tokens
        cost = money.costs(plan["step_seconds"], hourly, tokens, run)
        plan["cost"] = {**cost, "per_chip_hour": price, "per_request": per_request}
        plan["tuned_cost"] = money.costs(plan["tuned_seconds"], hourly, tokens, run)
        return plan
