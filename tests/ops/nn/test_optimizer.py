"""The fused optimizers together with GradScaler, which OptimizerInfo does not reach."""

import functools
import math

import pytest
import torch

from tests.support import DEVICE, assert_close, assert_matches_cpu, counting, sample

OPTIMIZERS = {
    "adamw": functools.partial(torch.optim.AdamW, amsgrad=True),
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1),
}


def train(device, name, fused, overflows):
    """One step for each of `overflows`, which says whether its gradient is infinite."""
    parameters = [sample(3, seed=seed).to(device).requires_grad_() for seed in range(2)]
    optimizer = OPTIMIZERS[name](parameters, lr=0.1, fused=fused)
    scaler = torch.amp.GradScaler(device, init_scale=8.0, growth_interval=2)
    for overflow in overflows:
        optimizer.zero_grad()
        loss = parameters[0].square().sum() * (math.inf if overflow else 1.5) + parameters[1].sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return [*parameters, scaler.scale(torch.ones(1, device=device))]


@pytest.mark.parametrize(("name", "fused"), [("adamw", True), ("sgd", True), ("sgd", False)])
def test_an_overflow_skips_the_step_and_lowers_the_scale(name, fused):
    assert_matches_cpu(lambda device: train(device, name, fused, [0, 1, 0, 0, 0, 1, 1]))


def test_a_fused_step_reads_nothing_back():
    with counting() as moved:
        train("tpu", "adamw", fused=True, overflows=[0, 1])
    assert moved["host_reads"] == moved["fallbacks"] == 0


def test_the_learning_rate_may_be_a_tensor():
    def run(device):
        parameter = sample(4).to(device).requires_grad_()
        lr = torch.tensor(0.1, device=device)
        optimizer = torch.optim.Adam([parameter], lr=lr, fused=True)
        for seed in (1, 2):
            parameter.grad = sample(4, seed=seed).to(device)
            optimizer.step()
            lr.mul_(0.5)
        return [parameter]

    assert_matches_cpu(run)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "betas"), [(torch.optim.AdamW, (0.9, 0.99)), (torch.optim.Adam, (0.3, 0.5))]
)
def test_adam_as_one_op_equals_its_eight(kind, betas, dtype):
    def train(foreach):
        weights = [sample(5, 7, seed=n).to(DEVICE, dtype) for n in range(2)]
        optimizer = kind(weights, 0.1, betas, weight_decay=0.2, foreach=foreach)
        for step in range(4):
            for n, weight in enumerate(weights):
                weight.grad = sample(5, 7, seed=step).to(weight) if step >= n else None
            optimizer.step()
        return [weights, list(optimizer.state.values())]

    assert_close(train(foreach=True), train(foreach=False), rtol=1e-6, atol=1e-7)
