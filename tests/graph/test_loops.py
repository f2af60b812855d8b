"""Loops that differ from one pass to the next stop compiling."""

import random

import pytest
import torch
from torch import nn

from tests.support import DEVICE, assert_close, assert_matches_cpu, counting, run_python, sample


def late_programs(step, passes, late):
    """Checks `step(device, n)` for each n, and counts the programs of the last passes."""
    for n in passes[:-late]:
        assert_matches_cpu(lambda device, n=n: step(device, n), atol=1e-4)
    with counting() as moved:
        for n in passes[-late:]:
            assert_matches_cpu(lambda device, n=n: step(device, n), atol=1e-4)
    return moved["programs"]


@pytest.mark.parametrize("depth", [1, 3])
def test_a_growing_loop_that_reads_nothing_is_cut_and_padded(depth):
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True) for _ in range(depth)]
    model = nn.Sequential(*layers)

    @torch.no_grad()
    def grow(device):
        model.to(device)
        x = sample(1, 2, 6).to(device)
        for _ in range(100):
            x = torch.cat([x, model(x)[:, -1:] / 2], 1)
        return x.cpu()

    expected = grow("cpu")
    with counting() as moved:
        assert_close(grow(DEVICE), expected, atol=1e-3)
    assert moved["compiled_ops"] < 500


def test_a_short_growing_loop_with_no_weights_is_padded():
    def grow(device):
        x = torch.ones(2, device=device)
        for _ in range(100):
            x = torch.cat([x, x.mean(0, keepdim=True).cos()])
        return x

    with counting() as moved:
        assert_matches_cpu(grow)
    assert moved["compiled_ops"] < 40


def test_layers_of_other_widths_are_not_taken_for_a_loop():
    widths = range(10, 200, 7)
    model = nn.Sequential(*(nn.Linear(n, n + 7) for n in widths)).to(DEVICE)
    before = len(torch.tpu.programs())
    model(sample(2, 10).to(DEVICE)).cpu()
    assert not any("padding" in program.reason for program in torch.tpu.programs()[before:])


@pytest.mark.parametrize("join", [torch.stack, torch.cat])
def test_a_growing_list(join):
    def step(device, n):
        pieces = [sample(2, 3, seed=i).to(device).requires_grad_() for i in range(n)]
        joined = join(pieces, 1)
        return joined, torch.autograd.grad(joined.square().sum(), pieces[-1])[0]

    assert late_programs(step, [3, 4, 5, 6, 7, 8, 9, 20, 21, 22, 25, 11, 13, 23], 3) == 0


def test_a_long_list_is_joined_in_parts():
    pieces = [row.to(DEVICE) for row in sample(1500, 2)]
    with counting() as moved:
        assert_close(torch.stack(pieces), sample(1500, 2))
    assert moved["programs"] < moved["launches"]


def test_episodes_of_new_lengths():
    def step(device, n):
        weight, total = sample(3, 3).to(device).requires_grad_(), 0
        for i in range(n):
            reward = (sample(1, 3, seed=i).to(device) @ weight).tanh().sum()
            reward.item()
            total = total + reward
        return torch.autograd.grad(total, weight)

    assert late_programs(step, list(range(10, 26)), 6) == 0


def test_a_ragged_concatenation():
    def step(device, n):
        sizes = random.Random(n)
        return torch.cat([sample(sizes.randint(2, 200), 400).to(device) for _ in range(6)]).sum(0)

    assert late_programs(step, list(range(20)), 5) <= 1


def test_experts_in_a_loop():
    def step(device, n):
        weights = [sample(4, 4, seed=i).to(device).requires_grad_() for i in range(6)]
        x, chosen = sample(120, 4, seed=n).to(device), sample(120, 6, seed=n).argmax(1).to(device)
        y = torch.zeros_like(x)
        for number, weight in enumerate(weights):
            (token,) = torch.where(chosen == number)
            y.index_add_(0, token, (x[token] @ weight).tanh())
        return torch.autograd.grad(y.square().sum(), weights)

    assert late_programs(step, list(range(14)), 4) == 0


def test_a_loop_over_chunks_holds_one_at_a_time():
    rows, keys = sample(8, 512, 8).to(DEVICE), sample(2048, 8).to(DEVICE)
    torch.tpu.reset_peak_memory_stats()
    before = torch.tpu.memory_allocated()
    best = [(chunk @ keys.T).max(1).values for chunk in rows]
    assert torch.tpu.max_memory_allocated() - before < 3 * 512 * 2048 * 4
    assert_close(best[-1], (rows[-1].cpu() @ keys.cpu().T).max(1).values)


def test_xla_folds_no_large_constant(tmp_path):
    code = """
        import torch
        assert torch.arange(2**15, device="tpu").argmax().item() == 2**15 - 1
        assert torch.zeros(2**15, device="tpu").argmin().item() == 0
    """
    run_python(code, env={"XLA_FLAGS": f"--xla_dump_to={tmp_path}", "TORCH_PJRT_CACHE_SIZE": 0})
    programs = [path.read_text() for path in tmp_path.glob("*after_optimizations.txt")]
    assert len(programs) == 2
    assert all(" reduce(" in text for text in programs)
