"""What the programs of FSDP2 and DDP hold and move, by the cost model."""

import pytest

from tests.distributed.recorded_steps import LAYERS
from tests.support import run_for_json


@pytest.fixture(scope="module")
def steps():
    code = "import runpy; runpy.run_module('tests.distributed.recorded_steps', run_name='__main__')"
    return run_for_json(code, env={"TORCH_PJRT_PLATFORM": "cpu"})


@pytest.mark.parametrize("name", ["fsdp", "compiled", "ddp"])
def test_no_program_holds_a_flat_buffer(steps, name):
    assert steps[name]["longest_vector"] == 1024  # The weight of a norm.


def test_fsdp_moves_little_more_than_the_unsharded_step(steps):
    (passes, update), (whole_passes, whole_update) = (
        steps["fsdp"]["bytes"],
        steps["unsharded"]["bytes"],
    )
    assert passes <= 1.1 * whole_passes
    assert update <= 1.1 * whole_update / 4


@pytest.mark.parametrize("name", ["fsdp", "compiled"])
def test_the_next_layer_is_gathered_beside_this_one_with_no_prefetch_call(steps, name):
    assert steps[name]["overlapped_gathers"] >= LAYERS - 2
