"""Fuzzes each parser of the package with Atheris, all at once.

usage: python -m tests.fuzz SECONDS [TARGET]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import atheris

from tests.support import ROOT


def fuzz(seconds, name):
    from tests.fuzz.targets import TARGETS

    with tempfile.TemporaryDirectory() as folder:
        parse, seeds = TARGETS[name](Path(folder))
        for module in list(sys.modules.values()):
            if getattr(module, "__name__", "").startswith("torch_pjrt"):
                instrument(module, vars(module).values())
        corpus = Path(folder, "corpus")
        corpus.mkdir()
        for number, seed in enumerate(seeds):
            (corpus / str(number)).write_bytes(seed)
        options = [f"-max_total_time={seconds}", "-timeout=30", f"-artifact_prefix={ROOT}/build/"]
        atheris.Setup(
            [name, str(corpus), "-rss_limit_mb=4096", *options], atheris.instrument_func(parse)
        )
        atheris.Fuzz()


def instrument(module, members):
    for member in list(members):
        if getattr(member, "__module__", None) == module.__name__:
            if isinstance(member, type):
                instrument(module, vars(member).values())
            elif hasattr(member, "__code__"):
                atheris.instrument_func(member)


def fuzz_all(seconds):
    from tests.fuzz.targets import TARGETS

    running = {}
    for name in TARGETS:
        translated = ["-m", "torch_pjrt", "run"] if name == "device_names" else []
        log = ROOT / "build" / f"fuzz_{name}.log"
        with log.open("w") as output:
            command = [sys.executable, *translated, "-m", "tests.fuzz", seconds, name]
            running[log] = subprocess.Popen(command, stdout=output, stderr=output)
    failed = [log for log, process in running.items() if process.wait() != 0]
    for log in running:
        lines = log.read_text(errors="replace").splitlines()
        print(log.stem, *lines[-25 if log in failed else -1 :], sep="\n  ")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    (fuzz if sys.argv[2:] else fuzz_all)(*sys.argv[1:])
