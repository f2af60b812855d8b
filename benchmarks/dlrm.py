"""Times a step of examples/train_dlrm.py, on "tpu" and on the CPU, taking turns.

python -m benchmarks.dlrm
"""

import argparse
import itertools
import statistics
from collections.abc import Callable

import torch

from benchmarks.contender import timed
from examples import train_dlrm

WARM_UP, STEPS, ROUNDS = 40, 30, 7


def timer(
    options: argparse.Namespace, optimizer: str, rows: int, device: str
) -> Callable[[], float]:
    generator = torch.Generator().manual_seed(0)
    step = train_dlrm.make_step(train_dlrm.DLRM(options.tables, rows), optimizer, device)

    def median(steps: int = STEPS) -> float:
        sizes = options.batch, options.tables, rows
        batches = iter([train_dlrm.generate(*sizes, generator) for _ in range(steps)])
        return statistics.median(timed(lambda: step(next(batches)), device) for _ in range(steps))

    median(WARM_UP)
    return median


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("optimizers", nargs="*", default=[*train_dlrm.OPTIMIZERS])
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--tables", type=int, default=2)
    parser.add_argument("--batch", type=int, default=2048)
    options = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()  # The default, which PyTorch warns of.
    for optimizer in options.optimizers:
        contenders = list(itertools.product(options.rows, ("tpu", "cpu")))
        timers = [timer(options, optimizer, *contender) for contender in contenders]
        rounds = [[median() for median in timers] for _ in range(ROUNDS)]
        times = [statistics.median(column) * 1e3 for column in zip(*rounds, strict=True)]
        for rows, ours, theirs in zip(options.rows, times[::2], times[1::2], strict=True):
            print(
                f"{optimizer}, {rows:,} rows: torch-pjrt {ours:.1f} ms, CPU {theirs:.1f} ms, "
                f"ratio {ours / theirs:.2f}"
            )
        del timers


if __name__ == "__main__":
    main()
