"""The options of `plan --serve`, a dry run for each number of ranks, and the report."""

import argparse
import dataclasses
import importlib.util
import json
import math
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from torch_pjrt._platform.targets import Target
from torch_pjrt._tools import display
from torch_pjrt._tools.device_model import DeviceModel
from torch_pjrt._tools.plan.planner import Plan, Planner
from torch_pjrt._tools.plan.search import targets_with_ranks
from torch_pjrt._tools.plan.serving.estimate import estimate
from torch_pjrt._tools.plan.serving.workload import STEP_TOKENS, Steps, Workload

_SEARCHED_RANKS = (1, 2, 4, 8, 16, 32, 64)
_FOR_SCRIPTS = (
    "script",
    "html",
    "cache_dir",
    "run_steps",
    "run_tokens",
    "step_tokens",
    "baseline_step_seconds",
    "baseline_price",
)


def declare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("serving with vLLM, in place of a script").add_argument
    add("--serve", metavar="MODEL", help="a Hugging Face name or folder; only its config is read")
    add("--input-tokens", type=int, default=1024, metavar="N", help="a request's (default: 1024)")
    add("--output-tokens", type=int, default=256, metavar="N", help="a request's (default: 256)")
    add("--concurrency", type=int, default=32, metavar="N", help="requests at once (default: 32)")
    add("--quantization", choices=("int8", "fp8"), help="of the weights (default: bfloat16)")
    add("--kv-cache-dtype", choices=("auto", "fp8"), default="auto")


def _workload(options: argparse.Namespace) -> Workload:
    if given := [name for name in _FOR_SCRIPTS if getattr(options, name)]:
        names = [
            "a script" if name == "script" else f"--{name.replace('_', '-')}" for name in given
        ]
        raise RuntimeError(f"--serve does not go with {', '.join(names)}")
    lengths, requests = (options.input_tokens, options.output_tokens), options.concurrency
    if min(lengths) < 1 or not 1 <= requests <= STEP_TOKENS:
        raise RuntimeError(
            f"--input-tokens and --output-tokens must be at least 1, and --concurrency from 1 to "
            f"{STEP_TOKENS}, got {lengths[0]}, {lengths[1]} and {requests}"
        )
    if importlib.util.find_spec("transformers") is None:
        raise RuntimeError("--serve needs the model's definition: pip install transformers")
    model = os.path.expanduser(options.serve)
    return Workload(model, *lengths, requests, options.quantization, options.kv_cache_dtype)


def _measure(workload: Workload, devices: list[DeviceModel], ranks: int) -> list[Steps] | None:
    """It runs in a process of its own, whose `import torch` must find these variables."""
    os.environ.update(TORCH_PJRT_PLATFORM="cpu", TORCH_PJRT_CHECK_TARGET="", WORLD_SIZE=str(ranks))
    os.environ.update(RANK="0", LOCAL_RANK="0", TORCH_DEVICE_BACKEND_AUTOLOAD="1")
    from torch_pjrt._tools.plan.serving import dry_run

    return dry_run.measure(workload, devices, ranks)


def _plans(planner: Planner, workload: Workload, targets: list[Target], ranks: int) -> list[Plan]:
    print(f"Planning {', '.join(target.name for target in targets)}...", file=sys.stderr)
    devices = [planner.device_model(target) for target in targets]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(_measure, workload, devices, ranks).result()
    if found is None:
        print(f"{workload.model} does not split over {ranks} ranks.", file=sys.stderr)
        return []
    return [
        estimate(workload, target, device, steps, planner.price(target), ranks)
        for target, device, steps in zip(targets, devices, found, strict=True)
    ]


def plan(planner: Planner, targets: list[Target], chips: list[str]) -> int:
    """Each of `chips` is tried at growing sizes, until the weights and the requests' cache fit."""
    options = planner.options
    workload, plans = _workload(options), []
    for ranks in sorted({target.devices for target in targets}):
        plans += _plans(planner, workload, [t for t in targets if t.devices == ranks], ranks)
    searched: dict[str, Plan] = {}
    for ranks in _SEARCHED_RANKS:
        open_chips = [chip for chip in chips if not searched.get(chip, {}).get("fits")]
        tried = targets_with_ranks(open_chips, ranks, options.max_chips)
        if tried and (found := _plans(planner, workload, tried, ranks)):
            searched.update({t.generation: each for t, each in zip(tried, found, strict=True)})
    plans += [each for each in searched.values() if each not in plans]
    if not plans:
        raise RuntimeError(f"{workload.model} cannot be split over any of the targets")
    plans.sort(key=lambda p: (not p["fits"], p["cost"]["per_million_tokens"] or math.inf))
    if options.json:
        report = {"version": 1, "serve": dataclasses.asdict(workload), "targets": plans}
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    _show(workload, plans)
    return 0 if plans[0]["fits"] else 1


def _row(plan: Plan) -> list[Any]:
    held = [f"{plan['cache_tokens']:,}", f"{plan['cache_requests']:,}"]
    row = [plan["name"], plan["ranks"], display.size(plan["weight_bytes_per_rank"]), *held]
    if not plan["fits"]:
        return [*row, "Does not fit"]
    low, high = plan["tokens_per_second_range"]
    price = plan["cost"]["per_million_tokens"]
    return [
        *row,
        f"{plan['tokens_per_second']:,.0f} ({low:,.0f} to {high:,.0f})",
        *(
            display.duration(plan[f"{name}_seconds"])
            for name in ("first_token", "token", "request")
        ),
        "Give --price" if price is None else display.money(price),
    ]


def _show(workload: Workload, plans: list[Plan]) -> None:
    title = (
        f"{workload.model}: {workload.concurrency:,} requests at once, each of "
        f"{workload.input_tokens:,} tokens in and {workload.output_tokens:,} out"
    )
    headers = [
        "Target",
        "Ranks",
        "Weights a rank",
        "Cache, tokens",
        "Cache, requests",
        "Tokens out a second",
    ]
    headers += ["First token", "Each token", "A request", "A million tokens out"]
    display.show_table(title, headers, map(_row, plans))
    display.console().print("\nThese are estimates: nothing ran on a chip.")
