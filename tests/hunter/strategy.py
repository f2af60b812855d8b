"""Draws whole programs, and the sizes to run them at."""

import random

import torch
from hypothesis import assume
from hypothesis import strategies as st

from tests.hunter.builder import Builder
from tests.hunter.program import Program

# One op that takes no padding leaves its whole program unpadded, so most programs are short.
_MOST_STEPS = [1, 1, 1, 2, 2, 3, 6]
_DTYPES = [torch.float32] * 5 + [torch.float64, torch.bfloat16, torch.float16]
_MODES = ["eager"] * 10 + ["static"] * 2 + ["dynamic"]


def _sizes(seed, least, mode):
    """Two sizes start the padding. The rest share a bucket, so that they share one compile."""
    chance = random.Random(seed)
    bucket = list(chance.choice([range(2, 9)] * 3 + [range(9, 17), range(25, 33)]))
    ns, ms = (chance.sample(range(9, 25), 2) + chance.sample(bucket, 7) for _ in "nm")
    if chance.random() < 0.1:  # As in decoding, which gets a larger bucket.
        ns = list(range(ns[0], ns[0] + 4)) + ns[2:7]
    if chance.random() < 0.2:
        ms = [chance.choice([3, 4, 5])] * len(ns)
    sizes = list(zip(ns, ms, strict=True))
    smallest = [chance.choice([(least, ms[-1]), (ns[-1], least), (least, least)])]
    if mode == "static":  # Each size is traced again.
        return (sizes[2],)
    return tuple(sizes[:6] + smallest * (least < 2) + sizes[6:])


@st.composite
def programs(draw, operations):
    mode = draw(st.sampled_from(_MODES))
    gradients = draw(st.sampled_from([False, False, True]))
    least = draw(st.sampled_from([4, 2, 2, 2, 1, 0]))
    builder = Builder(draw, draw(st.sampled_from(_DTYPES)), gradients, least)
    for _ in range(draw(st.sampled_from(_MOST_STEPS))):
        # A step that shrinks to its first choice is left out.
        if builder.integer(0, 7):
            builder.attempt(builder.choice(*operations))
            if mode == "eager" and builder.lines and builder.flag(6):
                builder.do(f"cut({builder.inputs[0].name})")
    results = builder.results()
    assume(results)
    sizes = _sizes(draw(st.sampled_from(range(1000))), least, mode)
    return Program(tuple(builder.inputs), tuple(builder.lines), results, gradients, mode, sizes)
