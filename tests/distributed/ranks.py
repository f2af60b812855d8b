"""Runs named cases as one rank of torchrun's, or with --threads as four ranks.

Each rank appends a line to its own file for each case that passes.
"""

import argparse
import os
import threading
import traceback
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tests.distributed import collectives, experts, fusion, options, training

THREADS = 4
MODULES = collectives, training, options, experts, fusion


class Forgetful(dict):
    """DTensor's fake tensors would otherwise get the device of the thread that came first."""

    def __setitem__(self, key, value):
        pass


def run_cases(chosen, local_rank, **place):
    torch.tpu.set_device(local_rank)
    dist.init_process_group(
        timeout=timedelta(seconds=120), device_id=torch.device("tpu", local_rank), **place
    )
    for name in chosen.cases:
        next(getattr(module, name) for module in MODULES if hasattr(module, name))()
        with (chosen.folder / str(dist.get_rank())).open("a") as passed:
            print(name, file=passed)
    dist.destroy_process_group()


def run_threads(chosen):
    from torch.testing._internal.distributed.multi_threaded_pg import _install_threaded_pg

    _install_threaded_pg()  # For its world, of which each thread has its own.
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    torch._subclasses.FakeTensorMode.cache = Forgetful()
    store = dist.HashStore()

    def run(rank):
        try:
            with torch.autograd.set_multithreading_enabled(False):
                run_cases(chosen, rank, rank=rank, world_size=THREADS, store=store)
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    threads = [threading.Thread(target=run, args=(rank,)) for rank in range(THREADS)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    print(torch.tpu.counters()["fused_collectives"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--threads", action="store_true")
    chosen = parser.parse_args()
    if chosen.threads:
        run_threads(chosen)
    else:
        assert torch.tpu.current_device() == int(os.environ["LOCAL_RANK"])
        run_cases(chosen, torch.tpu.current_device())
