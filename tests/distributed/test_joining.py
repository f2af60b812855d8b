"""How ranks find their chips and one another. The chips are folders, and libtpu is a stand-in."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from tests.distributed.launch import LOOPBACK, free_port, run_ranks, run_together
from tests.hardware import library, stand_in
from torch_pjrt import _platform
from torch_pjrt._distributed import slice as tpu_slice
from torch_pjrt._distributed.job import Job

V6E, V5P, TPU7X = "0x006f", "0x0062", "0x0076"


def chips(folder, kind, count):
    for slot in range(count):
        (folder / "pci" / str(slot)).mkdir(parents=True)
        (folder / "pci" / str(slot) / "vendor").write_text("0x1ae0\n")
        (folder / "pci" / str(slot) / "device").write_text(kind + "\n")
    return folder / "pci"


@pytest.fixture
def variables(tmp_path, monkeypatch):
    def of_each_rank(kind, per_host, ranks):
        monkeypatch.setattr(_platform, "PCI_DEVICES", chips(tmp_path, kind, min(per_host, 8)))
        monkeypatch.setenv("MASTER_ADDR", LOOPBACK)
        store = dist.HashStore()
        jobs = [Job(rank, ranks, rank % per_host, per_host) for rank in range(ranks)]
        with ThreadPoolExecutor(ranks) as pool:
            return list(pool.map(lambda job: tpu_slice.variables(job, store), jobs))

    return of_each_rank


@pytest.mark.parametrize(
    ("kind", "per_host", "ranks", "bounds"),
    [
        (V6E, 4, 4, "2,2,1"),
        (V6E, 8, 8, "2,4,1"),
        (V6E, 4, 16, "4,4,1"),
        (V5P, 4, 8, "2,2,2"),
        (TPU7X, 8, 8, "2,2,1,2"),
    ],
)
def test_each_rank_gets_a_chip_of_one_slice(variables, kind, per_host, ranks, bounds):
    found = variables(kind, per_host, ranks)
    assert len({each["TPU_PROCESS_ADDRESSES"] for each in found}) == 1
    for rank, each in enumerate(found):
        assert each["TPU_PROCESS_BOUNDS"] == bounds
        assert each["TPU_VISIBLE_CHIPS"] == str(rank % per_host)
        assert each["CLOUD_TPU_TASK_ID"] == str(rank)
        address = each["TPU_PROCESS_ADDRESSES"].split(",")[rank]
        assert address.endswith(":" + each["TPU_PROCESS_PORT"])


def test_a_stated_topology_is_followed(variables, monkeypatch):
    monkeypatch.setenv("TPU_TOPOLOGY", "2x2x3")
    assert variables(V5P, 4, 12)[0]["TPU_PROCESS_BOUNDS"] == "2,2,3"


@pytest.mark.parametrize(
    ("ranks", "message"), [(3, "no usual v6e slice has 3"), (9, "9 ranks, but has 8")]
)
def test_a_job_that_fits_no_slice_is_refused(variables, ranks, message):
    with pytest.raises(RuntimeError, match=message):
        variables(V6E, ranks, ranks)


def test_the_plugin_meets_its_peers_through_the_store(tmp_path):
    code = """
        import json, pathlib, sys
        from torch_pjrt import _platform

        _platform.PCI_DEVICES = pathlib.Path(sys.argv[1])
        import torch

        torch.distributed.init_process_group("tpu_dist")
        x = torch.ones(1, device="tpu")
        torch.distributed.all_reduce(x)
        print(json.dumps([x.device.index, x.item()]))
        torch.distributed.destroy_process_group()
    """
    env = stand_in("as=tpu", TORCH_PJRT_PLATFORM="auto", TPU_LIBRARY_PATH=library())
    for rank, (status, output) in enumerate(run_ranks(code, 2, chips(tmp_path, V6E, 2), env=env)):
        assert status == 0, output
        assert f"heard {8477 - rank}\nnot found\n{json.dumps([rank, 2.0])}" in output


@pytest.mark.parametrize("backend", ["tpu_dist", "cpu:gloo,tpu:tpu_dist"])
def test_ranks_need_no_launcher(backend):
    code = f"""if True:
        import sys, torch, torch.distributed as dist

        rank = int(sys.argv[1])
        torch.tpu.set_device(rank)
        dist.init_process_group(
            {backend!r}, "tcp://{LOOPBACK}:{free_port()}", rank=rank, world_size=2
        )
        x = torch.ones(1, device="tpu")
        dist.all_reduce(x)
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).tpu())(x).backward()
        dist.barrier()
        assert x.item() == 2
        dist.destroy_process_group()
    """
    env = {"TORCH_PJRT_DEVICE_COUNT": 2, "TORCH_PJRT_PLATFORM": "cpu"}
    for status, output in run_together((["-c", code, rank], env) for rank in range(2)):
        assert status == 0, output


@pytest.mark.parametrize("backend", ["", "gloo", "cpu:gloo"])
def test_a_job_on_the_cpu_is_left_alone(backend):
    code = """
        import sys, torch, torch.distributed as dist

        dist.init_process_group(sys.argv[1] or None)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        model(torch.ones(1)).backward()
        x = torch.ones(1)
        dist.all_reduce(x)
        dist.barrier()
        assert x.item() == 2 and not torch.tpu.is_initialized()
        dist.destroy_process_group()
    """
    for status, output in run_ranks(code, 2, backend, env={"TORCH_PJRT_PLATFORM": "cpu"}):
        assert status == 0, output
