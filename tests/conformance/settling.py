"""Runs each OpInfo entry at changing sizes, and lists those that compile for every size.

python -m tests.conformance.settling [ENTRY ...]. With no names, it writes the list into the docs.
"""

import argparse
import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from rich.progress import track
from torch.utils._pytree import tree_leaves, tree_map

from .job import QUICK_XLA_FLAGS
from .operators import OPS
from .options import ROOT
from .pool import JOBS_PER_WORKER

# All are in one bucket. The third is the first to be padded, and the last two must compile nothing.
SIZES = (37, 47, 43, 59, 53, 61)
LARGEST_INPUT = 1 << 18
PAGE = ROOT / "docs/reference/unpadded.md"
TEXT = """\
# Ops that compile for each size

Most programs are [padded](device.md#sizes-that-vary) when their sizes vary. One that holds an op
below compiles again whenever the named size is new. So does an FFT whose own length varies.

`python -m tests.conformance.settling` writes this page. It takes one float32 sample of each of
PyTorch's OpInfo entries, and runs it with gradients at {sizes}, first along its input's
first dimension and then along its last. Every dimension of the sample that had that size changes
with it, so both sides of a square matrix do. Of the {tried} entries whose sample the CPU takes at
those sizes, {settled} compile nothing for the last two.

| Size that varies | Entries |
| --- | --- |
{rows}
"""


class Outcome(NamedTuple):
    entry: str
    tried: list[str]
    unsettled: list[str]
    wrong: list[str]


def resized(arguments: Any, old: int, new: int, numbers_too: bool) -> Any:
    """Repeats each tensor's slices, so that its values stay in the op's domain."""

    def resize(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return new if numbers_too and type(x) is int and x == old else x
        for dim in range(x.dim()):
            if x.size(dim) == old:
                x = x.index_select(dim, torch.arange(new) % old)
        return x

    return tree_map(resize, arguments)


def results(op: Any, arguments: Any, device: str) -> list[torch.Tensor]:
    def moved(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return device if isinstance(x, str) and x == "cpu" else x
        return x.to(device, copy=True).requires_grad_(
            x.is_floating_point() and op.supports_autograd
        )

    first, args, kwargs = tree_map(moved, arguments)
    made = [x for x in tree_leaves(op(first, *args, **kwargs)) if isinstance(x, torch.Tensor)]
    inputs = [x for x in tree_leaves(first) if getattr(x, "requires_grad", False)]
    if inputs and (outputs := [x for x in made if x.requires_grad]):
        seeds = [torch.ones_like(x) for x in outputs]
        made += torch.autograd.grad(outputs, inputs, seeds, materialize_grads=True)
    return [x.detach().cpu() for x in made]


def agree(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> bool:
    try:
        torch.testing.assert_close(actual, expected, rtol=1e-2, atol=1e-2, equal_nan=True)
    except AssertionError:
        return False
    return True


def _is_too_large(x: Any, old: int) -> bool:
    count = x.shape.count(old) if isinstance(x, torch.Tensor) else 0
    return count > 2 or (count > 0 and x.numel() * (max(SIZES) / old) ** count > LARGEST_INPUT)


def accepted_inputs(op: Any, dim: int) -> list[Any]:
    """The first sample that the CPU takes at every size, or nothing."""
    for sample in op.sample_inputs("cpu", torch.float32):
        arguments = sample.input, sample.args, sample.kwargs
        first = next((x for x in tree_leaves(arguments) if isinstance(x, torch.Tensor)), None)
        if first is None or first.dim() == 0 or first.size(dim) < 2 or first.numel() == 0:
            continue
        # A kernel that grew in three dimensions would take minutes to compile.
        if any(_is_too_large(x, first.size(dim)) for x in tree_leaves(arguments)):
            continue
        for numbers_too in (False, True):
            inputs = [resized(arguments, first.size(dim), size, numbers_too) for size in SIZES]
            try:
                for each in inputs:
                    results(op, each, "cpu")
            except Exception:
                continue
            return inputs
    return []


def run(entry: str) -> Outcome:
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    op, outcome, shapes = OPS[entry], Outcome(entry, [], [], []), []
    for name, dim in (("first", 0), ("last", -1)):
        inputs = accepted_inputs(op, dim)
        shape = [getattr(x, "shape", None) for x in tree_leaves(inputs)]
        if not inputs or shape in shapes:
            continue
        shapes.append(shape)
        counts, matches = [], []
        try:
            for each in inputs:
                matches.append(agree(results(op, each, "tpu"), results(op, each, "cpu")))
                counts.append(torch.tpu.counters()["compiles"])
        except Exception as error:
            if len(counts) >= 2:  # The exact programs ran, so padding is the cause.
                outcome.wrong.append(f"{name}: {error}")
            continue
        outcome.tried.append(name)
        if counts[-3] < counts[-2] < counts[-1]:
            outcome.unsettled.append(name)
        # Results that are random or not unique differ from the CPU's at the exact sizes too.
        elif all(matches[:2]) and not any(matches[2:]):
            outcome.wrong.append(f"{name}: the padded results differ from the CPU's")
    return outcome


def run_all(entries: list[str], workers: int) -> Iterator[Outcome]:
    """A worker that dies ends the run. `multiprocessing.Pool` would wait for it for ever."""
    for start in range(0, len(entries), JOBS_PER_WORKER):
        with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
            yield from pool.map(run, entries[start : start + JOBS_PER_WORKER])


def write_page(outcomes: list[Outcome]) -> None:
    tried = [outcome for outcome in outcomes if outcome.tried]
    kinds = {
        "Each that was tried": lambda o: o.unsettled == o.tried,
        "The first, but not the last": lambda o: o.unsettled == ["first"] != o.tried,
        "The last, but not the first": lambda o: o.unsettled == ["last"] != o.tried,
    }
    names = {
        kind: [f"`{o.entry}`" for o in sorted(filter(is_, tried))] for kind, is_ in kinds.items()
    }
    rows = [f"| {kind} | {', '.join(entries) or 'None'} |" for kind, entries in names.items()]
    PAGE.write_text(
        TEXT.format(
            sizes=f"the sizes {', '.join(map(str, SIZES))}",
            tried=len(tried),
            settled=sum(not outcome.unsettled for outcome in tried),
            rows="\n".join(rows),
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tests.conformance.settling", description=__doc__
    )
    parser.add_argument("entries", nargs="*", metavar="ENTRY")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options = parser.parse_args()
    if unknown := set(options.entries) - set(OPS):
        parser.error(f"unknown entries {sorted(unknown)}")
    os.environ.update(XLA_FLAGS=QUICK_XLA_FLAGS, TORCH_PJRT_CACHE_SIZE="0")
    torch.set_num_threads(1)
    entries = options.entries or sorted(OPS)
    logging.getLogger("torch_pjrt").setLevel(logging.ERROR)
    outcomes = []
    for outcome in track(run_all(entries, options.workers), total=len(entries)):
        outcomes.append(outcome)
        for name in outcome.unsettled:
            print(f"{outcome.entry} keeps compiling along its {name} dimension", flush=True)
        for message in outcome.wrong:
            print(f"{outcome.entry} is wrong along its {message}", flush=True)
    if not options.entries:
        write_page(outcomes)
    sys.exit(any(outcome.wrong for outcome in outcomes))


if __name__ == "__main__":
    main()
