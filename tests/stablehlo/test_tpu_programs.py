"""No TPU compiler runs in CI, so a change to what a TPU gets must be seen and meant."""

from pathlib import Path

from tests.support import run_python

PINNED = Path(__file__).with_name("pinned")
VERIFY = """
    import sys
    from pathlib import Path
    from jax._src.interpreters.mlir import make_ir_context
    from jaxlib.mlir import ir

    with make_ir_context():
        modules = [ir.Module.parse(file.read_text()) for file in Path(sys.argv[1]).iterdir()]
        print(sum(module.operation.verify() for module in modules))
"""


def texts(folder):
    return {file.name: file.read_text() for file in folder.iterdir()}


def test_typical_programs_are_as_pinned(tmp_path):
    code = "import sys; from tests.stablehlo.tpu_programs import main; main(sys.argv[1])"
    run_python(code, tmp_path, env={"TORCH_PJRT_PLATFORM": "cpu"})
    assert texts(tmp_path) == texts(PINNED)


def test_jaxlibs_verifier_accepts_them():
    assert run_python(VERIFY, PINNED).stdout == "6\n"


def test_the_ragged_products_give_the_cpus_values_in_jaxlib():
    code = """
        import sys, jax, jax.extend, numpy as np, jax.numpy as jnp
        from jax._src.interpreters.mlir import make_ir_context
        from jaxlib.mlir import ir, passmanager
        from jaxlib.mlir.dialects import stablehlo

        # XLA:CPU lacks the op, so it gets CHLO's own expansion of it.
        stablehlo.register_stablehlo_passes()
        with make_ir_context():
            module = ir.Module.parse(open(sys.argv[1]).read())
            expand = "builtin.module(func.func(chlo-legalize-to-stablehlo))"
            passmanager.PassManager.parse(expand).run(module.operation)
        backend = jax.extend.backend.get_backend("cpu")
        program = backend.compile_and_load(str(module), backend.devices()[:1])
        draw, ends = np.random.default_rng(0), [10, 10, 37, 60]
        x, weights = (draw.integers(-1, 2, s).astype("f") for s in [(64, 128), (4, 128, 256)])
        x[60:] = np.nan
        given = jnp.bfloat16(x), jnp.bfloat16(weights), jnp.int32(np.array(ends))
        y, sums, _ = (np.float32(each) for each in program.execute(list(given)))
        assert not y[60:].any()
        for group, rows in enumerate(map(slice, [0, *ends], ends)):
            np.testing.assert_array_equal(y[rows], x[rows] @ weights[group])
            np.testing.assert_allclose(sums[group], x[rows].T @ y[rows], rtol=2**-8)
    """
    run_python(code, PINNED / "grouped_products.mlir", env={"JAX_PLATFORMS": "cpu"})


def test_ragged_products_of_any_number_of_rows_share_a_program():
    code = """
        import torch
        from torch.nn import functional as F
        from tests.stablehlo.tpu_programs import tensor
        from torch_pjrt._device import _state
        from torch_pjrt._tools.journal import take_launches

        _state.keep_journal(1 << 10, ("tpu",), 4)
        texts = []
        for rows in (72, 136, 200, 208, 216, 224):
            x, weights, ends = tensor(rows, 128), tensor(4, 128, 256), tensor(4, dtype=torch.int32)
            take_launches()
            sums = F.grouped_mm(x.t(), F.grouped_mm(x, weights, offs=ends), offs=ends)
            texts += [launch.program.text() for launch in take_launches()]
        (text,) = set(texts[-3:])
        print(text.count('"chlo.ragged_dot"'))
    """
    assert run_python(code, env={"TORCH_PJRT_PLATFORM": "cpu"}).stdout == "2\n"
