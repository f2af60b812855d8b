"""Times each workload on "tpu" beside its peers.

Each warms up once from an empty cache. They then take turns for five rounds, and a ratio is the
median over the rounds, so that a machine whose speed drifts treats them alike.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import IO, Any, NamedTuple

from rich.console import Console
from rich.table import Table

NAMES = ["mlp", "gpt", "resnet", "bert", "generate", "smollm1", "smollm4", "smollm16", "ops"]
TIE = 0.05


class Kind(NamedTuple):
    label: str
    device: str
    style: str
    workloads: list[str]


KINDS = {
    "eager": Kind("torch-pjrt", "tpu", "eager", NAMES),
    "compiled": Kind("torch-pjrt, compiled", "tpu", "compiled", NAMES[:5]),
    "captured": Kind("torch-pjrt, captured", "tpu", "captured", NAMES[:1]),
    "cpu": Kind("CPU eager", "cpu", "eager", NAMES),
    "inductor": Kind("CPU Inductor", "cpu", "compiled", NAMES[:4]),
    "jax": Kind("Hand-written JAX", "tpu", "jax", NAMES[:3]),
    "xla": Kind("PyTorch/XLA", "xla", "eager", NAMES[:5]),
    "cuda": Kind("CUDA eager", "cuda", "eager", NAMES),
}


class Contender:
    def __init__(self, stack: contextlib.ExitStack, python: str, kind: Kind, name: str) -> None:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        env = {**os.environ, "TORCH_PJRT_CACHE_DIR": folder, "TORCHINDUCTOR_CACHE_DIR": folder}
        if kind.device != "tpu":
            env.update(TORCH_DEVICE_BACKEND_AUTOLOAD="0", PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")
        self.log: IO[str] = stack.enter_context(Path(folder, "log").open("w+"))  # noqa: SIM115
        self.process = stack.enter_context(
            subprocess.Popen(
                [python, "-m", "benchmarks.contender", kind.device, kind.style, name],
                cwd=Path(__file__).parent.parent,
                env=env,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                text=True,
            )
        )
        self.warm_up = self.reply()
        self.rounds: list[dict[str, Any]] = []

    def reply(self) -> Any:
        assert self.process.stdout
        if line := self.process.stdout.readline():
            return json.loads(line)
        self.log.seek(0)
        sys.exit(f"{self.process.args!r} failed:\n{self.log.read()}")

    def run_round(self) -> None:
        print(file=self.process.stdin, flush=True)
        self.rounds.append(self.reply())

    def row(self, ours: "Contender") -> list[str]:
        pairs = zip(ours.rounds, self.rounds, strict=True)
        ratio = statistics.median(mine["median"] / theirs["median"] for mine, theirs in pairs)
        verdict = "tie" if abs(ratio - 1) <= TIE else "faster" if ratio < 1 else "slower"
        counted = "compiles" in self.warm_up
        return [
            f"{self.warm_up['total']:.2f}",
            f"{statistics.median(r['median'] for r in self.rounds) * 1e3:.2f}",
            "" if self is ours else f"{ratio:.2f} ({verdict})",
            f"{self.warm_up['compiles']} + {sum(r['compiles'] for r in self.rounds)}"
            if counted
            else "",
            f"{self.rounds[-1]['launches']:.0f}" if counted else "",
        ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=f"of {', '.join(NAMES)}")
    parser.add_argument("--xla-python", help="the Python of an environment with torch-xla")
    parser.add_argument(
        "--peers",
        type=lambda text: text.split(","),
        default="compiled,captured,cpu,inductor,jax",
        help="of compiled, captured, cpu, inductor, jax and cuda (default: %(default)s)",
    )
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"unknown workloads {sorted(unknown)}; choose from {', '.join(NAMES)}")
    if options.rounds < 1:
        parser.error(f"--rounds must be at least 1, got {options.rounds}")
    if unknown := set(options.peers) - (KINDS.keys() - {"xla"}):
        parser.error(f"unknown peers {sorted(unknown)}; --help lists them")
    pythons = dict.fromkeys(["eager", *options.peers], sys.executable)
    if options.xla_python:
        if not os.access(options.xla_python, os.X_OK):
            parser.error(f"--xla-python must name a program, got {options.xla_python!r}")
        pythons["xla"] = os.path.abspath(options.xla_python)

    console = Console(width=None if sys.stdout.isatty() else 120)
    table = Table("Workload", "Contender", "Warm-up, s", "Step, ms", "Ours / theirs")
    table.add_column("Compiles, cold + warm")
    table.add_column("Launches a step")
    for name in options.names or NAMES:
        with contextlib.ExitStack() as stack, console.status(f"Timing {name}"):
            field = {
                kind: Contender(stack, python, KINDS[kind], name)
                for kind, python in pythons.items()
                if name in KINDS[kind].workloads
            }
            for _ in range(options.rounds):
                for contender in field.values():
                    contender.run_round()
        for kind, contender in field.items():
            table.add_row(name, KINDS[kind].label, *contender.row(field["eager"]))
        table.add_section()
    console.print(table)


if __name__ == "__main__":
    main()
