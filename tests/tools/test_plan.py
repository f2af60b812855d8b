"""`torch-pjrt plan`. Its host times are measured, so no test bounds a time."""

import json
import os

import pytest

from tests import has_libtpu
from tests.distributed.test_joining import V6E, chips
from tests.hardware import as_libtpu, library, stand_in
from tests.support import run_python
from torch_pjrt._platform import discovery
from torch_pjrt._tools.plan.estimation.figures import roofline_seconds

TRAIN = """
    import torch
    from torch import nn

    model = nn.Sequential(nn.Embedding(96, 64), *(nn.Linear(64, 64) for _ in range(3))).to("tpu")
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(6):
        loss = model(torch.randint(96, (4, 16)).to("tpu")).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert loss.isfinite()
"""
REALLY = """
    import json, sys, torch
    from torch_pjrt._tools import journal
    from torch_pjrt._device import _state

    _state.keep_journal()
    exec(open(sys.argv[1]).read())
    launches = journal.take_launches()
    print(json.dumps([max(x.live_bytes for x in launches), len({x.program.id for x in launches})]))
"""


def test_it_finds_the_programs_and_the_memory_of_a_real_run(shell):
    shell.write("train.py", TRAIN)
    options = ["--target=v6e-1", "--small-bytes=1024", "train.py"]
    (plan,) = shell.report("plan", *options)["targets"]
    assert plan["compiled_for_target"] == has_libtpu() == ("libtpu compiled" in shell.output)
    live, programs = json.loads(run_python(REALLY, shell.folder / "train.py").stdout)
    assert plan["programs"] == plan["cold_start"]["programs"] == programs > 2
    assert plan["live_bytes_per_chip"] == live
    weights = 4 * (96 * 64 + 3 * 65 * 64)
    assert (plan["memory"]["weights"], plan["memory"]["optimizer"]) == (weights, 2 * weights)
    assert plan["fits"] and plan["tokens_per_step"] == 64
    assert [row["line"] for row in plan["stand_ins"]] == [shell.line("train.py", "isfinite")]
    assert plan["lines"][0]["line"].startswith(str(shell.folder / "train.py"))
    assert any("Float32 matmuls" in advice for advice in plan["advice"])
    assert plan["work"]["flops"] == 3 * 3 * 2 * 64**3 and plan["work"]["bytes_sent"] == 0
    assert plan["stages"] is None and plan["tested_by"]


def test_libtpu_compiles_the_programs_that_a_real_run_has_and_adds_its_figures(shell):
    shell.write("train.py", TRAIN)
    env = {"TORCH_PJRT_CACHE_DIR": shell.folder / "cache", **({} if has_libtpu() else as_libtpu())}
    options = ["--target=v6e-1", "--small-bytes=1024", "--cache-dir=kept", "train.py"]
    (plan,) = shell.report("plan", *options, **env)["targets"]
    run_python(TRAIN, env={**env, "TORCH_PJRT_CHECK_TARGET": "v6e-1"})

    def programs(kind):
        entries = [file.read_bytes() for file in (shell.folder / "cache").iterdir()]
        keys = [entry[entry.index(b"\n") + 1 :][: int(entry.split()[3])] for entry in entries]
        return {key.removeprefix(kind) for key in keys if key.startswith(kind)}

    assert programs(b"figures from ") == programs(b"accepted by ")
    assert (
        len([*(shell.folder / "kept").iterdir()])
        == plan["programs"]
        == len(programs(b"accepted by "))
    )
    assert plan["compiled_for_target"] and "libtpu's peak memory" in shell.output
    assert plan["libtpu"]["peak_bytes_per_chip"] >= plan["live_bytes_per_chip"]


@pytest.mark.needs_libtpu
def test_a_chip_looks_up_the_executables_that_a_plan_kept(shell):
    """One stand-in library leads to libtpu for the plan, and then pretends to be the chip."""
    shell.write("add.py", "import torch; print((torch.ones(4).to('tpu') + 1).tolist())")
    env = {"TPU_LIBRARY_PATH": library(), "REAL_PLUGIN": discovery.find_libtpu()}
    shell("plan", "--target=v6e-1", "--cache-dir=kept", "add.py", **env)
    code = """
        import pathlib, sys
        from torch_pjrt._platform import discovery

        discovery.PCI_DEVICES = pathlib.Path(sys.argv[1])
        exec(open(sys.argv[2]).read())
    """
    env.update(stand_in("as=tpu foreign", TORCH_PJRT_PLATFORM="auto"))
    env["TORCH_PJRT_CACHE_DIR"] = shell.folder / "kept"
    done = run_python(code, chips(shell.folder, V6E, 1), shell.folder / "add.py", env=env)
    assert done.stdout == "asked to load\n[2.0, 2.0, 2.0, 2.0]\n"


def test_one_rank_of_a_job_too_large_for_this_machine(shell):
    shell.write(
        "<b>big.py",
        """
        import os, resource, torch, torch.distributed as dist
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("nccl")
        names = [None] * int(os.environ["WORLD_SIZE"])
        dist.all_gather_object(names, "a", dist.new_group(backend="gloo"))
        assert set(names) == {"a"}
        model = torch.nn.Sequential(*(torch.nn.Linear(8192, 8192, bias=False) for _ in range(96)))
        for part in (*model.bfloat16(), model):
            fully_shard(part)
        optimizer = torch.optim.AdamW(model.parameters())
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20
        while True:
            model(torch.ones(8, 8192).bfloat16().cuda()).sum().backward()
            optimizer.step(), optimizer.zero_grad()
        """,
    )
    options = ["--target=v6e-1", "--target=v6e:2x2", "--price=v6e=2", "--html=plan.html"]
    options += ["--step-tokens=1000", "--run-tokens=1e6", "--baseline-name=<i>GPU"]
    options += ["--baseline-step-seconds=1.8", "--baseline-price=10"]
    report = shell.report("plan", *options, "<b>big.py")
    one, four = report["targets"]
    assert report["version"] == 1
    assert (one["chips"], one["fits"], four["chips"], four["fits"]) == (1, False, 4, True)
    assert one["memory"]["weights"] == 12 << 30 == 4 * four["memory"]["weights"]
    assert "optimizer" in one["advice"][0]
    assert one["time"]["collectives"] == 0 < four["time"]["collectives"]
    low, high = four["step_seconds_range"]
    assert low < four["step_seconds"] == pytest.approx(sum(four["time"].values())) and high > low
    assert four["cost"]["per_run"] == pytest.approx(1000 * four["step_seconds"] * 8 / 3600)
    assert report["baseline"]["cost"]["per_million_tokens"] == pytest.approx(5)
    page = (shell.folder / "plan.html").read_text()
    assert "&lt;i&gt;GPU" in page and "<b>big" not in page and page.count("<svg") == 3
    wastes = {waste["kind"]: waste["seconds"] for waste in four["wastes"]}
    assert four["tuned_seconds"] == pytest.approx(four["step_seconds"] - sum(wastes.values()))
    assert four["tuned_seconds"] == pytest.approx(sum(four["tuned_time"].values()))
    assert wastes.get("copies", 0) < 0.1 * four["step_seconds"]
    assert four["work"]["bytes_sent"] == pytest.approx(3 * (12 << 30) * 3 / 4, rel=0.01)

    (two,) = shell.report("plan", "--target=v6e-4", "--slices=2", "--price=v6e=2", "<b>big.py")[
        "targets"
    ]
    assert (two["name"], two["cost"]["per_hour"]) == ("2 x v6e-4", 16)
    assert two["work"]["gradient_bytes"] == 12 << 30
    assert two["time"]["collectives"] > four["time"]["collectives"] + (3 << 30) / 12.5e9
    wasted = sum(waste["seconds"] for waste in two["wastes"])
    assert two["step_seconds"] == pytest.approx(two["tuned_seconds"] + wasted)


def test_a_temporary_larger_than_the_chip_and_this_machine_does_not_fit(shell):
    code = "import torch; x = torch.ones(200_000, 8).cuda(); (x @ x.t()).sort(1)[0].sum().item()"
    shell.write("huge.py", code)
    (plan,) = shell.report("plan", "--target=v6e-1", "huge.py", status=1)["targets"]
    assert not plan["fits"] and bool(plan["refusals"]) <= has_libtpu()
    assert plan["memory"]["temporaries"] > plan["limit_bytes_per_chip"]


def test_serving_under_a_name_that_the_terminal_lacks(shell):
    shell.write(
        "serve.py",
        """
        import torch

        model = torch.nn.Sequential(torch.nn.Embedding(512, 8), torch.nn.Linear(8, 512)).cuda()
        tokens = torch.arange(10).view(2, 5).cuda()
        assert (tokens * 2).sum() == 90
        for _ in range(6):
            tokens = model(tokens)[:, -1:].argmax(2)
            tokens.tolist()
        """,
    )
    options = ["--target=v5e-1", "--small-bytes=1024", "--html=plan.html", "--cache-dir=kept"]
    options += ["--baseline-name=東京", "--baseline-step-seconds=1", "--baseline-price=1"]
    report = shell.report("plan", *options, "serve.py", PYTHONIOENCODING="ascii", **as_libtpu())
    assert report["baseline"]["name"] == "東京" and r"\u6771\u4eac" in shell.output
    assert "東京" in (shell.folder / "plan.html").read_text("utf-8")
    (plan,) = report["targets"]
    assert len(os.listdir(shell.folder / "kept")) == plan["programs"]
    serving = plan["serving"]
    assert (serving["batch"], serving["prompt_tokens"], serving["new_tokens"]) == (2, 5, 6)
    assert plan["cost"]["per_request"] == pytest.approx(serving["request_seconds"] * 1.2 / 7200)


def test_a_slow_loader_starves_the_chip(shell):
    shell.write(
        "load.py",
        """
        import time, torch

        model = torch.nn.Linear(1, 1).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        slowly = lambda rows: time.sleep(0.3) or torch.ones(1, 1)
        for x in torch.utils.data.DataLoader(range(1000), collate_fn=slowly, num_workers=1):
            model(x.cuda()).sum().backward()
            optimizer.step()
        """,
    )
    (plan,) = shell.report("plan", "--target=trn2-1", "--max-steps=4", "load.py")["targets"]
    assert plan["starves"] and plan["cost"]["per_step"] is None
    assert plan["wastes"][0]["kind"] == "host" and "workers" in plan["wastes"][0]["cure"]
    assert "give --price trn2=PRICE" in shell.output and "No published run" in shell.output


def test_a_look_up_is_priced_by_its_rows(shell):
    shell.write(
        "table.py",
        """
        import torch

        table = torch.nn.EmbeddingBag(100_000_000, 16, sparse=True, device="cuda")
        optimizer = torch.optim.SGD(table.parameters(), 0.1)
        for _ in range(6):
            table(torch.ones(64, 4, dtype=torch.long).cuda()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    )
    (plan,) = shell.report("plan", "--target=v5e-1", "table.py")["targets"]
    assert plan["work"]["bytes_moved"] < plan["memory"]["weights"] / 100
    assert any("SparseCore is not used" in note for note in plan["notes"])


def test_each_stage_of_a_pipeline_is_planned(shell):
    shell.write(
        "stages.py",
        """
        import torch, torch.distributed as dist
        from torch import nn
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        dist.init_process_group("nccl")
        rank = dist.get_rank()
        layers = [nn.Linear(8192, 8192, bias=False) for _ in range(3 if rank else 1)]
        model = nn.Sequential(*([] if rank else [nn.Embedding(8192, 8192)]), *layers).cuda()
        stage = PipelineStage(model, rank, 2, torch.device("cuda"))
        schedule = ScheduleGPipe(stage, 2, loss_fn=lambda y, _: y.square().mean())
        optimizer = torch.optim.SGD(model.parameters())
        data = torch.zeros(8, 4096, dtype=torch.long)
        for batch in torch.utils.data.DataLoader(data, 2, num_workers=1, persistent_workers=True):
            tokens = batch.cuda()
            schedule.step(target=tokens) if rank else schedule.step(tokens)
            optimizer.step(), optimizer.zero_grad()
        """,
    )
    (plan,) = shell.report("plan", "--target=h100-2", "stages.py")["targets"]
    first, last = plan["stages"]
    assert [stage["memory"]["weights"] >> 28 for stage in (first, last)] == [2, 3]
    assert plan["peak_bytes_per_chip"] == last["peak_bytes_per_chip"]
    # The first stage's work on one of the two batches is not hidden, in either direction.
    assert plan["tuned_seconds"] == pytest.approx(
        last["tuned_seconds"] + first["tuned_seconds"] / 2, rel=0.1
    )
    assert plan["step_seconds"] == pytest.approx(sum(plan["time"].values()))
    assert plan["tokens_per_step"] == 2 * 4096 and "sends" in [w["kind"] for w in plan["wastes"]]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["--target=a100-8", "fail.py"], 2, "v4, v5e, v5p, v6e, tpu7x, h100"),
        (["--target=v5p", "--max-chips=2", "fail.py"], 2, "no slice of v5p has at most 2"),
        (["--target=v6e-1", "--html=no/such", "fail.py"], 2, "cannot write"),
        (["--target=v6e-1", "--baseline-price=3", "fail.py"], 2, "give both"),
        (["--target=v6e-1", "fail.py"], 3, "failed with status 1"),
        (["--max-chips=1", "--target=v6e", "fail.py"], 3, "ZeroDivisionError"),
    ],
)
def test_failures_have_their_exit_codes(shell, arguments, status, message):
    shell.write("fail.py", "import torch; torch.ones(1).cuda().neg().cpu(); 1 / 0")
    assert message in shell("plan", *arguments, status=status)


@pytest.mark.parametrize(
    ("stated", "least", "seconds"),
    [(2.25, 0, 2.25), (2.25, 2, 2.25), (-0.75, 2, 2.25), (-2.75, 0.3, 0.25), (-3.0000002, 0, 0)],
)
def test_a_roofline_keeps_its_whole_seconds(stated, least, seconds):
    """Each op of unknown cost has taken one second from what is stated."""
    for work in ({"flops": least * 918e12}, {"bytes accessed": least * 1640e9}):
        assert roofline_seconds({"optimal_seconds": stated, **work}, (918e12, 1640e9)) == seconds
