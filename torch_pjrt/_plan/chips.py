"""Reads chips.toml."""

import tomllib
from dataclasses import dataclass, replace
from pathlib import Path

from torch_pjrt._targets import Target, parse_target


@dataclass(frozen=True)
class Chip:
    flops: float
    memory_speed: float
    links: float
    matrix_side: int
    hertz: float
    source: str
    date: str
    price: float | None = None
    price_source: str = ""
    price_date: str = ""


_TABLES = tomllib.loads(Path(__file__).with_name("chips.toml").read_text())
CHIPS = {name: Chip(**table) for name, table in _TABLES.items()}


def plannable(name: str) -> Target:
    try:
        target = parse_target(name.strip())
        if target.generation in CHIPS:
            return target
        cause = f"there are no figures for {name!r}"
    except RuntimeError as error:
        cause = str(error).partition(", of the generations")[0]
    raise RuntimeError(
        f"{cause}. The known generations are {', '.join(CHIPS)}, as in v5e-4, v5p-8, v6e-1, "
        "v6e-256, tpu7x-8 or v6e:4x4"
    )


def device_of(target: Target) -> Chip:
    """The share of a chip that one rank has."""
    chip, share = CHIPS[target.generation], target.chips / target.devices
    return replace(
        chip,
        flops=chip.flops * share,
        memory_speed=chip.memory_speed * share,
        links=chip.links * share,
    )
