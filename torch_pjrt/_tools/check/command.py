"""The options and the report of `torch-pjrt check`."""

import argparse
import dataclasses
import json
import os
from typing import Any

from torch_pjrt._cuda import libraries
from torch_pjrt._platform import discovery
from torch_pjrt._platform.targets import parse_any_target
from torch_pjrt._tools import child, triton_costs
from torch_pjrt._tools.check import sources
from torch_pjrt._tools.device_model import model_of
from torch_pjrt._tools.display import console, lines_of, place, show_table

_KINDS = ["fallback", "refused", "emulated", "recompile", "stall", "copy", "differs"]
_DEFAULT_TARGET = "v6e-1"


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", help=f"such as v5p-8, h100-1 or trn2-1 (default: {_DEFAULT_TARGET})"
    )
    parser.add_argument(
        "--compare",
        action="store_true",
        help="run the script again, and find the first result that differs from the CPU's",
    )
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        choices=_KINDS,
        help="report this kind of problem, but do not fail for it; may be repeated",
    )
    parser.add_argument("--json", type=child.output_file, metavar="FILE", help="write the report")
    child.declare_script(parser)
    parser.set_defaults(act=_check)


def _check(options: argparse.Namespace) -> int:
    target = parse_any_target(options.target or _DEFAULT_TARGET)
    compiles = target.platform == "tpu" and discovery.has_libtpu()
    request = {
        "tool": "check",
        "target": target.name,
        "generation": target.generation,
        "model": dataclasses.asdict(model_of(target)),
        "compiles": compiles,
        "compares": False,
    }
    checked = target.name if compiles else ""
    status, reports = child.observe(options, request, TORCH_PJRT_CHECK_TARGET=checked)
    if options.compare and status == 0:
        status, more = child.observe(options, {**request, "compares": True})
        reports += more

    files = {os.path.abspath(file) for report in reports for file in report["files"]}
    if not options.is_module and options.script[0].endswith(".py"):
        files.add(os.path.abspath(options.script[0]))
    imported, lines = sources.scan(files)
    # Ranks find the same things, and a line has many ops.
    found: dict[tuple[str, str, str], str] = {}
    for kind, line, message, library_line in (row for each in reports for row in each["findings"]):
        found.setdefault((kind, line, library_line), message)
    replaced = {asked: pair for each in reports for asked, pair in each["substitutions"].items()}
    kernels = {(k["name"], k["line"]): k for each in reports for k in each["triton_kernels"]}
    report = {
        "version": 1,
        "target": target.name,
        "compiled_for_target": compiles,
        "script_status": status,
        "used_device": any(report["used_device"] for report in reports),
        "problems": [
            {"kind": kind, "line": line, "library_line": library_line, "message": message}
            for (kind, line, library_line), message in found.items()
        ],
        "substitutions": [
            {"asked": asked, "given": given, "line": line}
            for asked, (given, line) in replaced.items()
        ],
        "triton_kernels": [*kernels.values()],
        "lines_to_change": lines,
        "libraries": libraries.describe(imported),
    }
    if options.json:
        options.json.write_text(json.dumps(report, indent=2) + "\n")
    _show(report)
    if status != 0:
        return child.SCRIPT_FAILED
    return 1 if not report["used_device"] or {k for k, *_ in found} - {*options.allow} else 0


def _show(report: dict[str, Any]) -> None:
    problems = [(p["kind"], lines_of(p), p["message"]) for p in report["problems"]]
    show_table("Problems", ["Kind", "Line", "What happened"], problems)
    replaced = [(s["asked"], place(s["line"]), s["given"]) for s in report["substitutions"]]
    show_table("Substitutions", ["Asked for", "Line", "Given"], replaced)
    kernels = [triton_costs.as_text(kernel) for kernel in report["triton_kernels"]]
    show_table(f"Triton kernels, on {report['target']}", triton_costs.HEADERS, kernels)
    show_table(
        "Lines to change, to do without `torch-pjrt run`",
        ["Line", "Code", "Change"],
        [(place(row["line"]), row["code"], row["change"]) for row in report["lines_to_change"]],
    )
    rows = [[*library.values()] for library in report["libraries"]]
    show_table("Libraries", ["Name", "Version", "Status", "Note"], rows)
    if report["script_status"] != 0:
        verdict = (
            f"The script failed with status {report['script_status']}, so the check is partial."
        )
    elif not report["used_device"]:
        verdict = 'The script put nothing on "cuda" or "tpu", so nothing was checked.'
    elif problems:
        verdict = f"Problems found: {len(problems)}."
    else:
        verdict = "No problems found."
    if report["compiled_for_target"]:
        verdict += f" libtpu was given every program, for {report['target']}."
    else:
        verdict += (
            f" No compiler for {report['target']} saw the programs, so nothing was compiled for it:"
            " they were checked against a table of what that compiler refuses or emulates."
        )
    console().print(f"\n{verdict}")
