"""Trains a DLRM to predict generated clicks, with sparse gradients for its tables.

python examples/train_dlrm.py
torchrun --nproc-per-node 2 examples/train_dlrm.py
"""

import argparse
import itertools
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

DENSE_FEATURES, WIDTH, MOST_IDS = 13, 16, 10

# The dense features, the ids and the offsets of the bags of each table, and the clicks.
Batch = tuple[Tensor, list[Tensor], list[Tensor], Tensor]


def mlp(*widths: int) -> nn.Sequential:
    pairs = ((nn.Linear(a, b), nn.ReLU()) for a, b in itertools.pairwise(widths))
    return nn.Sequential(*itertools.chain(*pairs))


class DLRM(nn.Module):
    """The model of Naumov et al., "Deep Learning Recommendation Model" (2019)."""

    pairs: Tensor

    def __init__(self, tables: int, rows: int) -> None:
        super().__init__()
        starts = (torch.empty(rows, WIDTH).uniform_(-0.1, 0.1) for _ in range(tables))
        self.tables = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(start, freeze=False, mode="sum", sparse=True)
            for start in starts
        )
        self.register_buffer("pairs", torch.triu_indices(tables + 1, tables + 1, 1))
        self.bottom = mlp(DENSE_FEATURES, 512, 256, WIDTH)
        self.top = mlp(WIDTH + self.pairs.size(1), 512, 256, 1)[:-1]

    def forward(self, dense: Tensor, ids: list[Tensor], offsets: list[Tensor]) -> Tensor:
        dense = self.bottom(dense)
        bags = (table(*bag) for table, *bag in zip(self.tables, ids, offsets, strict=True))
        features = torch.stack([dense, *bags], 1)
        dots = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        logits: Tensor = self.top(torch.cat([dense, dots], 1))
        return logits.squeeze(1)


def generate(size: int, tables: int, rows: int, generator: torch.Generator) -> Batch:
    """Low ids are popular. A click depends on the first feature and on the first table's ids."""
    dense = torch.randn(size, DENSE_FEATURES, generator=generator)
    lengths = torch.randint(1, MOST_IDS + 1, (tables, size), generator=generator)
    ids = [(rows ** torch.rand(int(n), generator=generator)).long() - 1 for n in lengths.sum(1)]
    offsets = lengths.cumsum(1) - lengths
    odds = 2 * dense[:, 0] + 2 * (ids[0][offsets[0]] % 2) - 1
    return dense, ids, list(offsets), torch.bernoulli(odds.sigmoid(), generator=generator)


OPTIMIZERS: dict[str, Callable[[list[nn.Parameter]], torch.optim.Optimizer]] = {
    "sgd": lambda tables: torch.optim.SGD(tables, lr=0.1),
    "adagrad": lambda tables: torch.optim.Adagrad(tables, lr=0.01, eps=1e-6),
    "sparse_adam": lambda tables: torch.optim.SparseAdam(tables, lr=0.003, eps=1e-6),
}


def make_step(dlrm: DLRM, optimizer: str, device: str) -> Callable[[Batch], Tensor]:
    others = [*dlrm.to(device).bottom.parameters(), *dlrm.top.parameters()]
    optimizers = (
        OPTIMIZERS[optimizer]([*dlrm.tables.parameters()]),
        torch.optim.SGD(others, lr=0.1, momentum=0.9),
    )
    model: nn.Module = dlrm
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(dlrm, broadcast_buffers=False)

    def step(batch: Batch) -> Tensor:
        dense, ids, offsets, clicks = batch
        logits = model(dense.to(device), *([x.to(device) for x in xs] for xs in (ids, offsets)))
        loss = F.binary_cross_entropy_with_logits(logits, clicks.to(device))
        torch.autograd.backward(loss)
        for each in optimizers:
            each.step()
            each.zero_grad()
        return loss.detach()

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="tpu")
    parser.add_argument("--optimizer", default="sgd", choices=OPTIMIZERS, help="of the tables")
    parser.add_argument("--tables", type=int, default=8)
    parser.add_argument("--rows", type=int, default=100_000, help="in each table")
    parser.add_argument("--batch", type=int, default=1024, help="on each rank")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save", type=Path, help="a file for the weights")
    options = parser.parse_args()

    if dist.is_torchelastic_launched():
        dist.init_process_group()
    rank = dist.get_rank() if dist.is_initialized() else 0
    torch.manual_seed(0)
    dlrm = DLRM(options.tables, options.rows)
    step = make_step(dlrm, options.optimizer, options.device)
    generator = torch.Generator().manual_seed(rank)
    for number in range(1, options.steps + 1):
        loss = step(generate(options.batch, options.tables, options.rows, generator))
        if rank == 0 and (number == 1 or number % 20 == 0):
            print(f"step {number}: loss {loss.item():.3f}")
    if rank == 0 and options.save:
        torch.save(dlrm.state_dict(), options.save)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
