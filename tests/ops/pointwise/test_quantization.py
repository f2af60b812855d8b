"""Fake quantization, which PyTorch's databases do not reach."""

import pytest
import torch
from torch.ao.quantization import (
    FusedMovingAvgObsFakeQuantize,
    MovingAverageMinMaxObserver,
    MovingAveragePerChannelMinMaxObserver,
)

from tests.support import DEVICE, assert_matches_cpu, counting, sample

CALLS = {
    "numbers": lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, 0.11, 2, -8, 7),
    "tensors": lambda x, s, z: torch.fake_quantize_per_tensor_affine(
        x, s[0].detach(), z[0].int(), -8, 7
    ),
    "channels": lambda x, s, z: torch.fake_quantize_per_channel_affine(
        x, s.detach(), z.int(), 1, -8, 7
    ),
    "learnable": lambda x, s, z: torch._fake_quantize_learnable_per_tensor_affine(
        x, s[:1], z[:1], -8, 7, 0.5
    ),
    "learnable channels": lambda x, s, z: torch._fake_quantize_learnable_per_channel_affine(
        x, s, z, 1, -8, 7, 0.5
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients(name):
    def run(device):
        leaves = [sample(5, 3, 4), torch.tensor([0.11, 0.3, 0.07]), torch.tensor([2.0, 0.0, 5.0])]
        leaves = [leaf.to(device).requires_grad_() for leaf in leaves]
        y = CALLS[name](*leaves)
        y.backward(sample(5, 3, 4, seed=1).to(device))
        return [y, *(leaf.grad for leaf in leaves if leaf.grad is not None)]

    with counting() as moved:
        assert_matches_cpu(run)
    assert moved["fallbacks"] == 0


@pytest.mark.filterwarnings("ignore:.*resizes the running statistics")
@pytest.mark.parametrize(
    ("observer", "scheme", "fallbacks"),
    [
        (MovingAverageMinMaxObserver, torch.per_tensor_affine, 0),
        (MovingAverageMinMaxObserver, torch.per_tensor_symmetric, 0),
        (MovingAveragePerChannelMinMaxObserver, torch.per_channel_symmetric, 1),
    ],
)
def test_a_fused_observer_follows_its_input(observer, scheme, fallbacks):
    def run(device):
        module = FusedMovingAvgObsFakeQuantize(
            observer, -128, 127, dtype=torch.qint8, qscheme=scheme
        ).to(device)
        results = [module((sample(4, 9, seed=i) * (i + 1)).to(device)) for i in range(3)]
        return [*results, module.scale, module.zero_point]

    with counting() as moved:
        assert_matches_cpu(run)
    assert moved["fallbacks"] == fallbacks


def test_quantized_tensors_are_refused_with_no_fallback():
    with counting() as moved, pytest.raises(NotImplementedError, match="quantized tensors are not"):
        torch.quantize_per_tensor(sample(3, 3).to(DEVICE), 0.1, 0, torch.qint8)
    assert moved["fallbacks"] == 0
