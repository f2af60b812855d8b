"""How compiled graphs are launched, and sizes that are declared."""

import pytest
import torch
from torch import nn

from tests.support import DEVICE, assert_close, counting, sample, sync


def blocks(depth, width):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.TransformerEncoderLayer(width, 2, 8, 0.0, batch_first=True) for _ in range(depth))
    )


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_deep_graph_compiles_once_and_its_mode_chooses_the_launches(mode):
    model, x = blocks(6, 4), sample(2, 3, 4)
    expected = model(x)
    compiled, x = torch.compile(model.to(DEVICE), mode=mode), x.to(DEVICE)
    for call in range(3):
        with torch.no_grad(), counting() as moved:
            y = compiled(x)
        assert_close(y, expected)
        assert moved["launches"] == 1 if mode else moved["launches"] >= 3
        assert call == 0 or moved["programs"] == 0


def decoder():
    weights = [sample(4, 4, seed=n).to(DEVICE) / 4 for n in range(24)]
    caches = [torch.zeros(6, 4, device=DEVICE) for _ in weights]

    def step(x, position):
        for weight, cache in zip(weights, caches, strict=True):
            cache[position] = x = (x @ weight).tanh() + x
            x = x + cache.sum(0) / 8
        return x

    return step


def test_a_decoders_token_is_one_launch():
    eager, compiled = decoder(), torch.compile(decoder())
    x = sample(1, 4).to(DEVICE)
    for position in torch.arange(4)[:, None]:
        position = position.to(DEVICE)
        with counting() as moved:
            y = compiled(x, position)
        assert moved["launches"] == 1
        assert_close(y, eager(x, position))


def test_a_failure_in_a_sealed_graph_names_its_op_and_spares_other_results():
    @torch.compile(mode="reduce-overhead")
    def both(table, index):
        return table[index], table * 2

    table = torch.ones(3, device=DEVICE)
    for index in (0, 1, 7):
        picked, doubled = both(table, torch.tensor([index]).to(DEVICE))
    with pytest.raises(IndexError, match=r"aten::index.*7.*test_sealing\.py"):
        sync()
    assert doubled.tolist() == [2, 2, 2]
    with pytest.raises(IndexError, match="has no values"):
        picked.cpu()


def test_a_declared_size_has_one_set_of_programs_for_each_bucket():
    model, table = blocks(1, 6), sample(50, 6)

    def loss(model, table, x):
        return model(x + table[: x.size(1)]).sin().mean()

    def gradient(function, model, table, x):
        return torch.autograd.grad(function(model, table, x), model[0].linear1.weight)[0]

    ours, our_table = blocks(1, 6).to(DEVICE), table.to(DEVICE)
    compiled, new_programs = torch.compile(loss), []
    for length in [32, 20, 27, 41, 33, 49, 19] + [20] * 70:
        x = sample(2, length, 6).to(DEVICE)
        torch._dynamo.mark_dynamic(x, 1, min=4, max=50)
        with counting() as moved:
            actual = gradient(compiled, ours, our_table, x)
        assert_close(actual, gradient(loss, model, table, x.cpu()))
        new_programs.append(moved["programs"])
    assert [call for call, count in enumerate(new_programs) if count] == [0, 3]
