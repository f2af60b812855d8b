"""examples/train_dlrm.py gives the CPU's weights."""

import pytest
import torch

from examples import train_dlrm
from tests.distributed.launch import torchrun
from tests.support import assert_close, assert_matches_cpu, counting

STEPS = 20


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "optimizer",
    ["sgd", *(pytest.param(name, marks=pytest.mark.slow) for name in ("adagrad", "sparse_adam"))],
)
def test_on_one_rank(optimizer):
    def run(device):
        torch.manual_seed(0)
        model, generator = train_dlrm.DLRM(2, 1000), torch.Generator().manual_seed(0)
        step = train_dlrm.make_step(model, optimizer, device)
        for _ in range(STEPS):
            step(train_dlrm.generate(32, 2, 1000, generator))
        return model.parameters()

    with counting() as moved:
        assert_matches_cpu(run)
    assert moved["fallbacks"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", train_dlrm.OPTIMIZERS)
def test_on_two_ranks(optimizer, tmp_path):
    options = [f"--optimizer={optimizer}", f"--steps={STEPS}", "--tables=3", "--batch=32"]
    for device in ("tpu", "cpu"):
        arguments = ["examples/train_dlrm.py", f"--device={device}", f"--save={tmp_path / device}"]
        [(status, output)] = torchrun(
            [*arguments, *options], 2, env={"TORCH_PJRT_FALLBACK": "error"}
        )
        assert status == 0, output
    assert_close(torch.load(tmp_path / "tpu"), torch.load(tmp_path / "cpu"))
