"""The variables by which libtpu gives each rank a chip of one slice."""

import math
import os
import re
import socket
from typing import Any

from torch_pjrt import _environment, _platform, _targets
from torch_pjrt._distributed.job import Job, gather

_FIRST_PORT = 8476
_BARRIER_FLAG = "--xla_tpu_use_enhanced_launch_barrier"


def variables(job: Job, store: Any) -> dict[str, str]:
    """Waits for every rank."""
    chips = _platform.visible_chips()
    if len(chips) == 1 and _environment.text("TPU_VISIBLE_CHIPS"):
        chips *= job.local_size  # The launcher has chosen one for each rank.
    if job.local_size > len(chips):
        raise RuntimeError(
            f"this host runs {job.local_size} ranks, but has {len(chips)} TPU devices; "
            "start one rank for each"
        )
    grid = _grid(_platform.generation(), job.size)

    # libtpu counts hosts in the cloud's order, which need not be the launcher's.
    host = _environment.integer("TPU_WORKER_ID", job.rank - job.local_rank, 0, 1 << 20)
    port = _FIRST_PORT + job.local_rank
    own = [host, job.local_rank, f"{_address(job)}:{port}"]
    places = sorted(gather(store, "slice", job.rank, job.size, own))

    bounds, ones = ",".join(map(str, grid)), ",".join("1" * len(grid))
    return {
        "TPU_VISIBLE_CHIPS": chips[job.local_rank],
        "TPU_VISIBLE_DEVICES": chips[job.local_rank],
        "TPU_PROCESS_BOUNDS": bounds,
        "TPU_HOST_BOUNDS": bounds,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": ones,
        "TPU_CHIPS_PER_HOST_BOUNDS": ones,
        "TPU_PROCESS_ADDRESSES": ",".join(address for _, _, address in places),
        "TPU_PROCESS_PORT": str(port),
        "CLOUD_TPU_TASK_ID": str(places.index(own)),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "LIBTPU_INIT_ARGS": libtpu_flags(),
    }


def libtpu_flags() -> str:
    """The launch barrier would expect every rank of the slice to launch every program."""
    flags = _environment.text("LIBTPU_INIT_ARGS")
    return flags if _BARRIER_FLAG in flags else f"{flags} {_BARRIER_FLAG}=false".strip()


def _grid(generation: str, ranks: int) -> tuple[int, ...]:
    # A tpu7x chip is two devices, which make a fourth axis.
    cores = (2,) if generation == "tpu7x" else ()
    chips = ranks // math.prod(cores)
    given = _environment.text("TPU_TOPOLOGY").lower()
    if given and not re.fullmatch(r"\d+([x,]\d+){1,2}", given):
        raise RuntimeError(f"TPU_TOPOLOGY must be a grid such as 4x4 or 2x2x4, got {given!r}")
    grid = tuple(map(int, re.findall(r"\d+", given)))
    if math.prod(grid) != chips:  # A job may use a part of the host that the variable describes.
        grid = (1, 2) if chips == 2 else _targets.usual_grid(generation, chips)
    grid = (*grid, 1, 1, 1)[:3] + cores
    if math.prod(grid) != ranks:
        raise RuntimeError(
            f"no usual {generation} slice has {ranks} devices; start a rank for each device, "
            "and set TPU_TOPOLOGY to the slice's grid of chips, such as 4x4x12"
        )
    return grid


def _address(job: Job) -> str:
    if job.local_size == job.size:
        return "localhost"
    # The interface that leads to the launcher's host. Connecting a datagram socket sends nothing.
    master = os.environ.get("MASTER_ADDR") or socket.gethostname()
    family, kind, _, _, address = socket.getaddrinfo(master, _FIRST_PORT, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        own = probe.getsockname()[0]
    return f"[{own}]" if family == socket.AF_INET6 else str(own)
