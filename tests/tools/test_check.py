"""`torch-pjrt check` on scripts with planted problems, and on a clean one."""

import os

import pytest

from tests import has_libtpu

CLEAN = """
    import numpy, torch

    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 4))
    optimizer = torch.optim.AdamW(model.to("tpu").parameters())
    for step in range(20):
        x = torch.randn(3 if step == 19 else 4, 8).to("tpu")
        loss = torch.nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
        loss.backward()
        optimizer.step(), optimizer.zero_grad()
        if step % 5 == 0:
            print(loss.item())
    torch.save(model.state_dict(), "model.pt")
"""

PLANTED = """
    import torch, torch_pjrt

    wide_dot = torch_pjrt.stablehlo_op("planted::dot", '''
        func.func @main(%x: tensor<4x4xi64>) -> tensor<4x4xi64> {
          %y = stablehlo.dot_general %x, %x, contracting_dims = [1] x [0]
            : (tensor<4x4xi64>, tensor<4x4xi64>) -> tensor<4x4xi64>
          return %y : tensor<4x4xi64>
        }''', schema="(Tensor x) -> Tensor")
    model = torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    cache = torch.zeros(1024, 512).to(model.weight)
    for step in range(6):
        loss = model(torch.ones(2, 4).to(model.weight)).sum()
        loss.backward()
        optimizer.step()
        if loss.item() > 1e9:
            break
        spectrum = torch.fft.rfft(torch.ones(8 + step).to(loss))
        snapshot = cache.clone()
        cache[step] = 1
        torch.tpu.synchronize()
    torch.linalg.eigvals(model.weight.detach())
    wide_dot(torch.ones(4, 4).to(loss.device, torch.long)).cpu()
    (model.weight.half() @ model.weight.half()).cpu()
    import flash_attn
"""


def test_a_clean_script_has_no_problems(shell):
    shell.write("clean.py", CLEAN)
    report = shell.report("check", "--compare", "clean.py")
    assert report["problems"] == report["lines_to_change"] == []
    assert (report["version"], report["compiled_for_target"]) == (1, has_libtpu())
    assert ("nothing was compiled" in " ".join(shell.output.split())) != has_libtpu()
    assert "not compared" not in shell.output
    assert {row["name"]: row["status"] for row in report["libraries"]} == {
        "numpy": "works",
        "torch": "works",
    }


def test_each_planted_problem_is_found_at_its_line(shell):
    shell.write("planted.py", PLANTED)
    report = shell.report("check", "planted.py", status=3)
    marks = {
        "fallback": "eigvals",
        "refused": "wide_dot(",
        "emulated": "half()",
        "recompile": "rfft",
        "stall": "item()",
        "copy": "cache[step]",
        "cuda": "flash_attn",
    }
    found = {
        (problem["kind"], problem["line"]): problem["message"] for problem in report["problems"]
    }
    assert found.keys() == {(kind, shell.line("planted.py", mark)) for kind, mark in marks.items()}
    assert "from float32[8] to float32[9]" in found["recompile", shell.line("planted.py", "rfft")]
    changes = [shell.line("planted.py", mark) for mark in (".cuda()", "flash_attn")]
    assert [row["line"] for row in report["lines_to_change"]] == changes
    assert report["libraries"][0]["status"] == "adapted"


LIMITS = """
    import torch, torch.nn.functional as F
    from a_library import total

    x = torch.ones(4, 4).cuda()
    results = [x.double().sin()]
    results += [x.long() @ x.long()]
    results += [torch.linalg.matrix_exp(x)]
    heads = torch.ones(1, 1, 2560, 8).cuda()
    results += [F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)]
    results += [F.cross_entropy(F.layer_norm(x, [4]), x.argmax(1))]
    for _ in range(9):
        total(x)
    print(torch.tpu.programs()[-1].library_line)
"""


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("v5p-8", {"double()": "emulated", "long()": "emulated"}),
        ("trn2-1", {"double()": "refused", "matrix_exp": "fallback", "is_causal": "emulated"}),
        ("h100-1", {}),
    ],
)
def test_each_target_has_its_own_limits_and_a_librarys_line_is_named(shell, target, expected):
    (shell.folder / "site-packages").mkdir()
    shell.write("site-packages/a_library.py", "def total(x):\n    return x.mul(3).sum().item()")
    shell.write("limits.py", LIMITS)
    path = f"{shell.folder / 'site-packages'}:{os.environ['PYTHONPATH']}"
    options = [f"--target={target}", "--allow=stall", "limits.py"]
    report = shell.report("check", *options, status=int(bool(expected)), PYTHONPATH=path)
    found = {(p["line"], p["library_line"]): p["kind"] for p in report["problems"]}
    in_library = shell.line("site-packages/a_library.py", "item()")
    assert found == {
        (shell.line("limits.py", "total(x)"), in_library): "stall",
        **{(shell.line("limits.py", mark), ""): kind for mark, kind in expected.items()},
    }
    assert f"{in_library}\n" in shell.output and "in a_library.py:2" in shell.output


def test_compare_finds_the_first_op_that_departs(shell):
    shell.write(
        "tiny.py",
        """
        import torch

        x = torch.tensor([1.0, 1e-40]).cuda().clone()
        y = x.log()
        print(y.exp() * 2)
        """,
    )
    (problem,) = shell.report("check", "--compare", "tiny.py", status=1)["problems"]
    assert (problem["kind"], problem["line"]) == ("differs", shell.line("tiny.py", "log()"))
    assert "aten.log" in problem["message"] and "-inf" in problem["message"]
