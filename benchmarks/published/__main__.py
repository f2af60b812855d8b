"""Plans each published job, and prints the table of docs/reference/estimates.md."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.published.jobs import JOBS, VARIANTS
from torch_pjrt._tools.display import duration

EVERY = JOBS | VARIANTS


def plan_of(name: str, target: str, folder: Path) -> Any:
    report, job = folder / f"{name}.json", EVERY[name]
    script = f"benchmarks.published.{'decode' if job.decodes else 'train'}"
    command = [sys.executable, "-m", "torch_pjrt", "plan", f"--target={target}", f"--json={report}"]
    done = subprocess.run([*command, "-m", script, name], capture_output=True, text=True)
    if done.returncode > 1:  # 1 means that it does not fit, as without offloading many do not.
        sys.exit(f"{name} failed:\n{done.stdout}{done.stderr}")
    return json.loads(report.read_text())["targets"][0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="JOB", help=f"of {', '.join(EVERY)}")
    parser.add_argument("--reports", type=Path, metavar="DIR", help="keep each job's JSON here")
    parser.add_argument("--gpu", default="h100_500w", help="the chip to plan the GPU jobs for")
    options = parser.parse_args()
    if unknown := set(options.names) - EVERY.keys():
        parser.error(f"unknown jobs {sorted(unknown)}; --help lists them")
    print("| Job | Stack | Target | Measured | `tuned_seconds` | Error | `step_seconds` | Peak |")
    print("| --- " * 8 + "|")
    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.names or EVERY:
            job = EVERY[name]
            target = job.target.replace("h100_500w", options.gpu)
            plan = plan_of(name, target, options.reports or Path(scratch))
            error, is_published = plan["tuned_seconds"] / job.seconds - 1, name in JOBS
            errors += [error] if is_published else []
            peak = plan["peak_bytes_per_chip"] / 2**30
            stack, measured = (job.stack, duration(job.seconds)) if is_published else ("", "")
            cells = [job.label, stack, f"`{target}`", measured, duration(plan["tuned_seconds"])]
            cells += [f"{error:+.0%}" if is_published else "", duration(plan["step_seconds"])]
            cells.append(
                f"{peak:.1f} of {job.peak_gib} GiB, {peak / job.peak_gib - 1:+.0%}"
                if job.peak_gib
                else ""
            )
            print(f"| {' | '.join(cells)} |", flush=True)
    if sizes := [abs(error) for error in errors]:
        median = statistics.median(sizes)
        print(f"\nThe median error is {median:.0%}, and the largest {max(sizes):.0%}.")


if __name__ == "__main__":
    main()
