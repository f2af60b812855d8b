"""Runs a checkout's tests on one device, and keeps the outcomes."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.conformance.job import QUICK_XLA_FLAGS

_PYTEST_FINISHED = (0, 1, 5)  # All passed, some failed, none was left.


def read(path):
    """Each test's latest record."""
    lines = path.read_text().splitlines() if path.exists() else []
    return {record["test"]: record for record in map(json.loads, lines)}


def _environment(device, folder):
    return {
        # Compiling takes most of the time, and these programs each run once or twice.
        "XLA_FLAGS": QUICK_XLA_FLAGS,
        "TORCH_PJRT_CACHE_DIR": str(folder / "cache"),
        "TORCH_PJRT_PLATFORM": "cpu",
        "TORCH_PJRT_FALLBACK": "error",
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        **os.environ,
        "TPU_SKIP_MDS_QUERY": "1",
        "TORCH_DEVICE_BACKEND_AUTOLOAD": "0" if device == "cpu" else "1",
        "TRANSFORMERS_TEST_DEVICE": device,
        "PYTHONPATH": str(Path(__file__).parent / "plugin"),
    }


def run(checkout, arguments, device, folder, leave_out):
    """Runs the tests that are not in `leave_out`, going on after one that ends the process."""
    outcomes, left_out = folder / f"{device}.jsonl", folder / f"{device}-left-out.json"
    log = folder / f"{device}.log"
    leave_out = set(leave_out)
    command = [sys.executable, "-m", "pytest", "-p", "record_outcomes", "-p", "no:cacheprovider"]
    command += [f"--outcomes={outcomes}", f"--leave-out={left_out}", "--tb=short", *arguments]
    outcomes.touch()
    with log.open("w") as output:
        while True:
            left_out.write_text(json.dumps(sorted(leave_out)))
            before = len(outcomes.read_text().splitlines())
            status = subprocess.run(
                command,
                cwd=checkout,
                env=_environment(device, folder),
                stdout=output,
                stderr=subprocess.STDOUT,
            ).returncode
            if status in _PYTEST_FINISHED:
                return read(outcomes)
            new = outcomes.read_text().splitlines()[before:]
            if not new:
                sys.exit(
                    f"pytest ran no test on {device} and ended with status {status}: see {log}"
                )
            leave_out |= {json.loads(line)["test"] for line in new}
