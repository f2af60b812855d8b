"""PyTorch Geometric's layers, with a sparse adjacency and with lists of edges."""

import copy

import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_matches_cpu, counting, sample

pytestmark = pytest.mark.filterwarnings("ignore:Sparse", "ignore:.*torch.jit.script")

NODES = 30


def adjacency(form, device):
    from torch_geometric import EdgeIndex, utils

    edges = (sample(NODES, NODES) > 1).nonzero().t().to(device)
    if form == "edges":
        return edges
    if form == "EdgeIndex":
        return EdgeIndex(edges, sparse_size=(NODES, NODES)).sort_by("col")[0]
    return getattr(utils, f"to_torch_{form}_tensor")(edges, size=NODES)


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("GCN", "csr"),
        ("GCN", "coo"),
        ("GraphSAGE", "csr"),
        *(
            pytest.param(name, form, marks=pytest.mark.slow)
            for name, form in [
                ("GCN", "edges"),
                ("GAT", "csr"),
                ("GIN", "coo"),
                ("GIN", "EdgeIndex"),
            ]
        ),
    ],
)
def test_training_matches_the_cpu(name, form):
    from torch_geometric.nn import models

    torch.manual_seed(0)
    initial = getattr(models, name)(6, 8, num_layers=2, out_channels=3)

    def run(device):
        model, graph = copy.deepcopy(initial).to(device), adjacency(form, device)
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        x, labels = sample(NODES, 6).to(device), torch.arange(NODES, device=device) % 3
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(logits := model(x, graph), labels).backward()
            optimizer.step()
        return logits, *model.parameters()

    with counting() as moved:
        assert_matches_cpu(run)
    assert moved["fallbacks"] == 0
