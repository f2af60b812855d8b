"""Sets `plan`'s calibrated step time beside the measured one, for the five workloads."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.__main__ import KINDS, NAMES, Contender

_TOOL = [sys.executable, "-m", "torch_pjrt"]
_PLANNED_STEPS = 30


def measured_seconds(name: str) -> float:
    with contextlib.ExitStack() as stack:
        contender = Contender(stack, sys.executable, KINDS["eager"], name)
        for _ in range(3):
            contender.run_round()
    return float(statistics.median(each["median"] for each in contender.rounds))


def planned_seconds(name: str, calibration: Path, report: Path) -> float:
    options = [f"--calibration={calibration}", "--max-chips=1", f"--json={report}"]
    script = ["-m", "benchmarks.calibrated", f"--steps-of={name}"]
    subprocess.run([*_TOOL, "plan", *options, *script], check=True, capture_output=True)
    plan = json.loads(report.read_text())["targets"][0]
    # This workload's step is a whole request.
    return float(plan["serving"]["request_seconds"] if plan["serving"] else plan["step_seconds"])


def run_steps(name: str) -> None:
    from benchmarks.workloads import WORKLOADS

    step = WORKLOADS[name].build("tpu", "eager")
    for _ in range(_PLANNED_STEPS):
        step().item()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.calibrated", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", default=NAMES[:5])
    parser.add_argument("--calibration", type=Path, help="default: run selftest --bench first")
    parser.add_argument("--steps-of", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps_of:
        return run_steps(options.steps_of)
    errors = []
    with tempfile.TemporaryDirectory() as folder:
        calibration = options.calibration or Path(folder, "calibration.json")
        if not options.calibration:
            subprocess.run([*_TOOL, "selftest", f"--bench={calibration}"], check=True)
        print("\n| Workload | Measured, ms | Planned, ms | Error |\n| --- | --- | --- | --- |")
        for name in options.names:
            measured = measured_seconds(name)
            planned = planned_seconds(name, calibration, Path(folder, "plan.json"))
            errors.append(planned / measured - 1)
            print(
                f"| `{name}` | {measured * 1e3:.3g} | {planned * 1e3:.3g} | {errors[-1]:+.0%} |",
                flush=True,
            )
    print(f"\nThe median error is {statistics.median(map(abs, errors)):.0%}.")


if __name__ == "__main__":
    main()
