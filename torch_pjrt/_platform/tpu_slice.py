"""The variables by which libtpu gives a process its chips, and joins ranks into one slice."""

import dataclasses
import math
import os
import re
import socket
from typing import Any

from torch_pjrt._base import environment
from torch_pjrt._platform import discovery, targets
from torch_pjrt._platform.chips import generations
from torch_pjrt._platform.job import Job, gather, host_and_port, reserve_port

_FIRST_PORT = 8476
_BARRIER = "xla_tpu_use_enhanced_launch_barrier"
# Each slice is a client of its own. With GKE's MEGASCALE_* variables, libtpu would otherwise wait
# for a coordinator.
_ONE_SLICE = {"SKIP_MEGASCALE_PJRT_CLIENT": "true"}


def variables_alone() -> dict[str, str]:
    """For a process that is no rank of a job."""
    found = dict(_ONE_SLICE)
    # `import jax` appends this, which would make every executable that `plan` kept a miss.
    if flags := os.environ.get("LIBTPU_INIT_ARGS"):
        found["LIBTPU_INIT_ARGS"] = flags.replace(f" --{_BARRIER}=true", "")
    if chips := discovery.chosen_chips():
        found |= _visible(chips)
    # Without bounds, libtpu looks for the host's other chips.
    if discovery.has_part_of_host() and not environment.text("TPU_CHIPS_PER_PROCESS_BOUNDS"):
        generation, count = discovery.generation(), len(discovery.visible_chips())
        one = (1,) * (3 + len(_core_axis(generation)))
        found |= _bounds(one, one if count == 1 else _grid(generation, count))
    return found


def own_number() -> int:
    return environment.integer("MEGASCALE_SLICE_ID", 0, 0, 1 << 20)


def own_part(job: Job, store: Any) -> tuple[Job, Any]:
    """The ranks of this slice as a job, and a store for them alone. It waits for every rank."""
    import torch.distributed as dist

    numbers = gather(store, "slice number", job.rank, job.size, own_number())
    ranks = [rank for rank, number in enumerate(numbers) if number == own_number()]
    part = dataclasses.replace(job, rank=ranks.index(job.rank), size=len(ranks))
    return part, dist.PrefixStore(f"slice {own_number()}", store)


def variables(job: Job, store: Any) -> dict[str, str]:
    """For a job on one slice. It waits for every rank."""
    chip = job.own_device(discovery.visible_chips(), bool(discovery.chosen_chips()), "TPU devices")
    grid = _grid(discovery.generation(), job.size)

    # libtpu counts hosts in the cloud's order, which need not be the launcher's.
    host = environment.integer("TPU_WORKER_ID", job.rank - job.local_rank, 0, 1 << 20)
    with reserve_port() as free:
        # Between hosts, a firewall must know the ports.
        port = free.getsockname()[1] if job.local_size == job.size else _FIRST_PORT + job.local_rank
        own = [host, job.local_rank, host_and_port(_address(job), port)]
        places = sorted(gather(store, "slice", job.rank, job.size, own))

    return {
        **_ONE_SLICE,
        **_visible([chip]),
        **_bounds(grid, (1,) * len(grid)),
        "TPU_PROCESS_ADDRESSES": ",".join(address for _, _, address in places),
        "TPU_PROCESS_PORT": str(port),
        "CLOUD_TPU_TASK_ID": str(places.index(own)),
        "LIBTPU_INIT_ARGS": libtpu_flags(),
    }


def libtpu_flags() -> str:
    """The launch barrier would expect every rank of the slice to launch every program.

    An inherited setting is dropped, because `import jax` turns the barrier on.
    """
    flags = environment.text("LIBTPU_INIT_ARGS").split()
    kept = [flag for flag in flags if not re.fullmatch(rf"--?(no)?{_BARRIER}(=.*)?", flag)]
    return " ".join([*kept, f"--{_BARRIER}=false"])


def _visible(chips: list[str]) -> dict[str, str]:
    return dict.fromkeys(("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"), ",".join(chips))


def _bounds(processes: tuple[int, ...], chips_of_each: tuple[int, ...]) -> dict[str, str]:
    outer, inner = (",".join(map(str, grid)) for grid in (processes, chips_of_each))
    return {
        "TPU_PROCESS_BOUNDS": outer,
        "TPU_HOST_BOUNDS": outer,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": inner,
        "TPU_CHIPS_PER_HOST_BOUNDS": inner,
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def _core_axis(generation: str) -> tuple[int, ...]:
    """A chip that is several devices adds a fourth axis to the grid."""
    devices = generations()[generation].devices_per_chip
    return (devices,) if devices > 1 else ()


def _grid(generation: str, devices: int) -> tuple[int, ...]:
    cores = _core_axis(generation)
    chips = devices // math.prod(cores)
    given = environment.text("TPU_TOPOLOGY").lower()
    if given and not re.fullmatch(r"\d+([x,]\d+){1,2}", given):
        raise RuntimeError(f"TPU_TOPOLOGY must be a grid such as 4x4 or 2x2x4, got {given!r}")
    grid = tuple(map(int, re.findall(r"\d+", given)))
    if math.prod(grid) != chips:  # A job may use a part of the host that the variable describes.
        grid = _usual_grid(generation, chips)
    grid = (*grid, 1, 1, 1)[:3] + cores
    if math.prod(grid) != devices:
        raise RuntimeError(
            f"no usual {generation} slice has {devices} devices; use every device of a slice, "
            "and set TPU_TOPOLOGY to its grid of chips, such as 4x4x12"
        )
    return grid


def _usual_grid(generation: str, chips: int) -> tuple[int, ...]:
    if grids := generations()[generation].host_grids:
        return next((tuple(grid) for grid in grids if math.prod(grid) == chips), ())
    return (1, 2) if chips == 2 else targets.usual_grid(generation, chips)


def _address(job: Job) -> str:
    if job.local_size == job.size:
        return "localhost"
    # The interface that leads to the launcher's host. Connecting a datagram socket sends nothing.
    master = environment.text("MASTER_ADDR").strip("[]") or socket.gethostname()
    family, kind, _, _, address = socket.getaddrinfo(master, _FIRST_PORT, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])
