"""Writes docs/reference/coverage.md from a full sweep."""

import os
import platform
from collections import defaultdict
from collections.abc import Iterable

import torch

from .compare import CPU_ERROR_FACTOR
from .distributions import SIZE
from .job import QUICK_XLA_FLAGS, TARGET
from .options import ROOT, VARIANTS
from .report import KNOWN_FAILURES, Case, rows_of, table
from .special_cases import RECONSTRUCTION, WIDER_TOLERANCE

PAGE = """\
# Operator coverage

`make conformance` runs the test databases of PyTorch {version} on the device, compares the results
with the CPU's and writes this page. The device ran on {device}, on {cores} {machine} cores,
in {minutes:.0f} core-minutes. {target_note}

{table}

A case is one entry in one dtype, and a trial is one call of it. A case is *native* if every trial
is right and no op fell back to the CPU. In the `errors` suite a case is one bad input, and *native*
means that it raises the CPU's exception type. *Left out* counts what could not be checked: see the method.

## Method

| Suite | What runs |
| --- | --- |
| `ops`, `foreach` | OpInfo. Up to 10 seeded samples an entry in float32, with gradients, and 3 in other dtypes. {variants} of them also run in place, with `out=`, and on non-contiguous inputs. |
| `errors` | OpInfo's error inputs, up to the next synchronisation. |
| `modules` | ModuleInfo. Outputs, gradients and buffers on up to 10 samples. |
| `optimizers` | OptimizerInfo. Parameters and state after 3 steps, in every configuration and implementation. |
| `padding` | OpInfo in float32, with gradients, one sample at a time, so that later samples are padded. |
| `sparse` | OpInfo's sparse samples, or its dense ones converted, for each layout that an entry supports, sampled as `ops` is. Results are compared in dense form, and must have the CPU's layout and valid indices. |
| `target` | One sample an entry, with gradients in float32, under `TORCH_PJRT_CHECK_TARGET={target}`. |

- **Left out:** sparse samples in the other suites, samples or gradients that the CPU rejects, the values of random and uninitialised results, and in
  `padding` an entry's samples if it has under three. `-v` lists each with its cause. `tests/conformance/counts.toml` pins the trials,
  cases and what is left out in each row, so a sweep that loses a sample fails. CUDA-only entries are not run.
- **Compile options:** two float32 samples an entry, and all of `errors` and `target`, use the shipped ones. The rest use
  `XLA_FLAGS="{flags}"`.
- **Metadata:** shapes and dtypes equal the CPU's, and a result is contiguous if the CPU's is.
- **Tolerances:** integers and booleans are exact. Floats use the defaults of `torch.testing.assert_close`, widened by the
  entry's own overrides for the CPU or CUDA. The CPU rounds too, so an element that misses is compared with the same call in
  float64, and may be off by that tolerance plus {factor} times the CPU's own error. Unless the op is elementwise, the CPU's error
  and the relative tolerance are taken at their largest over the tensor, because terms cancel.
- **Random ops:** samples by shape and dtype, and a draw of up to {draw:,} values by a two-sample Kolmogorov-Smirnov test.
- **Uninitialised results:** by shape and dtype.
- **Results that are not unique,** by reconstruction: {reconstructed}.

To run a part, name it: `python -m tests.conformance -s ops -d float32 'linalg\\..*'`. `--resume` continues an interrupted
run, and `--help` lists the other options.
"""  # noqa: E501


def _section(title: str, header: list[str], rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]]
    return f"\n## {title}\n\n" + ("\n".join(lines) if rows else "None.") + "\n"


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(set(names)))


def write(cases: dict[str, Case]) -> None:
    fallbacks, failures, wider = defaultdict(list), defaultdict(list), defaultdict(list)
    for name, case in cases.items():
        if case.unexcused:
            failures[f"Unexplained ({case.status})."].append(name)
        for op in case.fallbacks:
            fallbacks[op].append(case.results[0].job)
    for known in KNOWN_FAILURES:
        failures[known.reason].append(known.case)
    for (entry, dtype), (rtol, atol, reason) in WIDER_TOLERANCE.items():
        wider[f"{rtol:g}", f"{atol:g}", reason].append(f"{entry} {str(dtype).split('.')[1]}")
    rows = rows_of(cases)
    page = PAGE.format(
        version=torch.__version__.split("+")[0],
        device=torch.get_device_module("tpu").get_device_name(),
        cores=os.cpu_count(),
        machine=platform.machine(),
        minutes=sum(result.seconds for case in cases.values() for result in case.results) / 60,
        target_note="The `target` suite compiles for a TPU; it does not run on one."
        if any(row.suite == "target" for row in rows)
        else "The `target` suite was not run, as it needs libtpu.",
        table=table(rows),
        variants=VARIANTS,
        target=TARGET,
        flags=QUICK_XLA_FLAGS,
        factor=CPU_ERROR_FACTOR,
        draw=SIZE,
        reconstructed=_names(RECONSTRUCTION),
    )
    page += _section(
        "Ops that fall back to the CPU",
        ["Op", "Entries", "Dtypes"],
        [
            [f"`{op}`", _names(j.entry for j in jobs), ", ".join(sorted({j.dtype for j in jobs}))]
            for op, jobs in sorted(fallbacks.items())
        ],
    )
    page += _section(
        "Known failures", ["Cases", "Reason"], [[_names(n), why] for why, n in failures.items()]
    )
    page += _section(
        "Wider tolerances",
        ["Entries", "rtol", "atol", "Reason"],
        [[_names(names), *rest] for rest, names in wider.items()],
    )
    (ROOT / "docs").mkdir(exist_ok=True)
    (ROOT / "docs/reference/coverage.md").write_text(page)
