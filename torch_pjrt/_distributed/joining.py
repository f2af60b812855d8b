"""Settings that give a rank its own chip, and join its client to the other ranks'."""

import os

from torch_pjrt import _C, _neuron, _platform, _targets
from torch_pjrt._distributed import slice as tpu_slice
from torch_pjrt._distributed.job import Job, gather


def join(job: Job, settings: _C.Settings) -> None:
    """Where the plugin spans processes, this waits for every rank."""
    settings.has_one_chip = True
    if not _platform.spans_processes():
        return
    store = job.open_store()
    if settings.platform == "tpu":
        os.environ.update(tpu_slice.variables(job, store))
        grid = tuple(map(int, os.environ["TPU_PROCESS_BOUNDS"].split(",")))
        settings.slice_name = _targets.topology(_platform.generation(), grid)
    elif settings.platform == "neuron":
        os.environ.update(_neuron.variables(job))
    else:
        gpus = max(_platform.chip_count(), 1)
        settings.add_client_option("visible_devices", [job.local_rank % gpus])
        # NCCL refuses ranks that share a GPU, so theirs is a job through the host.
        if any(gather(store, "crowded", job.rank, job.size, job.local_size > gpus)):
            return
        settings.add_client_option("node_id", job.rank)
        settings.add_client_option("num_nodes", job.size)
    _C.set_job_store(settings, store)
