"""Captured graphs: `torch.accelerator.Graph`, and the names that mirror CUDA's."""

import copy

import pytest
import torch
from torch import nn

from tests.support import DEVICE, assert_close, counting, sample, sync


def captured(work):
    graph = torch.tpu.TPUGraph()
    with torch.tpu.graph(graph):
        result = work()
    return graph, result


def test_capturing_runs_nothing_and_each_replay_is_one_launch():
    x, graph = torch.zeros(4, device=DEVICE), torch.accelerator.Graph()
    with counting() as capturing, torch.Stream(), graph:
        assert torch.accelerator.current_stream().is_capturing()
        for _ in range(3000):
            x += 1
    assert not torch.tpu.is_current_stream_capturing()
    assert (capturing["launches"], x.tolist()) == (0, [0] * 4)
    graph.reset()
    with graph:
        for _ in range(40):
            x += 1
    with counting() as moved:
        for _ in range(3):
            graph.replay()
    assert (moved["launches"], moved["programs"], x.tolist()) == (3, 1, [120] * 4)


@pytest.mark.parametrize("make", [torch.empty, torch.zeros])
def test_a_replay_reads_what_the_storages_hold_by_then(make):
    x, weight = make(4, 6, device=DEVICE), sample(6, 3).to(DEVICE)
    twin = weight.clone()
    graph, (y, same) = captured(lambda: (x[1:] @ weight + twin[0], x.clone()))
    expected_twin = twin.cpu()
    for seed, fill in enumerate([x.copy_, lambda new: x.view(-1).copy_(new.flatten())]):
        fill(sample(4, 6, seed=seed))
        weight.mul_(2)
        graph.replay()
        assert_close(y, sample(4, 6, seed=seed)[1:] @ weight.cpu() + expected_twin[0])
        assert_close(same, sample(4, 6, seed=seed))


def test_partial_writes_and_swaps_are_replayed():
    a, b = torch.zeros(3, device=DEVICE), torch.ones(3, device=DEVICE)

    def work():
        spare = torch.empty(3, device=DEVICE)
        spare[:2], spare[2] = a[:2], a[2] + 10
        a.copy_(b)
        b.copy_(spare)

    graph, _ = captured(work)
    for _ in range(3):
        graph.replay()
    assert (a.tolist(), b.tolist()) == ([1, 1, 11], [0, 0, 20])


class Classifier(nn.Sequential):
    def __init__(self):
        torch.manual_seed(0)
        layers = nn.Embedding(9, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3)
        super().__init__(*layers)
        self.to(DEVICE)
        self.optimizer = torch.optim.AdamW(self.parameters(), 0.1, capturable=True)
        self.ids, self.labels = torch.arange(6, device=DEVICE), torch.arange(6, device=DEVICE) % 3

    def step(self, forward=None):
        self.optimizer.zero_grad()
        loss = nn.functional.cross_entropy((forward or self)(self.ids), self.labels)
        loss.backward()
        self.optimizer.step()
        return loss


@pytest.mark.parametrize("compiles", [False, True])
def test_a_captured_training_step_follows_eager_with_the_same_draws(compiles):
    eager = Classifier()
    expected = [eager.step().item() for _ in range(5)]
    model = Classifier()
    forward = torch.compile(model) if compiles else None
    losses = [model.step(forward).item()]
    graph, loss = captured(lambda: model.step(forward))
    for _ in range(4):
        graph.replay()
        losses.append(loss.item())
    assert_close(losses, expected)
    assert_close(model[3].weight, eager[3].weight)
    assert model[1].num_batches_tracked.item() == 5


def test_a_bad_batch_leaves_the_weights_of_a_captured_step():
    model = Classifier()
    model.step()
    graph, loss = captured(model.step)
    graph.replay()
    before = [p.detach().cpu() for p in model.parameters()]
    model.labels[0] = 7
    graph.replay()
    with pytest.raises(IndexError, match=r"nll_loss.*7.*test_graphs\.py"):
        sync()
    assert_close(list(model.parameters()), before, rtol=0, atol=0)
    model.labels[0] = 0
    graph.replay()
    assert loss.isfinite().item()


def test_each_generator_and_a_recomputed_draw_are_followed():
    generator, x = torch.Generator(DEVICE), torch.ones(64, device=DEVICE, requires_grad=True)

    def work():
        y = torch.utils.checkpoint.checkpoint(
            lambda x: nn.functional.dropout(x * x), x, use_reentrant=False
        )
        return (
            y,
            torch.autograd.grad(y.sum(), x)[0],
            torch.rand(4, device=DEVICE, generator=generator),
        )

    def seeded(step):
        torch.manual_seed(1)
        generator.manual_seed(1)
        return [[t.detach().cpu() for t in step()] for _ in range(2)]

    graph, results = captured(work)
    assert_close(seeded(lambda: graph.replay() or results), seeded(work))


def test_what_a_graph_cannot_hold_raises_and_changes_nothing():
    x, graph = torch.ones(2, device=DEVICE), torch.tpu.TPUGraph()
    for work in (x.sum().item, x.nonzero, lambda: x.copy_(torch.zeros(2).pin_memory())):
        with pytest.raises(NotImplementedError, match="a captured graph cannot hold"), graph:
            x.add_(1)
            work()
        with pytest.raises(RuntimeError, match="needs a capture that succeeded"):
            graph.replay()
    assert x.tolist() == [1, 1]
    x.grad = torch.ones_like(x)
    with pytest.raises(RuntimeError, match=r"Adam .* capturable=True"):
        captured(torch.optim.Adam([x]).step)


def test_graphed_callables_train_as_the_module_does():
    torch.manual_seed(0)
    eager = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)).to(DEVICE)
    graphed = torch.tpu.make_graphed_callables(copy.deepcopy(eager), (sample(3, 4).to(DEVICE),))
    for seed in range(3):
        for model in (eager, graphed):
            model.zero_grad()
            model(sample(3, 4, seed=seed).to(DEVICE)).square().sum().backward()
            torch.optim.SGD(model.parameters(), 0.1).step()
    assert_close(list(graphed.parameters()), list(eager.parameters()))


def test_the_dump_is_the_programs_text(tmp_path):
    x = torch.ones(2, device=DEVICE)
    graph, y = captured(x.tanh)
    graph.debug_dump(str(tmp_path / "graph.mlir"))
    assert "stablehlo.tanh" in (tmp_path / "graph.mlir").read_text()
    graph.replay()
    assert_close(y, x.tanh())
