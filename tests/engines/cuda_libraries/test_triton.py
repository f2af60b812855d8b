"""Triton kernels on the device. The reference is Triton's own interpreter."""

import re

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

import torch_pjrt
from tests.engines.cuda_libraries import triton_cases
from tests.support import DEVICE, assert_close, counting, run_python, sample, sync


def test_kernels_give_the_interpreters_results(tmp_path):
    code = f"from {triton_cases.__name__} import *; import sys"
    code += "; torch.save(run_all('cpu'), sys.argv[1])"
    run_python(code, tmp_path / "expected", env={"TRITON_INTERPRET": 1})
    with counting() as moved:
        results = triton_cases.run_all(DEVICE)
    assert moved["fallbacks"] == 0 and all(out.any() for _, out in results.values())
    assert_close(results, torch.load(tmp_path / "expected"))


@triton.jit
def scale(x, out, n, stride, factor, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out + at, tl.load(x + at * stride, at < n) * factor, at < n)


def test_new_arguments_and_grids_compile_nothing():
    x, out = sample(4000).to(DEVICE), torch.zeros(1000, device=DEVICE)
    sync()
    scale[(32,)](x, out, 1000, 2, 1.5, 32)
    for n, stride, factor in ((1, 1, 2.0), (16, 3, -1.0), (777, 4, 0.5)):
        with counting() as moved:
            scale[(triton.cdiv(n, 32),)](x[3:], out, n, stride, factor, 32)
        assert moved["programs"] == moved["host_reads"] == 0
        assert_close(out.cpu()[:n], x.cpu()[3::stride][:n] * factor)


def test_a_descriptor_takes_its_last_stride_from_an_argument():
    @triton.jit
    def copy(x, out, row_stride, column_stride):
        rows = tl.make_tensor_descriptor(x, [4, 8], [row_stride, column_stride], [4, 8])
        at = tl.arange(0, 4)[:, None] * 8 + tl.arange(0, 8)
        tl.store(out + at, rows.load([0, 0]))

    x, out = sample(4, 16).to(DEVICE), torch.zeros(4, 8, device=DEVICE)
    copy[(1,)](x, out, *x.stride())
    assert_close(out, x[:, :8])


def test_sizes_that_vary_stop_compiling():
    programs = []
    for n in range(300, 330, 3):
        x, out = sample(n).to(DEVICE), torch.zeros(n).to(DEVICE)
        with counting() as moved:
            scale[(triton.cdiv(n, 32),)](x, out, n, 1, 2.0, 32)
        assert_close(out, sample(n) * 2)
        programs.append(moved["programs"])
    assert sum(programs[5:]) == 0


def test_views_of_one_storage_see_each_others_writes_and_autograd_sees_none():
    x = torch.arange(64.0, device=DEVICE).view(2, 32)
    scale[(1,)](x[0], x[1], 20, 1, 2.0, 32)
    assert x[1].tolist() == [*range(0, 40, 2), *range(52, 64)] and x._version == 0


def test_an_access_out_of_bounds_names_its_line():
    x, out = torch.ones(8, device=DEVICE), torch.zeros(8, device=DEVICE)
    with pytest.raises(IndexError, match=r"load at .*test_triton.py:\d+ reaches index 14.* size 8"):
        scale[(1,)](x, out, 8, 2, 1.0, 8)
        sync()
    with pytest.raises(ValueError, match="must be a tensor on the device, got one on cpu"):
        scale[(1,)](x.cpu(), out, 8, 1, 1.0, 8)


@triton.jit
def assembly(x):
    tl.store(x, tl.inline_asm_elementwise("mov.u32 $0, 1;", "=r", [], tl.int32, True, 1))


@triton.jit
def through_a_table(x):
    tl.store(tl.load(x).to(tl.int64).to(tl.pointer_type(tl.int32)), 1)


@triton.jit
def barrier_of_the_grid(x):
    tl.atomic_add(x, 1)
    while tl.load(x, volatile=True) < tl.num_programs(0):
        pass


@pytest.mark.parametrize(
    ("kernel", "line", "message"),
    [
        (assembly, 2, "inline assembly"),
        (through_a_table, 2, "did not get as a tensor"),
        (barrier_of_the_grid, 3, "waits for a later program"),
    ],
)
def test_what_cannot_run_names_its_line(kernel, line, message):
    line += kernel.fn.__code__.co_firstlineno
    with pytest.raises(RuntimeError, match=f"test_triton.py:{line}.*{message}"):
        kernel[(2,)](torch.zeros(1, dtype=torch.int32, device=DEVICE))
        sync()


@triton.jit
def in_place(x, out, n):
    for start in range(0, n, 64):
        at = start + tl.arange(0, 64)
        old, first = tl.load(x + at), tl.load(x + start)
        tl.store(x + at, 1)
        tl.store(out + at, old + first + tl.atomic_add(x + at // 2, 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_loop_never_copies_what_it_updates(dtype):
    x, out = (torch.zeros(2**16, dtype=dtype, device=DEVICE) for _ in range(2))
    sync()
    in_place[(2,)](x, out, 128)
    sync()
    optimised = torch.tpu.programs()[-1].hlo()
    assert "[65536]" in optimised and not re.search(r"\[(65536|1024,64)\]\S* copy\(", optimised)


@triton.jit
def with_descriptors(source, target):
    block = source.load([tl.program_id(0) * 8, 0])
    target.store([tl.program_id(0) * 8, 0], libdevice.tanh(block) + libdevice.pow(block, 2))


def test_descriptors_and_libdevice():
    x, out = sample(20, 12).to(DEVICE), torch.zeros(20, 12, device=DEVICE)
    with_descriptors[(3,)](*(TensorDescriptor.from_tensor(each, [8, 16]) for each in (x, out)))
    assert_close(out, x.tanh() + x * x)


@triton.autotune([triton.Config({"block": size}) for size in (16, 32, 64)], key=["n"])
@triton.heuristics({"is_even": lambda given: given["n"] % given["block"] == 0})
@triton.jit
def tuned(x, out, n, block: tl.constexpr, is_even: tl.constexpr):
    tl.static_assert(block > 16)
    at = tl.program_id(0) * block + tl.arange(0, block)
    tl.atomic_add(out + at, tl.load(x + at, at < n) + block + is_even, at < n)


def test_autotuning_takes_the_first_configuration_that_compiles():
    x, out = sample(96).to(DEVICE), torch.zeros(96, device=DEVICE)
    tuned[lambda given: (triton.cdiv(96, given["block"]),)](x, out, 96)
    assert_close(out, x + 33)


@triton.autotune([triton.Config({"block": size}) for size in (16, 32)], key=[])
@triton.jit
def square(x, out, n, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    value = tl.load(x + at, at < n)
    tl.store(out + at, value * value, at < n)


def launch_square(x, wrap=lambda kernel: kernel):
    out, n = torch.empty_like(x), x.numel()
    wrap(square)[lambda given: (triton.cdiv(n, given["block"]),)](x, out, n)
    return out


@torch.library.triton_op("tests::square", mutates_args=())
def square_op(x: torch.Tensor) -> torch.Tensor:
    return launch_square(x, torch.library.wrap_triton)


square_op.register_autograd(
    lambda ctx, grad: 2 * grad * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


@pytest.mark.parametrize("compiles", [False, True])
def test_kernels_share_a_program_with_the_ops_around_them(compiles):
    def function(x):
        with torch.autocast(DEVICE):
            return (square_op(x + 1) + launch_square(x.detach())).sum()

    function = torch.compile(function, fullgraph=True) if compiles else function
    for seed in range(3):
        x = sample(50, seed=seed).to(DEVICE).requires_grad_()
        with counting() as moved:
            total = function(x)
        assert moved["launches"] == 1 and (seed == 0 or moved["programs"] == 0)
        assert_close(total, ((x + 1) ** 2 + x**2).sum())
        assert_close(torch.autograd.grad(total, x)[0], 2 * (x + 1))


@pytest.mark.slow
def test_kernels_are_exported(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x):
            doubled, out = torch.empty_like(x), torch.zeros_like(x)
            scale[(3,)](x, doubled, 96, 1, 2.0, 32, num_warps=2)
            tuned[lambda given: (triton.cdiv(96, given["block"]),)](doubled, out, 96)
            return out + launch_square(x) + square_op(x)

    torch_pjrt.export(Model(), tmp_path, (sample(96).to(DEVICE),))
    x = sample(96, seed=1).to(DEVICE)
    assert_close(torch_pjrt.load(tmp_path)(x), 2 * x + 33 + 2 * x**2)


SCRIPT = """
    import torch
    try:
        import triton, triton.language as tl
    except ImportError:
        triton = None
    if triton:
        @triton.jit
        def double(x, n):
            for start in range(0, n, 1024):
                at = start + tl.arange(0, 1024)
                tl.store(x + at, tl.load(x + at) * 2)
    x = torch.ones(65536, device="cuda")
    double[(1,)](x, 1024) if triton else x[:1024].mul_(2)  # Short.
    y = torch.ones(65537, device="cuda")
    double[(1,)](y, 65536) if triton else y[:65536].mul_(2)  # Long.
    print("total", (x.sum() + y.sum()).item())
"""


@pytest.mark.slow
def test_a_script_keeps_its_fallback_unless_told_and_the_tools_price_its_kernels(shell):
    shell.write("own.py", SCRIPT)
    report = shell.report("check", "own.py")
    assert "total 197633" in shell.output and "--supply triton" in shell.output
    assert [row["asked"] for row in report["substitutions"]] == ["triton"]
    checked = shell.report("check", "--supply", "triton", "own.py")
    assert "total 197633" in shell.output and "Triton kernels" in shell.output
    planned = shell.report("plan", "--target", "v6e-1", "--supply", "triton", "own.py")
    for long, short in (checked["triton_kernels"], planned["targets"][0]["triton_kernels"]):
        assert (long["name"], long["line"]) == ("double", shell.line("own.py", "Long."))
        assert long["seconds"] > 10 * short["seconds"] > 0
