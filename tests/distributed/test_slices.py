"""One rank's programs, recorded without running, and compiled by libtpu for a whole slice."""

import re

import pytest

from tests.support import run_for_json

ONE_RANK = """
    import json, sys, torch, torch.distributed as dist
    from examples import train_llama
    from torch_pjrt._base import _C
    from torch_pjrt._tools import journal
    from torch_pjrt._device import _state

    ranks, tensor_parallel = map(int, sys.argv[1:])
    _state.keep_journal(small_bytes=1 << 20)
    dist.init_process_group(rank=1, world_size=ranks, store=dist.HashStore())
    model, mesh = train_llama.build(tensor_parallel, layers=4, width=256)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        journal.take_launches()
        train_llama.step(model, optimizer, torch.ones(2, 128, dtype=torch.long, device="tpu"))
    programs = {e.program.text(): e.program.devices() for e in journal.take_launches()}
    for text, devices in programs.items():
        assert b"temporary_bytes" in _C.target_figures(text, devices, b"")
    print(json.dumps(programs))
"""


def has_matmul_apart_from_gather(text):
    """Whether `main` has an all-gather, and a matmul that does not follow from it."""
    bodies = dict(re.findall(r"func\.func [^@]*@(\w+)(.*?)(?=func\.func|\Z)", text, re.DOTALL))
    gathered, is_found = set(), False
    for line in bodies["main"].splitlines():
        if not (call := re.match(r'\s*(%.*?) = "func.call"\((.*?)\).*callee = @(\w+)', line)):
            continue
        results, arguments, name = call.groups()
        if "all_gather" in bodies[name] or gathered & set(re.findall(r"%\w+", arguments)):
            gathered.update(results.split(", "))
        elif "dot_general" in bodies[name]:
            is_found = True
    return is_found and bool(gathered)


@pytest.mark.needs_libtpu
@pytest.mark.parametrize("tensor_parallel", [1, 2])
@pytest.mark.parametrize(
    ("target", "ranks"),
    [
        ("v6e:2x2", 4),
        pytest.param("v6e:16x16", 256, marks=pytest.mark.slow),
        pytest.param("tpu7x:2x2x1", 8, marks=pytest.mark.slow),
    ],
)
def test_a_sharded_llama_compiles_and_can_overlap_its_gathers(target, ranks, tensor_parallel):
    env = {"TORCH_PJRT_CHECK_TARGET": target, "TORCH_PJRT_PLATFORM": "cpu"}
    programs = run_for_json(ONE_RANK, ranks, tensor_parallel, env=env, timeout=900)
    assert {len(devices) for devices in programs.values()} - {0} == {ranks}
    sizes = set(map(int, re.findall(r"replica_groups.*?tensor<\d+x(\d+)", "".join(programs))))
    assert sizes == {ranks // tensor_parallel, tensor_parallel} - {1}
    assert any("reduce_scatter" in text for text in programs)
    assert any(map(has_matmul_apart_from_gather, programs))


@pytest.mark.needs_libtpu
def test_every_collective_compiles_in_every_kind_of_dtype():
    code = """
        import json, torch, torch.distributed as dist
        from torch_pjrt._tools import journal
        from torch_pjrt._device import _state

        _state.keep_journal(small_bytes=1 << 20)
        dist.init_process_group(rank=0, world_size=4, store=dist.HashStore())
        for name in "bool uint8 int32 int64 float8_e5m2 half bfloat16 float double cfloat".split():
            x = torch.empty(8, 3, dtype=getattr(torch, name), device="tpu")
            dist.all_reduce(x)
            dist.all_reduce(x, dist.ReduceOp.AVG if x.is_complex() else dist.ReduceOp.MAX)
            dist.broadcast(x, 2)
            dist.reduce_scatter_tensor(x[:2], x)
            dist.all_gather_into_tensor(x, x[:2])
            dist.all_to_all_single(x, x)
        launches = journal.take_launches()
        print(json.dumps([entry.program.refusal() for entry in launches]))
    """
    refusals = run_for_json(code, env={"TORCH_PJRT_CHECK_TARGET": "v6e:2x2"})
    assert set(refusals) == {None}
