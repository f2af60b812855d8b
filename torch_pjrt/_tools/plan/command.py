"""The options of `torch-pjrt plan`, and a run of the script for each target."""

import argparse
import json
import math
import shlex
from pathlib import Path
from typing import Any

from torch_pjrt._platform import discovery
from torch_pjrt._platform.chips import canonical_name, plannable_generations
from torch_pjrt._platform.targets import Target, parse_any_target
from torch_pjrt._tools import child
from torch_pjrt._tools.calibration import Calibration, read_calibration
from torch_pjrt._tools.display import console, show_table
from torch_pjrt._tools.plan.planner import NoPlanError, Plan, Planner
from torch_pjrt._tools.plan.pricing import money
from torch_pjrt._tools.plan.pricing.prices import read_prices
from torch_pjrt._tools.plan.report import page, ranking, summary
from torch_pjrt._tools.plan.search import search
from torch_pjrt._tools.plan.serving import command as serving

_MIN_SMALL_BYTES = 64


def _positive(text: str) -> float:
    try:
        if 0 < (number := float(text)) < math.inf:
            return number
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, such as 2.5 or 1e9, got {text!r}")


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--target",
        action="append",
        default=[],
        help="such as v6e-4, v5p:2x2x2 or h100-8, or v6e for all its sizes; may repeat "
        "(default: search every chip)",
    )
    add("--max-chips", type=int, metavar="N", help="the largest size to search")
    add("--slices", type=int, default=1, metavar="N", help="plan N replicas of each TPU target")
    add("--calibration", type=Path, metavar="FILE", help="measurements from selftest --bench")
    add("--json", type=child.output_file, metavar="FILE", help="write the report as JSON")
    add("--html", type=child.output_file, metavar="FILE", help="write the report as one page")
    add(
        "--cache-dir",
        type=Path,
        metavar="DIR",
        help="keep libtpu's executables, for TORCH_PJRT_CACHE_DIR",
    )
    add(
        "--max-steps", type=int, default=50, metavar="N", help="if steps never repeat (default: 50)"
    )
    add(
        "--small-bytes",
        type=int,
        default=1 << 20,
        metavar="N",
        help="larger tensors are shapes only (default: %(default)s)",
    )
    add(
        "--allow-network",
        action="store_true",
        help="let the script download, and also upload what it makes from placeholder values",
    )
    add = parser.add_argument_group("cost, in US dollars").add_argument
    add("--price", action="append", default=[], metavar="CHIP=PRICE", help="a chip-hour: v6e=1.35")
    add("--prices", type=Path, metavar="FILE", help="CSV with columns chip and price, or TOML")
    add("--run-steps", type=_positive, metavar="N", help="the length of the run to cost")
    add("--run-tokens", type=_positive, metavar="N", help="the same, in tokens")
    add("--step-tokens", type=_positive, metavar="N", help="the job's tokens a step, if not seen")
    add = parser.add_argument_group("your present job, to set beside the estimates").add_argument
    add("--baseline-name", default="Present job", metavar="NAME")
    add("--baseline-step-seconds", type=_positive, metavar="SECONDS")
    add("--baseline-price", type=_positive, metavar="PRICE", help="an hour of the whole job")
    add(
        "--baseline-step-tokens",
        type=_positive,
        metavar="N",
        help="default: the targets', if equal",
    )
    serving.declare(parser)
    child.declare_script(parser)
    parser.set_defaults(act=_plan)


def _validate(options: argparse.Namespace) -> None:
    if options.max_chips is not None and options.max_chips < 1:
        raise RuntimeError(f"--max-chips must be at least 1, got {options.max_chips}")
    if options.serve is not None:
        return
    words = child.command(options)
    if Path(words[1]).name == "torchrun" or words[1:3] == ["-m", "torch.distributed.run"]:
        raise RuntimeError("plan sets torchrun's variables itself, so name the script alone")
    if (options.baseline_step_seconds is None) != (options.baseline_price is None):
        raise RuntimeError("give both --baseline-step-seconds and --baseline-price, or neither")
    if options.run_steps and options.run_tokens:
        raise RuntimeError("give --run-steps or --run-tokens, not both")
    if options.max_steps < 3 or options.small_bytes < _MIN_SMALL_BYTES:
        raise RuntimeError(
            f"--max-steps must be at least 3 and --small-bytes at least {_MIN_SMALL_BYTES}, "
            f"got {options.max_steps} and {options.small_bytes}"
        )


def _chosen(
    options: argparse.Namespace, calibration: Calibration | None
) -> tuple[list[Target], list[str]]:
    """The targets that were named, and the generations whose sizes are to be searched."""
    names = [name.strip() for given in options.target for name in given.split(",")]
    if not names:
        for_rent = [name for name, known in plannable_generations().items() if known.is_for_rent]
        names = [calibration.chip] if calibration else for_rent
    lone = calibration.lone_target() if calibration and calibration.is_unlisted() else None
    targets, chips = [], []
    for name in dict.fromkeys(names):
        if lone and name.lower() in (lone.generation, lone.name):
            targets.append(lone)
        elif canonical_name(name.lower()) in plannable_generations():
            chips.append(canonical_name(name.lower()))
        else:
            targets.append(parse_any_target(name))
    if calibration and calibration.chip not in [*chips, *(t.generation for t in targets)]:
        raise RuntimeError(
            f"{options.calibration} is of {calibration.chip}, which is not among the targets: add "
            f"--target {calibration.lone_target().name}"
        )
    are_slices = not chips and not options.serve and all(t.platform == "tpu" for t in targets)
    if options.slices < 1 or (options.slices > 1 and not are_slices):
        raise RuntimeError(
            f"--slices takes a number from 1, for a script on TPUs of a given size such as "
            f"--target v6e-256; got {options.slices}, with {', '.join(names)}"
        )
    if options.cache_dir:
        discovery.find_libtpu()
        if not any(target.platform == "tpu" for target in targets):
            raise RuntimeError("--cache-dir needs a TPU of a given size, such as --target v6e-4")
        options.cache_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    return targets, chips


def _plan(options: argparse.Namespace) -> int:
    calibration = read_calibration(options.calibration) if options.calibration else None
    prices = read_prices(options.prices, options.price, calibration.chip if calibration else "")
    _validate(options)
    targets, chips = _chosen(options, calibration)
    planner, has_libtpu = Planner(options, prices, calibration), discovery.has_libtpu()
    if options.serve is not None:
        return serving.plan(planner, targets, chips)
    plans: list[Plan] = []
    failures: list[str] = []
    skipped: list[str] = []
    for target in targets:
        try:
            plans += planner.plan([target], target.devices, has_libtpu and target.platform == "tpu")
        except NoPlanError as error:
            failures.append(f"There is no plan for {target.name}: {error}")
    if chips:
        try:
            found, skipped = search(planner, chips, options.max_chips)
            plans += [plan for plan in found if plan["name"] not in (p["name"] for p in plans)]
        except NoPlanError as error:
            failures.append(str(error))
    if plans:
        _write(plans, options, is_search=bool(chips))
    if failures or skipped:
        console().print("\n".join(failures + skipped))
    if failures:
        return child.SCRIPT_FAILED
    return 0 if any(map(ranking.works, plans)) else 1


def _write(plans: list[Plan], options: argparse.Namespace, is_search: bool) -> None:
    baseline: dict[str, Any] | None = None
    if seconds := options.baseline_step_seconds:
        seen = {plan["tokens_per_step"] for plan in plans}
        tokens = options.baseline_step_tokens or (seen.pop() if len(seen) == 1 else None)
        run = (options.run_steps, options.run_tokens)
        cost = money.costs(seconds, options.baseline_price, tokens, run)
        name = options.baseline_name
        baseline = {"name": name, "step_seconds": seconds, "tokens_per_step": tokens, "cost": cost}
    report = {
        "version": 1,
        "script": shlex.join(options.script),
        "searched": is_search,
        "targets": plans,
        "baseline": baseline,
        "ranking": ranking.rank(plans),
    }
    # The files come first, so that a closed or full stdout cannot lose them.
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    if options.html:
        options.html.write_text(page.render(report), encoding="utf-8", errors="replace")
    for table in summary.tables(report):
        show_table(*table)
    console().print(f"\n{summary.verdict(report)}")
