"""Adds "tpu_dist" to torch.distributed."""

import threading
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from torch_pjrt._base import _C
from torch_pjrt._base.patching import around
from torch_pjrt._device import _experts, _state
from torch_pjrt._platform import discovery, job

NAME = "tpu_dist"

_registering = threading.Lock()


def install() -> None:
    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["tpu"])

    @around(dist.BackendConfig, "__init__")
    def _(configure: Any, self: Any, backend: Any) -> None:
        configure(self, backend)
        if _state.is_dry_run():  # Gloo would wait for ranks that do not exist.
            self.device_backend_map = {"cpu": NAME, "tpu": NAME}
        # With no backend named, PyTorch serves the accelerator alone, and CPU jobs would break.
        elif backend == dist.Backend.UNDEFINED:
            self.device_backend_map = {"cpu": dist.Backend.GLOO, **self.device_backend_map}
        # Every group of a job that is bound to a device must serve it, as gloo does CUDA.
        elif (bound := getattr(dist.group.WORLD, "bound_device_id", None)) and bound.type == "tpu":
            self.device_backend_map.pop("cuda", None)
            self.device_backend_map.setdefault("tpu", NAME)

    if not hasattr(dist, "set_timeout"):
        _let_timeouts_change()


def _let_timeouts_change() -> None:
    """Before torch 2.14, this looks for a backend only on the CPU and on CUDA."""

    @around(dist.distributed_c10d, "_set_pg_timeout")
    def _(set_timeout: Any, timeout: timedelta, group: Any = None) -> None:
        chosen: Any = group or dist.group.WORLD
        devices = getattr(chosen, "_device_types", [])
        backends = [chosen._get_backend(device) for device in devices]
        if not any(isinstance(backend, _C.ProcessGroup) for backend in backends):
            set_timeout(timeout, group)
            return
        for backend in backends:
            backend._set_default_timeout(timeout)


def _create(group: Any, _options: Any) -> _C.ProcessGroup:
    with _registering:  # Ranks may be threads.
        _experts.register()
    is_default = not group.global_ranks_in_group
    if is_default and discovery.spans_processes() and not _state.is_initialized():
        if job.current() is None:
            job.learn(group.store, group.group_rank, group.group_size)
        # Opening waits for every rank, so none may put it off. With too few chips, the job may
        # be meant for the CPU.
        if (own := job.current()) and own.local_size <= discovery.chip_count():
            _state.init()
    ranks = group.global_ranks_in_group or range(group.group_size)
    return _C.ProcessGroup(group.store, group.group_rank, list(ranks), group.timeout)


def connect(store: Any, rank: int, size: int, timeout: timedelta) -> Any:
    """The core calls this for each new group."""
    if _state.is_dry_run():
        return None
    return dist.ProcessGroupGloo(dist.PrefixStore("gloo", store), rank, size, timeout)
