"""One workload in a process of its own: python -m benchmarks.contender DEVICE STYLE NAME

It warms up and prints a line of JSON, then times a round for each line of input.
"""

import json
import statistics
import sys
import time

import torch
import transformers

from benchmarks.workloads import WORKLOADS, Step


def timed(step: Step, device: str) -> float:
    start = time.perf_counter()
    result = step()
    if device == "xla":
        sys.modules["torch_xla"].sync(wait=True)
    result.item()
    if device == "tpu":  # A read does not wait for the optimizer.
        torch.accelerator.synchronize()
    return time.perf_counter() - start


def counts(device: str) -> tuple[int, int] | None:
    """Compiles and launches so far."""
    if device == "tpu":
        counters = torch.get_device_module("tpu").counters()
        return counters["compiles"], counters["launches"]
    if device == "xla":
        from torch_xla.debug.metrics import metric_data

        return (metric_data("CompileTime") or [0])[0], (metric_data("ExecuteTime") or [0])[0]
    return None


def measure(step: Step, device: str, steps: int) -> str:
    before = counts(device)
    seconds = [timed(step, device) for _ in range(steps)]
    after = counts(device)
    report = {"total": sum(seconds), "median": statistics.median(seconds)}
    if before and after:
        report.update(compiles=after[0] - before[0], launches=(after[1] - before[1]) / steps)
    return json.dumps(report)


def main(device: str, style: str, name: str) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    if device == "xla":
        import torch_xla  # noqa: F401
    workload = WORKLOADS[name]
    torch.manual_seed(0)
    if style == "jax":
        from benchmarks.jax_steps import STEPS

        step = STEPS[name]()
    else:
        step = workload.build(device, style)
    print(measure(step, device, workload.warm_up_steps), file=replies, flush=True)
    for _ in sys.stdin:
        print(measure(step, device, workload.timed_steps), file=replies, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
