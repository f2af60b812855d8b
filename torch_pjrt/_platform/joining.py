"""Gives a rank its own chip, and joins its client to the other ranks'."""

import os
import threading
from concurrent.futures import Future

from torch_pjrt._base import _C, environment
from torch_pjrt._platform import discovery, neuron, targets, tpu_slice
from torch_pjrt._platform.job import Job, gather

_TIMEOUT = "TORCH_PJRT_JOIN_TIMEOUT"
_HANDSHAKE = (
    " From libtpu 0.0.48, the ALTS handshake between ranks can hang. "
    "LIBTPU_INIT_ARGS=--slicebuilder_use_insecure_grpc=true avoids it, but turns off "
    "authentication between the ranks: use it only on a network that you trust."
)


def join(job: Job, settings: _C.Settings) -> None:
    """Opens the plugin. Where it spans processes, this waits for every rank."""
    settings.has_one_chip = True
    if discovery.spans_processes():
        seconds = environment.integer(_TIMEOUT, 600, 1, 1 << 20)
        _prepare(job, settings)
        _open_within(seconds, settings)
    else:
        _C.open(settings)


def _open_within(seconds: int, settings: _C.Settings) -> None:
    """PJRT cannot cancel the creation of a client, so a thread is left waiting for it."""
    opened: Future[None] = Future()

    def run() -> None:
        try:
            _C.open(settings)
            opened.set_result(None)
        except BaseException as error:
            opened.set_exception(error)

    thread = threading.Thread(target=run, name="torch-pjrt join", daemon=True)
    thread.start()
    thread.join(seconds)
    if not opened.done():
        raise RuntimeError(
            f"the plugin did not join the other ranks within {seconds} seconds ({_TIMEOUT}). "
            "Check that every rank is alive, and can reach the others' ports."
            + (_HANDSHAKE if settings.platform == "tpu" else "")
        )
    opened.result()


def _prepare(job: Job, settings: _C.Settings) -> None:
    store = job.open_store()
    if settings.platform == "tpu":
        job, store = tpu_slice.own_part(job, store)
        settings.slice_size = settings.slice_size and job.size
        os.environ.update(tpu_slice.variables(job, store))
        grid = tuple(map(int, os.environ["TPU_PROCESS_BOUNDS"].split(",")))
        settings.slice_name = targets.slice_name(discovery.generation(), grid)
    elif settings.platform == "neuron":
        os.environ.update(neuron.variables(job, store))
    else:
        gpus = max(discovery.chip_count(), 1)
        settings.add_client_option("visible_devices", [job.local_rank % gpus])
        # NCCL refuses ranks that share a GPU, so theirs is a job through the host.
        if any(gather(store, "crowded", job.rank, job.size, job.local_size > gpus)):
            return
        settings.add_client_option("node_id", job.rank)
        settings.add_client_option("num_nodes", job.size)
    _C.set_job_store(settings, store)
