"""Prints our count of a step's products, and XLA's cost analysis of the same lines of text.

XLA gives one total for a program, so each dot and convolution is compiled in one that has no other
op. The stand-in plugin, as libtpu, passes it to the CPU plugin.
"""

import json
import re
import sys
from collections import Counter

from benchmarks.workloads import WORKLOADS
from torch_pjrt._base import _C
from torch_pjrt._device import _state
from torch_pjrt._platform.targets import parse_target
from torch_pjrt._tools.device_model import model_of
from torch_pjrt._tools.journal import take_launches
from torch_pjrt._tools.plan.estimation.figures import figures_of

PRODUCT = re.compile(
    r'= ("stablehlo\.(?:dot_general|convolution)")\(.*?\)(.* : \((.*?), (.*?)\) -> \((.*)\))'
)


def products_of(text):
    bodies = dict(re.findall(r"func\.func [^@]*@(\w+)(.*?)(?=func\.func|\Z)", text, re.DOTALL))
    for callee in re.findall(r"callee = @(\w+)", bodies["main"]):
        yield from PRODUCT.findall(bodies[callee])


def plugins_count(op, rest, left, right, result):
    text = f"func.func @main(%a: {left}, %b: {right}) -> {result} {{\n%c = {op}(%a, %b){rest}\n"
    return figures_of(f"{text}return %c : {result}\n}}").flops


def main():
    _state.keep_journal(1 << 10)
    device, counts = model_of(parse_target("v6e-1")).core(), {}
    for name in sys.argv[1:]:
        step = WORKLOADS[name].build("tpu", "eager")
        take_launches()
        step().item()
        programs = [entry.program for entry in take_launches()]
        products = Counter(
            product for program in programs for product in products_of(program.text())
        )
        counts[name] = (
            sum(_C.estimate_program(program, device).flops for program in programs),
            sum(plugins_count(*product) * times for product, times in products.items()),
        )
    print(json.dumps(counts))
