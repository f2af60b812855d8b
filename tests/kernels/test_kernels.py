"""Custom kernels, from StableHLO text and from JAX."""

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental import pallas as pl

import torch_pjrt
from tests.support import DEVICE, assert_close, counting, run_for_json, sample

PRODUCT = """
// Two results, a helper, and a location.
#here = loc("a { file":1:1)
module @product attributes {mhlo.num_replicas = 1 : i32} {
  func.func private @times(%a: tensor<4xf32>, %b: tensor<4xf32>) -> tensor<4xf32> {
    %0 = stablehlo.multiply %a, %b : tensor<4xf32> loc(#here)
    return %0 : tensor<4xf32>
  }
  func.func @main(%a: tensor<4xf32>, %b: tensor<4xf32>) -> (tensor<4xf32>, tensor<4xf32>) {
    %0 = func.call @times(%a, %b) : (tensor<4xf32>, tensor<4xf32>) -> tensor<4xf32>
    %1 = stablehlo.add %a, %b : tensor<4xf32>
    return %0, %1 : tensor<4xf32>, tensor<4xf32>
  }
}
"""


def elementwise(op):
    def write(x):
        kind = f"tensor<{''.join(f'{n}x' for n in x.shape)}f32>"
        body = f"%0 = stablehlo.{op} %x : {kind}\n return %0 : {kind}"
        return f"func.func @main(%x: {kind}) -> {kind} {{ {body} }}"

    return write


def pallas_double(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = 2 * x_ref[...] + pl.program_id(0)

    block = pl.BlockSpec((8, 128), lambda i: (i, 0))
    return pl.pallas_call(
        kernel,
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(x.shape[0] // 8,),
        in_specs=[block],
        out_specs=block,
    )(x)


product = torch_pjrt.stablehlo_op(
    "tests::product", PRODUCT, backward=lambda p, s, a, b: (p * b + s, p * a + s)
)
cosine = torch_pjrt.stablehlo_op("tests::cosine", elementwise("cosine"))
sine = torch_pjrt.stablehlo_op(
    "tests::sine", elementwise("sine"), backward=lambda g, x: g * cosine(x)
)
picked = torch_pjrt.jax_op(
    "tests::picked",
    lambda x, index, power, negate: (-1 if negate else 1) * jnp.tanh(x)[index] ** power,
    schema="(Tensor x, Tensor index, int power, bool negate=False) -> Tensor",
)
double = torch_pjrt.jax_op("tests::double", pallas_double, backward=lambda g, x: 2 * g)

CASES = {
    "text": (
        (4,),
        lambda x: torch.mul(*product(x, x.exp())),
        lambda x: x * x.exp() * (x + x.exp()),
    ),
    "written": ((3, 5), lambda x: sine(x.t() + 1), lambda x: (x.t() + 1).sin()),
    "jax": (
        (5, 2),
        lambda x: (
            picked(x, torch.arange(3, device=x.device), 3) + picked(x, x[0].argmax(), 2, True)
        ),
        lambda x: x.tanh()[:3] ** 3 - x.tanh()[x[0].argmax()] ** 2,
    ),
    "pallas": (
        (16, 128),
        lambda x: double(x.sin()),
        lambda x: 2 * x.sin() + (torch.arange(16) // 8)[:, None],
    ),
}


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_in_one_launch_each(name, mode):
    shape, kernel, reference = CASES[name]
    kernel = torch.compile(kernel, fullgraph=True) if mode == "compiled" else kernel

    def run(function, device):
        x = sample(*shape).to(device).requires_grad_()
        y = function(x)
        return y, *torch.autograd.grad(y.square().sum(), x)

    for _ in range(2):
        with counting() as moved:
            found = run(kernel, DEVICE)
        assert_close(found, run(reference, "cpu"))
        assert (moved["launches"], moved["fallbacks"]) == (2, 0)


def test_sizes_that_vary_reach_a_kernel_without_padding():
    for size in (9, 12, 10, 13, 11):
        assert_close(sine(sample(size).to(DEVICE) + 1).sum(), (sample(size) + 1).sin().sum())


@pytest.mark.needs_libtpu
def test_pallas_compiles_to_mosaic_for_a_tpu():
    code = """
        import json, torch
        from tests.kernels.test_kernels import double, pallas_double
        from torch_pjrt._kernels.from_jax import write

        total = double(torch.ones(16, 128, device="tpu")).sum().item()
        texts = [write(pallas_double, for_tpu, [torch.ones(16, 128)]) for for_tpu in (False, True)]
        checked = torch.tpu.counters()["target_compiles"]
        print(json.dumps([total, checked, ["tpu_custom_call" in text for text in texts]]))
    """
    env = {"TORCH_PJRT_CHECK_TARGET": "v6e-1", "TORCH_PJRT_CACHE_SIZE": 0}
    assert run_for_json(code, env=env) == [16 * 128 * 2.5, 1, [False, True]]


def test_wrong_arguments_name_both_sides():
    with pytest.raises(ValueError, match=r"tests::product: .*4xf32.* got .*5xf32"):
        product(*sample(2, 5).to(DEVICE))
    with pytest.raises(RuntimeError, match="tests::cosine has no gradient"):
        cosine(sample(2).to(DEVICE).requires_grad_()).sum().backward()


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("plain", PRODUCT, "library::op"),
        ("tests::a", PRODUCT.replace("@main", "@other"), "must define @main.*@times, @other"),
        ("tests::b", PRODUCT.rstrip("}\n "), "bracket missing, from line 9"),
        ("tests::c", PRODUCT.replace("<4x", "<?x"), "fixed sizes"),
        ("tests::d", "", "no func.func"),
        ("tests::e", PRODUCT.replace("<4x", f"<{2**64}x"), "fewer than 2"),
    ],
)
def test_a_bad_definition_says_why(name, text, words):
    with pytest.raises(ValueError, match=words):
        torch_pjrt.stablehlo_op(name, text)


def write_row(table, row, index):
    return -row, jax.lax.dynamic_update_index_in_dim(table, row, index, 0)


@pytest.mark.parametrize("prepare", [lambda f: f, torch.compile], ids=["eager", "compiled"])
def test_a_kernel_writes_to_its_argument_in_place(prepare):
    name = f"tests::write_{'compiled' if prepare is torch.compile else 'eager'}_"
    write = torch_pjrt.jax_op(
        name, write_row, schema="(Tensor(a!) t, Tensor row, Tensor i) -> Tensor"
    )
    table, step = torch.zeros(4096, 256, device=DEVICE), prepare(lambda *x: write(*x) + 1)
    row, index, version = sample(256).to(DEVICE), torch.tensor(7).int().to(DEVICE), table._version
    step(table, row, index).cpu()
    torch.tpu.reset_peak_memory_stats()
    result = step(table, 2 * row, index)
    assert_close((result, table[7], table.sum()), (1 - 2 * row, 2 * row, 2 * row.sum()))
    assert table._version > version
    assert torch.tpu.max_memory_allocated() - torch.tpu.memory_allocated() < table.nbytes / 2


def test_a_kernel_that_only_writes():
    schema = "(Tensor(a!) x, Tensor(b!) y) -> ()"
    mix = torch_pjrt.jax_op("tests::mix_", lambda x, y: (x + y, x - y), schema=schema)
    x, y = torch.full((3,), 5.0, device=DEVICE), torch.ones(2, 3, device=DEVICE)
    assert mix(x, y[1]) is None
    assert (x.tolist(), y.tolist()) == ([6] * 3, [[1] * 3, [4] * 3])
    with pytest.raises(
        ValueError, match=r"x is a tensor<3xf32>, but @main gives a tensor<2x3xf32>"
    ):
        mix(x, y)


def test_a_writer_may_run_other_ops():
    x = torch.full((5,), 2.0, device=DEVICE)

    def write(argument):
        assert x.neg().sum().item() == -10
        return elementwise("sqrt")(argument)

    root = torch_pjrt.stablehlo_op("tests::reentrant", write)
    for _ in range(2):
        assert_close(root(x), torch.full((5,), 2**0.5))
        assert x.neg().sum().item() == -10


def test_a_writer_gets_each_argument_as_it_was_passed():
    cases = {
        "str": ["", "a"],
        "str?": [None, ""],
        "str[]": [[], ["", "b"], ["a", "b"]],
        "bool?": [None, False],
        "bool[]": [[True], [False, True]],
        "int[]?": [None, [], [0]],
        "float[]": [[], [1.0]],
        "Scalar": [True, 1, 1.0, 1 + 2j],
        "Scalar[]": [[1, 2.5]],
        "ScalarType": [torch.bfloat16, torch.bool, torch.complex64],
    }
    seen, x = [], torch.ones(2, device=DEVICE)

    def write(x, given):
        seen.append(given)
        return elementwise("sine")(x)

    for i, (kind, values) in enumerate(cases.items()):
        op = torch_pjrt.stablehlo_op(
            f"tests::f{i}", write, schema=f"(Tensor x, {kind} a) -> Tensor"
        )
        for value in values:
            op(x, value)
            assert repr(seen.pop()) == repr(value)
    with pytest.raises(ValueError, match="where is a Device"):
        torch_pjrt.stablehlo_op("tests::g", write, schema="(Tensor x, Device where) -> Tensor")


def test_text_saved_on_windows_reads_the_same():
    op = torch_pjrt.stablehlo_op("tests::windows", "\ufeff" + PRODUCT.replace("\n", "\r\n"))
    assert op(*torch.full((2, 4), 3.0, device=DEVICE))[0].tolist() == [9] * 4


def test_text_that_the_compiler_refuses_names_the_op():
    op = torch_pjrt.stablehlo_op("tests::refused", elementwise("no_such_op"))
    with pytest.raises(RuntimeError, match="refused tests::refused"):
        op(sample(2).to(DEVICE)).cpu()
    assert_close(cosine(sample(2).to(DEVICE)), sample(2).cos())
