"""The command line."""

import argparse
import os
from dataclasses import dataclass
from pathlib import Path

from tests import has_libtpu

ROOT = Path(__file__).parents[2]
SUITES = ("ops", "foreach", "errors", "modules", "optimizers", "padding", "sparse", "target")
VARIANTS = 2

USAGE = """
examples:
  python -m tests.conformance                          everything; writes docs/reference/coverage.md
  python -m tests.conformance -s ops -d float32 'fft\\..*' softmax
  python -m tests.conformance -s ops,errors --retry 'linalg\\..*'

suites:
  ops, foreach  OpInfo: values, gradients, in place, out= and non-contiguous inputs
  errors        OpInfo's error inputs raise the CPU's exception type
  modules       ModuleInfo: outputs, gradients and buffers
  optimizers    OptimizerInfo: parameters and state
  padding       OpInfo one sample at a time, so that sizes are seen to vary
  sparse        OpInfo's sparse samples; an entry is an op in a layout, such as add.csr
  target        one sample of each OpInfo entry compiles for a v6e; it needs libtpu

Results that are not unique and wider tolerances are in tests/conformance/special_cases.py,
the pinned counts in tests/conformance/counts.toml, and known failures in tests/known_failures.toml.
"""


@dataclass
class Options:
    names: list[str]
    suites: list[str]
    dtypes: list[str]
    samples: int | None
    variants: int
    gradients: bool
    compile: str
    device: str
    as_tpu: bool
    workers: int
    timeout: float
    results: Path
    resume: bool
    retry: bool
    list: bool
    verbose: bool

    @property
    def standard_samples(self) -> bool:
        """Whether each case has the samples of the full sweep, which the pinned counts refer to."""
        sampling = (self.samples, self.variants, self.gradients, self.compile)
        return sampling == (None, VARIANTS, False, "mixed")

    @property
    def full_sweep(self) -> bool:
        everything = not self.names and not self.dtypes and self.suites == _runnable(self.device)
        return everything and self.standard_samples and self.device == "tpu"


def _runnable(device: str) -> list[str]:
    return [suite for suite in SUITES if suite != "target" or device != "tpu" or has_libtpu()]


def _comma_separated(text: str) -> list[str]:
    return text.split(",")


def parse() -> Options:
    parser = argparse.ArgumentParser(
        prog="python -m tests.conformance",
        description="Runs PyTorch's own test databases on the device against the CPU.",
        epilog=USAGE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", help="regular expressions that match whole entry names (default: all)")
    add("-s", "--suites", type=_comma_separated, help="with commas (default: all that can run)")
    add(
        "-d",
        "--dtypes",
        type=_comma_separated,
        default=[],
        help="with commas, such as float32,bool",
    )
    add("-n", "--samples", type=int, help="an entry (default: 10 in float32, otherwise 3)")
    add(
        "--variants", type=int, default=VARIANTS, help="samples for each of in place, out=, strided"
    )
    add("--gradients", action="store_true", help="in every dtype, not only float32")
    add(
        "--compile",
        choices=("mixed", "quick", "shipped"),
        default="mixed",
        help="XLA's options (default: shipped for two float32 samples, quick for the rest)",
    )
    add(
        "--device",
        choices=("tpu", "cpu", "none"),
        default="tpu",
        help="cpu tests the runner itself, and none only counts the samples",
    )
    add("--as-tpu", action="store_true", help="run a TPU's lowerings, through the stand-in plugin")
    add("-j", "--workers", type=int, default=len(os.sched_getaffinity(0)), help="default: cores")
    add("--timeout", type=float, default=180, help="seconds after which a job counts as hung")
    add("--results", type=Path, default=ROOT / "build/conformance.jsonl", help="the results file")
    add("--resume", action="store_true", help="keep every result in the results file")
    add("--retry", action="store_true", help="keep only the native results in the results file")
    add("--list", action="store_true", help="print the selected cases and stop")
    add(
        "-v",
        "--verbose",
        action="store_true",
        help="print every case, and what failed or was left out",
    )
    options = Options(**vars(parser.parse_args()))
    options.suites = options.suites or _runnable(options.device)
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite is named {min(unknown)}; choose from {', '.join(SUITES)}")
    if set(options.suites) - set(_runnable(options.device)):
        parser.error("the target suite needs libtpu, which is not installed")
    return options
