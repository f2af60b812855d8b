"""The hunter sees faults, shrinks them, and takes no rounding for one."""

import re
import subprocess
import sys

import pytest
import torch

from tests.hunter.oracle import first_wrong
from tests.hunter.program import Input, Program
from tests.hunter.search import search
from tests.hunter.trial import Finding, try_program
from tests.support import ROOT, run_for_json, sample

X = sample(5, 40)
CENTRED = X - X.mean(1, keepdim=True)
TIED = torch.stack([X[0], X[0].flip(0), X[0].roll(7)])


def judge(function, actual):
    return first_wrong([actual], [function()], lambda: [function()])


@pytest.mark.parametrize(
    ("function", "other"),
    [
        (lambda: CENTRED.sum(1), CENTRED.double().sum(1).float()),
        (lambda: 1 / CENTRED.sum(1), 1 / CENTRED.flip(1).cumsum(1)[:, -1]),
        (lambda: TIED.sum(1).argmax(), torch.tensor(2)),
        (lambda: torch.tensor([3e38, 3e38, -3e38]).sum(), torch.tensor(3e38)),
        (lambda: (torch.tensor(1e-30) * 1e-10).log(), torch.tensor(-torch.inf)),
        (lambda: X.bfloat16().add_(1.7), (X.bfloat16().float() + 1.7).bfloat16()),
    ],
    ids=["cancellation", "ill-conditioning", "tie", "overflow on the way", "subnormal", "number"],
)
def test_another_right_answer_is_no_fault(function, other):
    assert not torch.equal(function(), other)
    assert judge(function, other) is None


@pytest.mark.parametrize(
    ("function", "wrong"),
    [
        (lambda: X.exp().sum(), X.exp().sum() * 1.0001),
        (lambda: X.softmax(1)[0, 0], torch.tensor(torch.nan)),
        (lambda: (X * 1.7 - (X * 1.7).min()).min(), torch.tensor(-1e-8)),
        (lambda: torch.ones(3).argmax(), torch.tensor(1)),
        (lambda: torch.tensor(2**60), torch.tensor(2**60 + 1)),
    ],
    ids=["small", "NaN", "two roundings", "exact tie", "large integer"],
)
def test_a_wrong_answer_is_a_fault(function, wrong):
    assert judge(function, wrong) == (0, ())


def test_a_finding_shrinks():
    found = []

    def trial(program):
        # The first finding must be long enough to shrink.
        if ".flip(" in program.source() and (found or program.source().count(" = ") > 2):
            found.append(program)
            return Finding("", program.source())
        return None

    first, *_, last = search(0, count=500, trial=trial).findings
    assert last.script.count(" = ") <= 2 < first.script.count(" = ")


def test_a_finding_is_a_script_that_fails_alone():
    line = "t0 = x0.sum(0) + (x0.device.type == 'tpu' and len(x0) == 3)"
    x = Input("x0", ("n", "2"), torch.float32, (1, 0))
    finding = try_program(Program((x,), (line,), ("t0",), False, "eager", ((5, 1), (3, 1), (4, 1))))
    assert finding.words.startswith("With n=3, m=1 and normal values, t0 at [0] is")
    done = subprocess.run([sys.executable, "-c", finding.script], capture_output=True, text=True)
    assert "AssertionError: Scalars are not equal" in done.stderr


# What is padded depends on all that a process has run, so a hunt gets one of its own.
HUNT = """
    import json, sys
    from tests.hunter import operations
    from tests.hunter.search import search
    from torch_pjrt._base import _C

    steps = [getattr(operations, name) for name in sys.argv[2:]] or operations.OPERATIONS
    outcome = search(2027, count=int(sys.argv[1]), shrink_seconds=0, operations=steps)
    wrong = [f"{each.words}\\n{each.script}" for each in outcome.findings]
    print(json.dumps([outcome.programs, wrong, sorted(_C.padded_ops())]))
"""


def test_a_seeded_minute_finds_nothing():
    programs, wrong, _ = run_for_json(HUNT, 70)
    assert not wrong, wrong[0]
    assert programs == 70


@pytest.mark.slow
def test_a_longer_hunt_pads_every_op_that_has_a_rule():
    table = (ROOT / "csrc/stablehlo/passes/padding_rules.cc").read_text()
    lowerings = "".join(path.read_text() for path in (ROOT / "csrc/ops").rglob("*.cc"))
    rules = {
        *re.findall(r'\{"(\w+hlo\.\w+)",', table),
        *re.findall(r'composite\("(\w+)"', lowerings),
    }
    # The CPU plugin cannot run that op, so test_tpu_programs.py has its rule.
    rules.remove("chlo.ragged_dot")
    # A general hunt reaches these steps' rules only by luck.
    rare = "library_call", "large_convolution", "top", "attention_in_blocks"
    hunts = [run_for_json(HUNT, *args, timeout=1200) for args in ([250], [50, *rare])]
    for _, wrong, _ in hunts:
        assert not wrong, wrong[0]
    assert {"chlo.top_k", "scan"} <= rules <= {op for *_, padded in hunts for op in padded}
