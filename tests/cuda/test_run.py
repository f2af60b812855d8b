"""Scripts written for CUDA, under `torch-pjrt run`."""

import pytest

from tests.distributed.launch import LOOPBACK, free_port

IDIOMS = """
    import io, sys, threading, torch

    assert __name__ == "__main__" and sys.argv[1:] == ["--json", "-m", "a b"]
    assert torch.cuda.is_available() and torch.cuda.device_count() == 1
    assert torch.cuda.is_bf16_supported() and torch.cuda.get_device_capability()[0] == 8
    device = torch.device("cuda:0")
    assert device.type == "cuda" and device.type in ("cuda", "mps") and device.type != "cpu"
    torch.cuda.set_device(device)
    torch.cuda.manual_seed(1)
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.benchmark = True

    x = torch.randn(8, 4, device="cuda", generator=torch.Generator(device="cuda"))
    y = torch.ones(8, 4).pin_memory().cuda(non_blocking=True)
    assert x.is_cuda and y.is_tpu and not x.cpu().is_cuda
    made = []
    thread = threading.Thread(target=lambda: made.append(torch.ones(1).to("cuda")))
    thread.start(), thread.join()
    assert made[0].is_tpu

    model = torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    scaler, losses = torch.cuda.amp.GradScaler(init_scale=8), []
    assert scaler.is_enabled() and torch.amp.GradScaler("cuda").is_enabled()

    @torch.compile
    def forward(x):
        with torch.autocast("cuda"):
            return model(x + torch.zeros(4, device="cuda") + torch.zeros(4).cuda())

    start, end = (torch.cuda.Event(enable_timing=True) for _ in "se")
    start.record()
    with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.device(0), torch.cuda.nvtx.range("a"):
        for _ in range(8):
            out = forward(x)
            losses.append((out.float() - y).square().mean())
            scaler.scale(losses[-1]).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    end.record(), torch.cuda.synchronize()
    assert out.dtype == torch.float16 and losses[-1] < losses[0] and start.elapsed_time(end) > 0
    assert torch.cuda.max_memory_allocated() > 0 and torch.cuda.get_device_name()

    file = io.BytesIO()
    torch.serialization.register_package(0, lambda storage: "cuda:0", lambda *_: None)
    torch.save(torch.ones(2), file)
    for place in (None, "cuda", device, {"cuda:0": "cuda:0"}):
        file.seek(0)
        assert torch.load(file, map_location=place).is_tpu
    assert torch.tpu.counters()["fallbacks"] == 0
    sys.exit(5)
"""

BRANCHES = """
    import concurrent.futures, io, torch
    import ported

    x = torch.ones(2, 2, device="cuda")
    packed = torch.nn.utils.rnn.pack_sequence([x])
    layer = torch.nn.Identity()
    layer.kind, layer.place = x.device.type, x.device
    QUESTIONS = [
        lambda x: x.is_cuda and not x.cpu().is_cuda,
        lambda x: x.device.type == "cuda" and not x.device.type != "cuda",
        lambda x: "cuda" == x.device.type and x.device.type != "cpu",
        lambda x: x.device.type in {"cuda", "mps"} and x.device.type in ["cuda"],
        lambda x: {"cuda": True, "cpu": False}[x.device.type],
        lambda x: {"cuda:0": True}.get(str(x.device)),
        lambda x: "cuda" in str(x.device) and str(x.device).startswith("cuda"),
        lambda x: f"{x.device}/{x.device.type}/{x.device!s}" == "cuda:0/cuda/cuda:0",
        lambda x: "%s {}".format(x.device) % x.device == "cuda:0 cuda:0",
        lambda x: repr(x.device) == "device(type='cuda', index=0)",
        lambda x: x.device.type.upper() == "CUDA" and x.device.type[:2] == "cu",
        lambda x: torch.zeros(1, device=x.device.type).is_cuda,
        lambda x: torch.zeros(1, device=str(x.device)).device == x.device,
        lambda x: layer.kind == "cuda" and layer.place.type == "cuda",
        lambda x: x.type() == "torch.cuda.FloatTensor" and x.cpu().type(x.type()).is_cuda,
        lambda x: x.type(torch.cuda.LongTensor).dtype == torch.int64,
        lambda x: torch.cuda.is_available() and torch.cuda.device_count() == 1,
        lambda x: torch.cuda.is_bf16_supported() and torch.cuda.current_device() == 0,
        lambda x: torch.cuda.get_device_capability(x.device) >= (8, 0),
        lambda x: torch.cuda.get_device_properties(0).major == 8,
        lambda x: torch.is_autocast_enabled() and torch.is_autocast_enabled("cuda"),
        lambda x: torch.is_autocast_enabled(x.device.type),
        lambda x: torch.get_autocast_dtype("cuda") == torch.bfloat16,
        lambda x: torch.get_autocast_gpu_dtype() == torch.bfloat16,
        ported.knows_its_device,
    ]

    def wrong(x):
        return [i for i, question in enumerate(QUESTIONS) if not question(x)], x + 1

    def mixed(x):
        with torch.autocast(x.device.type, enabled=x.is_cuda):
            y = x @ x
            with torch.cuda.amp.autocast(enabled=False):
                return y, x @ x

    def with_graph_breaks(x):
        torch.cuda.nvtx.range_push("step")
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return x + 1, torch.cuda.memory_allocated() > 0 and x.is_cuda and str(x.device)

    with torch.autocast("cuda", torch.bfloat16):
        assert wrong(x)[0] == [], wrong(x)
        found = torch.compile(wrong, fullgraph=True)(x)
        assert found[0] == [], found
    assert not torch.is_autocast_enabled()
    for function in (mixed, torch.compile(mixed, fullgraph=True)):
        assert [y.dtype for y in function(x)] == [torch.float16, torch.float32]
    assert torch.compile(with_graph_breaks)(x)[1] == "cuda:0"
    with torch.device("cuda"):
        convert = torch.compile(lambda x: x.type(torch.int32) + x.is_cuda, fullgraph=True)
        assert convert(x).tolist() == [[2, 2]] * 2

    assert packed.is_cuda and x.untyped_storage().is_cuda and eval("x.is_cuda", {"x": x})
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.cuda.is_available).result()
        assert pool.submit(mixed, x).result()[0].dtype == torch.float16
    state = torch.cuda.get_rng_state()
    with torch.random.fork_rng(device_type=x.device.type):
        torch.rand_like(x)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    file = io.BytesIO()
    torch.save([x.device.type, str(x.device)], file)
    assert torch.load(io.BytesIO(file.getvalue())) == ["cuda", "cuda:0"]
"""

PORTED = """
    def knows_its_device(x):
        return {"tpu": True}[x.device.type] and str(x.device) == "tpu:0"
"""

RANK = """
    import os, sys, torch, torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def main(rank, backend):
        torch.cuda.set_device(rank)
        own = torch.device("cuda", rank)
        dist.init_process_group(backend, rank=rank, world_size=2, device_id=own)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).cuda(), [rank])
        model(torch.full((1,), float(rank), device=f"cuda:{rank}")).backward()
        assert model.module.weight.grad.item() == 0.5
        sharded = fully_shard(torch.nn.Linear(2, 2), mesh=init_device_mesh("cuda", (2,)))
        sharded(torch.ones(2).cuda()).sum().backward()
        dist.barrier()
        os.write(1, f"rank {rank} is done\\n".encode())
        dist.destroy_process_group()

    if __name__ == "__main__":
        if "LOCAL_RANK" in os.environ:
            main(int(os.environ["LOCAL_RANK"]), "nccl")
        else:
            torch.multiprocessing.spawn(main, ("gloo",), 2)
"""


def test_common_idioms_work_and_the_status_is_the_scripts(shell):
    shell.write("idioms.py", IDIOMS)
    shell("run", "-m", "idioms", "--json", "-m", "a b", status=5)


def test_eager_and_compiled_code_take_the_branch_for_cuda(shell):
    shell.write("branches.py", BRANCHES)
    shell.write("ported.py", PORTED)
    shell("run", "branches.py")


@pytest.mark.parametrize(
    ("command", "launcher"),
    [("check", "torchrun"), ("run", "spawn")],
)
def test_children_are_translated_too(shell, command, launcher):
    shell.write("rank.py", RANK)
    port = free_port()
    torchrun = [
        "torchrun",
        "--nproc-per-node=2",
        f"--master-addr={LOOPBACK}",
        f"--master-port={port}",
    ]
    env = {"MASTER_ADDR": LOOPBACK, "MASTER_PORT": port, "TORCH_PJRT_DEVICE_COUNT": 2}
    output = shell(command, *(torchrun if launcher == "torchrun" else []), "rank.py", **env)
    assert "rank 0 is done" in output and "rank 1 is done" in output


def test_what_needs_a_gpu_names_the_line_and_the_alternative(shell):
    shell.write(
        "gpu.py",
        """
        import torch
        from torch.utils.cpp_extension import load_inline

        def kernel():
            import pycuda.driver
        def sharded():
            import deepspeed
        def extension():
            load_inline("fast", "", cuda_sources="__global__ void f() {}")

        for use in (kernel, sharded, extension):
            try:
                use()
            except RuntimeError as error:
                print(isinstance(error, ImportError), error)
        """,
    )
    output = shell("run", "gpu.py")
    for is_import, mark, cure in [
        (True, "import pycuda", "jax_op"),
        (True, "import deepspeed", "FSDP2"),
        (False, "cuda_sources", "jax_op"),
    ]:
        assert (
            cure in output.split(f"{is_import} {shell.line('gpu.py', mark)}: ")[1].splitlines()[0]
        )


def test_cuda_graphs_are_captured_and_replayed(shell):
    shell.write(
        "graphs.py",
        """
        import torch

        x, graph, side = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.graph(graph, pool=torch.cuda.graph_pool_handle(), stream=side):
            assert torch.cuda.is_current_stream_capturing()
            y = x * 2
        x.fill_(3)
        graph.replay()
        layer = torch.cuda.make_graphed_callables(torch.nn.Linear(2, 1).cuda(), (x.clone(),))
        layer(y).backward()
        print("gradient", layer.weight.grad.tolist())
        """,
    )
    assert "gradient [[6.0, 6.0]]" in shell("run", "graphs.py")


def test_info_and_cache(shell):
    shell.write("use.py", "import torch; print(torch.ones(2, device='cuda').sum())")
    cache = {"TORCH_PJRT_CACHE_DIR": shell.folder}
    shell("run", "use.py", **cache)
    assert [*shell.folder.glob("*.pjrt")]
    assert "tpu:0" in shell("info", **cache)
    assert str(shell.folder) in shell("cache", "clear", **cache)
    assert [file.name for file in shell.folder.iterdir()] == ["use.py"]
    assert "no Python script 'absent.py'" in shell("run", "absent.py", status=2)
