"""How ranks find their chips and one another. The chips are folders, and libtpu is a stand-in."""

import contextlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from tests.distributed.launch import LOOPBACK, free_port, run_ranks, run_together
from tests.hardware import library, stand_in
from torch_pjrt._platform import discovery, tpu_slice
from torch_pjrt._platform.job import Job

V6E, V5P, TPU7X, TPU8I, TPU8T = "0x006f", "0x0062", "0x0076", "0x0083", "0x007c"


def chips(folder, kind, count):
    for slot in range(count):
        (folder / "pci" / str(slot)).mkdir(parents=True, exist_ok=True)
        (folder / "pci" / str(slot) / "vendor").write_text("0x1ae0\n")
        (folder / "pci" / str(slot) / "device").write_text(kind + "\n")
    return folder / "pci"


@pytest.fixture
def variables(tmp_path, monkeypatch):
    def of_each_rank(kind, per_host, ranks):
        monkeypatch.setattr(discovery, "PCI_DEVICES", chips(tmp_path, kind, min(per_host, 8)))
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
        (TPU8I, 8, 8, "4,1,1,2"),
        (TPU8T, 4, 4, "2,2,1"),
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


@pytest.mark.parametrize(
    ("by_chips", "by_devices"), [("2,3", ""), ("", " 2, 3,"), ("0,1,2,3", "2,3")]
)
def test_ranks_take_only_the_chips_that_are_allowed(variables, monkeypatch, by_chips, by_devices):
    monkeypatch.setenv("TPU_VISIBLE_CHIPS", by_chips)
    monkeypatch.setenv("TPU_VISIBLE_DEVICES", by_devices)
    for chip, each in zip("23", variables(V6E, 2, 2), strict=True):
        assert each["TPU_VISIBLE_CHIPS"] == each["TPU_VISIBLE_DEVICES"] == chip


@pytest.mark.parametrize("flag", ["--{}=true", "--{}", "-{}=1", "--no{}", "--{0}=false --{0}=true"])
def test_an_inherited_launch_barrier_is_turned_off(variables, monkeypatch, flag):
    barrier = "xla_tpu_use_enhanced_launch_barrier"
    monkeypatch.setenv("LIBTPU_INIT_ARGS", f"--a=1 {flag.format(barrier)} --b")
    assert variables(V6E, 2, 2)[0]["LIBTPU_INIT_ARGS"] == f"--a=1 --b --{barrier}=false"


def test_two_jobs_on_a_host_get_ports_that_are_free(variables):
    with contextlib.ExitStack() as listening:
        for each in variables(V6E, 2, 2):
            listening.enter_context(socket.create_server((LOOPBACK, int(each["TPU_PROCESS_PORT"]))))
        for each in variables(V6E, 2, 2):
            listening.enter_context(socket.create_server((LOOPBACK, int(each["TPU_PROCESS_PORT"]))))
            assert f"localhost:{each['TPU_PROCESS_PORT']}" in each["TPU_PROCESS_ADDRESSES"]


def test_each_slice_is_a_job_of_its_own_and_waits_for_no_coordinator(variables, monkeypatch):
    monkeypatch.setenv("MEGASCALE_SLICE_ID", "1")
    assert variables(V6E, 2, 2)[0]["SKIP_MEGASCALE_PJRT_CLIENT"] == "true"
    assert tpu_slice.variables_alone()["SKIP_MEGASCALE_PJRT_CLIENT"] == "true"
    store = dist.HashStore()
    for rank, number in {0: 0, 1: 1, 2: 0}.items():
        store.set(f"slice number/{rank}", json.dumps(number))
    part, own_store = tpu_slice.own_part(Job(3, 4, 1, 2), store)
    own_store.set("key", "value")
    assert (part, store.get("slice 1/key")) == (Job(1, 2, 1, 2), b"value")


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
        from torch_pjrt._platform import discovery

        discovery.PCI_DEVICES = pathlib.Path(sys.argv[1])
        import torch

        torch.distributed.init_process_group("tpu_dist")
        x = torch.ones(1, device="tpu")
        torch.distributed.all_reduce(x)
        print(json.dumps([x.device.index, x.item()]))
        torch.distributed.destroy_process_group()
    """
    env = stand_in("as=tpu", TORCH_PJRT_PLATFORM="auto", TPU_LIBRARY_PATH=library())
    ports = set()
    for rank, (status, output) in enumerate(run_ranks(code, 2, chips(tmp_path, V6E, 2), env=env)):
        assert status == 0, output
        assert f"\nnot found\n{json.dumps([rank, 2.0])}" in output
        ports.add(re.search(r"heard (\d+)", output)[1])
    assert len(ports) == 2


def test_a_join_that_hangs_times_out_and_names_the_insecure_flag_with_its_risk(tmp_path):
    code = """
        import os, pathlib, sys
        from torch_pjrt._platform import discovery

        discovery.PCI_DEVICES = pathlib.Path(sys.argv[1])
        import torch

        try:
            torch.distributed.init_process_group("tpu_dist")
        finally:
            assert "insecure" not in os.environ["LIBTPU_INIT_ARGS"]
    """
    env = stand_in("as=tpu unheard", TORCH_PJRT_PLATFORM="auto", TPU_LIBRARY_PATH=library())
    env["TORCH_PJRT_JOIN_TIMEOUT"] = 1
    for status, output in run_ranks(code, 2, chips(tmp_path, V6E, 2), env=env):
        assert status == 1 and "AssertionError" not in output, output
        assert re.search(r"within 1 seconds.*insecure_grpc=true.*turns off authentication", output)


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
