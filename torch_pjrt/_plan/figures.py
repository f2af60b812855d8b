"""What libtpu says of a program that it has compiled."""

import re
from dataclasses import dataclass

from torch_pjrt import _C


@dataclass(frozen=True)
class Figures:
    seconds: float = 0  # Its roofline.
    cycles: int = 0
    held_bytes: int = 0  # Arguments and results.
    temporary_bytes: int = 0


def figures_of(text: str, devices: list[int] | None = None, folder: bytes = b"") -> Figures:
    """Raises RuntimeError if it is refused. A `folder` gets the executable."""
    lines, _, program = _C.target_figures(text, devices or [], folder).partition(b"\n\n")
    named = {k: float(v) for k, _, v in (s.rpartition("=") for s in lines.decode().splitlines())}
    return Figures(
        # Each op of unknown cost adds -1, which leaves an error of up to a float32's last place.
        seconds=_fraction(named.get("optimal_seconds", 0)),
        cycles=cycles_of(program),
        held_bytes=int(named["argument_bytes"] + named["output_bytes"] - named["alias_bytes"]),
        temporary_bytes=int(named["temporary_bytes"]),
    )


def cycles_of(program: bytes) -> int:
    cycles = map(int, re.findall(rb'"estimated_cycles":"(\d{1,19})"', program))
    return sum(n for n in cycles if n < 2**62)  # The largest int64 means "unknown".


def bytes_wanted(error: str) -> int | None:
    """The size of the temporaries, if an error about memory states it."""
    stated = re.search(r"(?:HLO temp(?:oraries)?|program) +\(?(\d{1,6}(?:\.\d+)?)([KMGT])", error)
    return int(float(stated[1]) * 1024 ** " KMGT".index(stated[2])) if stated else None


def _fraction(seconds: float) -> float:
    return seconds % 1 if seconds % 1 < 0.999 else 0
