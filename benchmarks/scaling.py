"""How the host's time for a warm step grows with the number of parameters, and of ops."""

import time
from collections.abc import Callable

import torch


def parameters(count: int) -> Callable[[], None]:
    weights = [torch.ones(8, device="tpu", requires_grad=True) for _ in range(count)]
    optimizer, gradient = torch.optim.AdamW(weights), torch.ones(8, device="tpu")

    def step() -> None:
        for weight in weights:
            weight.grad = gradient.clone()
        optimizer.step()

    return step


def ops(count: int) -> Callable[[], None]:
    start = torch.ones(8, device="tpu", requires_grad=True)

    def step() -> None:
        x = start
        for _ in range(count // 2):
            x = (x * 1.5).sin()
        x.sum().backward()

    return step


def seconds(step: Callable[[], None]) -> float:
    """The processor time of all threads, so the plugin's share counts too."""
    times = []
    for _ in range(8):
        start = time.process_time()
        step()
        torch.accelerator.synchronize()
        times.append(time.process_time() - start)
    return min(times[3:])


def main() -> None:
    for make, counts in ((parameters, (30, 300, 3000)), (ops, (300, 3000, 30000))):
        times = [seconds(make(count)) for count in counts]
        for count, taken, before in zip(counts, times, [None, *times], strict=False):
            growth = f", {taken / before:.1f} times the last" if before else ""
            print(f"{count:>6,} {make.__name__}: {taken * 1e3:.1f} ms{growth}", flush=True)


if __name__ == "__main__":
    main()
