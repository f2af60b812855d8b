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


NEVER_READS = """
    import datetime, torch, torch.distributed as dist

    dist.init_process_group()
    x = torch.ones(4, device="tpu")
    dist.all_reduce(x), x.cpu()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2))
    store = dist.distributed_c10d._get_default_store()
    if dist.get_rank() == 1:
        store.wait(["told"])
    else:
        try:
            while True:
                dist.all_reduce(x.zero_())
        finally:
            store.set("told", "")
"""


def test_a_loop_that_never_reads_raises_within_a_changed_timeout():
    status, output = run_ranks(NEVER_READS, 2)[0]
    assert status == 1
    assert re.search("DistBackendError.*timed out after 2000 ms; rank 1 is missing", output), output


TRAINING = """
    import os, torch, torch.distributed as dist
    from torch import nn

    dist.init_process_group()
    torch.manual_seed(0)
    model = nn.ModuleList([nn.Embedding(10, 4), nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2))])
    model.forward = lambda ids, x: model[0](ids).sum() * model[1](x).square().sum()
    parallel = nn.parallel.DistributedDataParallel(model.to("tpu"))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)

    def step(*ids):
        optimizer.zero_grad()
        loss = parallel(torch.tensor(ids, device="tpu"), torch.randn(3, 4).to("tpu"))
        loss.backward()
        optimizer.step()
        loss.item()

    def weights():
        return [each.detach().cpu() for each in model.parameters()]

    def failed_step(*ids):
        before = weights()
        try:
            step(*ids)
        except (IndexError, dist.DistBackendError) as error:
            print(type(error).__name__, flush=True)
        torch.testing.assert_close(weights(), before, rtol=0, atol=0)

    for _ in range(3):
        step(1, 2)
    failed_step(1, 99 if dist.get_rank() else 2)
    step(3, 4)
    if dist.get_rank() == 1:
        os._exit(0)
    failed_step(1, 2)
    assert all(each.cpu().isfinite().all() for each in model.state_dict().values())
"""


def test_weights_survive_a_bad_index_on_another_rank_and_then_its_exit():
    (status, survivor), (_, other) = run_ranks(TRAINING, 2)
    assert status == 0, survivor
    assert survivor.count("DistBackendError") == 2
    assert "IndexError" in other
