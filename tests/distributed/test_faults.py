"""One rank of three goes wrong, and the others must end with an error that says how."""

import re

import pytest

from tests.distributed.launch import run_ranks

JOB = """
    import datetime, os, signal, sys, torch, torch.distributed as dist

    dist.init_process_group()
    group = dist.new_group(timeout=datetime.timedelta(seconds=8))
    x = torch.ones(4, device="tpu")
    x.cpu(), dist.barrier()
    dist.all_reduce(x, group=group)
    assert x[0].item() == 3
    store = dist.distributed_c10d._get_default_store()
    try:
        exec(sys.argv[1]) if dist.get_rank() == 2 else dist.all_reduce(x, group=group)
        x.cpu()
    except dist.DistBackendError as error:
        print(error, flush=True)
        store.set(f"told {dist.get_rank()}", "")
        store.wait(["told 0", "told 1"])
        sys.exit(7)
"""


@pytest.mark.parametrize(
    ("fault", "blame"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", "rank 2 is missing"),
        ("store.wait(['told 0', 'told 1'])", "rank 2 is missing"),
        ("dist.broadcast(x, 0, group=group)", "rank 2 called broadcast from rank 0"),
        ("dist.all_reduce(x[:3], group=group)", r"rank 2 called all_reduce SUM of \S*3"),
    ],
    ids=["killed", "skips", "another-collective", "another-size"],
)
def test_the_others_name_the_collective_and_the_rank(fault, blame):
    for status, output in run_ranks(JOB, 3, fault)[:2]:
        assert status == 7, output
        assert re.search(rf"all_reduce SUM of .*number 2 .*<string>:\d+.*{blame}", output), output
