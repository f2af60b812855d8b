"""The cost model. Its seconds are computed from tables, and no clock is read."""

import pytest

from tests.hardware import as_libtpu
from tests.support import run_for_json
from torch_pjrt._platform.chips import plannable_generations

SQUARE = 2 * 4096 * 4096  # The bytes of a bfloat16 matrix.
COPIES, COLLECTIVES = 3, 4  # Positions among the parts.


@pytest.fixture(scope="module")
def scenes():
    return run_for_json(
        "from tests.cost.scenes import main; main()", env={"TORCH_PJRT_PLATFORM": "cpu"}
    )


def flops_at(side, teraflops):
    return 2 * side**3 / (teraflops * 1e12)


# From microbenchmarks/ of AI-Hypercomputer/tpu-recipes at c8cfe2f.
TPU7X_TERAFLOPS = {128: 2.59, 256: 18.3, 512: 105, 1024: 350, 2048: 679, 4096: 893, 16384: 950}
PUBLISHED = {
    "matmul 8192 on v6e": 1.329e-3,
    "pass 32 on v6e": 2 * (32 << 20) / 1360e9,
    **{f"matmul {side} on tpu7x": flops_at(side, rate) for side, rate in TPU7X_TERAFLOPS.items()},
    **{
        f"pass {n} on tpu7x": 2 * (n << 20) / speed
        for n, speed in [(2, 1379e9), (16, 2757e9), (128, 3200e9)]
    },
    # The speed is of what the other three chips of four hold.
    "gather 98 on tpu7x": 1.6e6 * 0.75 / 72e9,
    "gather 1526 on tpu7x": 25e6 * 0.75 / 162e9,
    "gather 24597 on tpu7x": 403e6 * 0.75 / 179e9,
}


def test_it_meets_the_microbenchmarks_that_it_was_fitted_to(scenes):
    errors = {name: scenes[name]["seconds"] / seconds - 1 for name, seconds in PUBLISHED.items()}
    assert {name: error for name, error in errors.items() if abs(error) > 0.1} == {}


def test_fused_ops_read_each_input_once_and_write_only_results(scenes):
    assert scenes["chain on v6e"]["bytes_moved"] == pytest.approx(2 * SQUARE, abs=64)
    assert scenes["chain on v6e"]["temporary_bytes"] == 0
    assert scenes["several results on v6e"]["bytes_moved"] == pytest.approx(4 * SQUARE, abs=64)


def test_temporaries_are_freed_after_their_last_use(scenes):
    assert scenes["three products on v6e"]["flops"] == 4 * 2 * 4096**3
    assert scenes["three products on v6e"]["temporary_bytes"] == 2 * SQUARE


@pytest.mark.parametrize(("chip", "slowdown"), [("v6e", 6), ("h100", 989 / 67)])
def test_float32_products_take_the_chips_own_passes(scenes, chip, slowdown):
    wide, narrow = (scenes[f"{dtype} on {chip}"]["tuned"] for dtype in ("float32", "bfloat16"))
    assert wide / narrow == pytest.approx(slowdown, rel=0.06)


def test_a_product_is_padded_to_the_matrix_unit(scenes):
    flops = 2 * 8192 * 8192 * 128
    assert scenes["half a unit on v6e"]["flops"] == flops
    assert scenes["half a unit on v6e"]["seconds"] > 2 * flops / 918e12


def test_a_tpu_pads_arrays_to_tiles(scenes):
    assert scenes["narrow on v6e"]["padding"] == 2 * 3 * 4 << 16
    assert scenes["narrow on v6e"]["bytes_moved"] == 2 * 8 * 4 << 16
    assert scenes["narrow on h100"]["padding"] == 0


def test_a_write_costs_what_it_writes_unless_the_old_value_is_kept(scenes):
    assert scenes["write on v6e"]["bytes_moved"] < SQUARE / 100
    kept = scenes["write beside a clone on v6e"]
    assert kept["bytes_moved"] > 2 * SQUARE and kept["parts"][COPIES] > 0.8 * kept["seconds"]
    assert kept["tuned"] < kept["seconds"] / 4


def test_a_loop_costs_its_expected_trips_and_on_trainium_its_bound(scenes):
    whole = 4 * 4 * 8192 * 8192 * 128
    assert scenes["attention on h100"]["flops"] == scenes["attention on trn2"]["flops"] == whole
    assert scenes["causal attention on h100"]["flops"] == whole * 4.5 / 8
    assert scenes["causal attention on trn2"]["flops"] == whole


def test_only_work_that_does_not_depend_on_a_collective_hides_it(scenes):
    beside, between = (
        scenes["gather beside a product on v6e"],
        scenes["sum between products on v6e"],
    )
    assert beside["bytes_sent"] == 7 * SQUARE and beside["collective_seconds"] > 1e-3
    assert beside["parts"][COLLECTIVES] == pytest.approx(0, abs=1e-9)
    assert between["bytes_sent"] == 2 * SQUARE * 7 / 8
    assert between["parts"][COLLECTIVES] == pytest.approx(between["collective_seconds"])
    assert between["tuned"] > between["collective_seconds"]


def test_each_figure_of_each_chip_has_a_source():
    chips = plannable_generations()
    assert chips.keys() >= {"v4", "v5e", "v5p", "v6e", "tpu7x", "h100", "h200", "trn2", "trn3"}
    assert all(known.sources.keys() == known.figures.keys() for known in chips.values())
    assert {name for name, known in chips.items() if "price" in known.figures} == {
        name for name, known in chips.items() if known.platform == "tpu"
    }


@pytest.mark.parametrize(
    "names", ["mlp gpt resnet", pytest.param("bert generate", marks=pytest.mark.slow)]
)
def test_it_counts_products_as_the_cpu_plugin_does(names):
    env = {**as_libtpu(), "TORCH_PJRT_CHECK_TARGET": "v6e-1", "TORCH_PJRT_PLATFORM": "cpu"}
    counts = run_for_json("from tests.cost.counts import main; main()", *names.split(), env=env)
    assert [*counts] == names.split()
    for ours, plugins in counts.values():
        assert ours == pytest.approx(plugins, rel=0.02) and ours > 0


@pytest.mark.slow
def test_every_op_is_lowered_and_priced_for_every_kind_of_target():
    code = "from tests.cost.every_op import main; main()"
    priced, faults = run_for_json(code, env={"TORCH_PJRT_PLATFORM": "cpu"}, timeout=1800)
    assert faults == [] and priced > 1500


def test_a_compiled_token_is_one_launch_that_moves_little_but_its_weights():
    counts = run_for_json("""
        import json
        from benchmarks.decoding import CONFIG, count_token
        CONFIG.num_hidden_layers, CONFIG.vocab_size = 3, 4096
        CONFIG.layer_types = CONFIG.layer_types[:3]
        print(json.dumps(count_token(CONFIG)))
    """)
    assert (counts["launches"], counts["reads"]) == (1, 1)
    assert 1 <= counts["bytes_over_weights_and_cache"] <= 1.2
