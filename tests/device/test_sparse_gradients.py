"""Tables with `sparse=True`, and the optimizers that take their gradients."""

import copy
import io

import pytest
import torch
from torch import nn

from tests.support import (
    DEVICE,
    assert_matches_cpu,
    counting,
    live_bytes,
    sample,
    sync,
)

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "momentum": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.1, lr_decay=0.1),
    "sparse_adam": lambda parameters: torch.optim.SparseAdam(parameters, 0.1),
}


def table(kind, device, rows=200, **options):
    made = kind.from_pretrained(sample(rows, 4), freeze=False, **{"sparse": True} | options)
    return made.to(device)


def ids(step, device, distinct=200, shape=(12, 4)):
    return torch.randint(distinct, shape, generator=torch.Generator().manual_seed(step)).to(device)


def train(model, optimizer, batches):
    for batch in batches:
        model(batch).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (nn.Embedding, {}),
        (nn.Embedding, {"padding_idx": 2}),
        (nn.EmbeddingBag, {"mode": "sum"}),
        (nn.EmbeddingBag, {"mode": "mean", "padding_idx": 2}),
    ],
)
def test_gradients_are_sparse_and_add_up(kind, options):
    def run(device):
        model = table(kind, device, **options)
        for step in range(2):
            (model(ids(step, device, 9)).sin().sum() + model(ids(5, device)).sum()).backward()
        assert model.weight.grad.is_sparse
        return model.weight.grad.to_dense()

    assert_matches_cpu(run)


def test_bags_with_offsets_and_weights():
    def run(device):
        model = table(nn.EmbeddingBag, device, mode="sum", include_last_offset=True)
        weights = sample(9).to(device).requires_grad_()
        offsets = torch.tensor([0, 4, 4, 9], dtype=torch.int32, device=device)
        model(ids(0, device, 5, (9,)).int(), offsets, weights).sin().sum().backward()
        return model.weight.grad.to_dense(), weights.grad

    assert_matches_cpu(run)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("padding", [None, 3])
def test_an_optimizer_resumes_to_the_weights_of_the_cpu(name, padding):
    def run(device):
        model = table(nn.Embedding, device, padding_idx=padding)
        optimizer, file = OPTIMIZERS[name](model.parameters()), io.BytesIO()
        train(model, optimizer, (ids(step, device, 30) for step in range(3)))
        torch.save((model.state_dict(), optimizer.state_dict()), file)
        file.seek(0)
        model = table(nn.Embedding, device, padding_idx=padding)
        optimizer = OPTIMIZERS[name](model.parameters())
        for part, state in zip((model, optimizer), torch.load(file), strict=True):
            part.load_state_dict(state)
        train(model, optimizer, [ids(3, device, 30)])
        return model.weight

    with counting() as moved:
        assert_matches_cpu(run)
    assert moved["fallbacks"] == 0


@pytest.mark.parametrize(("name", "reads"), [("sgd", 0), ("adagrad", 1), ("sparse_adam", 1)])
def test_a_step_reads_at_most_once_and_stops_compiling(name, reads):
    model = table(nn.EmbeddingBag, DEVICE)
    optimizer = OPTIMIZERS[name](model.parameters())

    def step(distinct):
        train(model, optimizer, [(torch.arange(48) % distinct).view(12, 4).to(DEVICE)])
        sync()

    for distinct in range(33, 39):
        step(distinct)
    with counting() as moved:
        step(39), step(40)
    assert (moved["programs"], moved["host_reads"]) == (0, 2 * reads)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "sparse_adam"])
def test_no_table_is_copied_though_their_sizes_differ(name):
    models = [table(nn.Embedding, DEVICE, rows) for rows in (70_000, 90_000, 100_000, 120_000)]
    optimizers = [OPTIMIZERS[name](model.parameters()) for model in models]
    for step in range(4):
        held = live_bytes()
        torch.tpu.reset_peak_memory_stats()
        for model, optimizer in zip(models, optimizers, strict=True):
            train(model, optimizer, [ids(step, DEVICE, shape=(20 + step,))])
            sync()
    assert torch.tpu.max_memory_allocated() - held < models[0].weight.nbytes / 10


@pytest.mark.parametrize(
    "clip",
    [
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.5),
        lambda parameters: nn.utils.clip_grad_norm_(parameters, 0.5, torch.inf),
        lambda parameters: nn.utils.clip_grad_value_(parameters, 0.5),
    ],
    ids=["norm", "greatest", "value"],
)
def test_clipping_is_that_of_the_dense_gradient(clip):
    linear = nn.Linear(4, 2)

    def run(device):
        embedding = table(nn.Embedding, device, sparse=device == DEVICE)
        model = nn.Sequential(embedding, copy.deepcopy(linear).to(device))
        model(ids(0, device, 9)).sum().backward()
        with counting() as moved:
            clip([*model.parameters()])
        assert (moved["host_reads"], moved["fallbacks"]) == (0, 0)
        return [parameter.grad.to_dense() for parameter in model.parameters()]

    assert_matches_cpu(run)


def test_a_gradient_scaler_unscales_it():
    def run(device):
        model = table(nn.Embedding, device)
        optimizer, scaler = OPTIMIZERS["sgd"](model.parameters()), torch.GradScaler(device)
        scaler.scale(model(ids(0, device)).sin().sum()).backward()
        scaler.step(optimizer)
        return model.weight

    assert_matches_cpu(run)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_a_compiled_model_has_one(kind):
    def run(device):
        model = table(kind, device)
        compiled = torch.compile(model, fullgraph=True) if device == DEVICE else model
        train(
            compiled,
            OPTIMIZERS["sparse_adam"](model.parameters()),
            [ids(n, device) for n in range(3)],
        )
        return model.weight

    assert_matches_cpu(run)


def test_a_bad_id_raises():
    model = table(nn.Embedding, DEVICE)
    with pytest.raises(IndexError, match="200"):
        model(torch.tensor([1, 200], device=DEVICE)).sum().item()
