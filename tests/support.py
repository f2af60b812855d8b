"""What the tests share. The reference is the same code on the CPU."""

import contextlib
import gc
import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import torch

DEVICE = "tpu"
ROOT = Path(__file__).parent.parent


def sync():
    torch.tpu.synchronize()


def sample(*shape, seed=0):
    """Repeatable normal values on the CPU, drawn without touching the default generators."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_close(actual, expected, rtol=1e-4, atol=1e-5):
    torch.testing.assert_close(
        actual, expected, rtol=rtol, atol=atol, equal_nan=True, check_device=False
    )


def assert_matches_cpu(fn, **tolerances):
    """`fn(device)` gives a tensor or several; compares their dtypes, shapes and values."""

    def results(device):
        made = fn(device)
        tensors = [made] if isinstance(made, torch.Tensor) else list(made)
        assert tensors
        assert {tensor.device.type for tensor in tensors} == {device}
        return [tensor.detach().cpu() for tensor in tensors]

    expected = results("cpu")
    assert_close(results(DEVICE), expected, **tolerances)


@contextlib.contextmanager
def counting():
    """Gives a dict that, after the block, holds how far each counter moved.

    Its "programs" are the new ones, whether compiled or loaded from disk.
    """
    sync()
    start, moved = torch.tpu.counters(), {}
    yield moved
    sync()
    for name, total in torch.tpu.counters().items():
        moved[name] = total - start[name]
    moved["programs"] = moved["compiles"] + moved["cache_loads"]


def live_bytes():
    gc.collect()
    return torch.tpu.memory_allocated()


def run_python(code, *args, env=None, timeout=300):
    """Runs code in a new interpreter, which must succeed. A variable set to None is removed."""
    merged = {**os.environ, **(env or {})}
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, args)],
        env={name: str(value) for name, value in merged.items() if value is not None},
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def run_for_json(code, *args, **options):
    """The same, for code whose last line of output is JSON."""
    return json.loads(run_python(code, *args, **options).stdout.splitlines()[-1])
