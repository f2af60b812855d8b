"""A decoder's layers, as one rank of a tensor-parallel group holds them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.published.jobs import Experts, Model
from torch_pjrt._device import ExpertRouting

# A dense layer's products, in the order in which it computes them.
PRODUCTS = ("query", "key", "value", "out", "gate", "up", "down")
_ROTARY = 64  # The part of a latent head that is rotated.


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


def rotated(x: Tensor, angles: Tensor) -> Tensor:
    """`x` is batch by length by heads by size."""
    first, second = x.float().chunk(2, -1)
    cos, sin = (f(angles[:, None, : first.size(-1)]) for f in (torch.cos, torch.sin))
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).type_as(x)


class Exchange(torch.autograd.Function):
    """Gathers a group's rows, or sums and scatters them. Each is the other's gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, group: Any, gathers: bool) -> Tensor:
        context.group, context.gathers = group, gathers
        rows = len(x) * group.size() if gathers else len(x) // group.size()
        y = x.new_empty(rows, *x.shape[1:])
        (dist.all_gather_single if gathers else dist.reduce_scatter_single)(y, x, group=group)
        return y

    @staticmethod
    def backward(context: Any, *grads: Any) -> Any:
        return Exchange.apply(grads[0].contiguous(), context.group, not context.gathers), None, None


class Attention(nn.Module):
    def __init__(self, model: Model, ranks: int, window: int) -> None:
        super().__init__()
        self.head, self.window = model.head, window
        own, shared = (model.head * max(n // ranks, 1) for n in (model.heads, model.kv_heads))
        self.query, self.key, self.value = (linear(model.width, n) for n in (own, shared, shared))
        self.out = linear(own, model.width)

    def forward(self, x: Tensor, angles: Tensor) -> Any:
        q, k, v = (f(x).unflatten(2, (-1, self.head)) for f in (self.query, self.key, self.value))
        q, k = rotated(q, angles), rotated(k, angles)
        if self.window:
            # A kernel visits two blocks of keys for each block of queries.
            q, k, v = (t.unflatten(1, (-1, self.window)) for t in (q, k, v))
            k, v = (torch.cat([t.roll(1, 1), t], 2) for t in (k, v))
            q, k, v = (t.flatten(0, 1) for t in (q, k, v))
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=not self.window, enable_gqa=True)
        return self.out(y.transpose(1, 2).reshape(*x.shape[:2], -1))


class LatentAttention(nn.Module):
    def __init__(self, model: Model, query_rank: int, key_rank: int) -> None:
        super().__init__()
        self.heads, self.head = model.heads, model.head
        down = [linear(model.width, query_rank), nn.RMSNorm(query_rank)] if query_rank else []
        up = linear(query_rank or model.width, model.heads * (model.head + _ROTARY))
        self.query = nn.Sequential(*down, up)
        self.down = linear(model.width, key_rank + _ROTARY)
        self.up = nn.Sequential(
            nn.RMSNorm(key_rank), linear(key_rank, 2 * model.heads * model.head)
        )
        self.out = linear(model.heads * model.head, model.width)

    def forward(self, x: Tensor, angles: Tensor) -> Any:
        q, q_rotary = self.query(x).unflatten(2, (self.heads, -1)).split(self.head, -1)
        latent = self.down(x)
        k, v = self.up(latent[..., :-_ROTARY]).unflatten(2, (self.heads, -1)).chunk(2, -1)
        k_rotary = rotated(latent[:, :, None, -_ROTARY:], angles).expand_as(q_rotary)
        q, k = torch.cat([q, rotated(q_rotary, angles)], -1), torch.cat([k, k_rotary], -1)
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Dense(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate, self.up, self.down = (
            linear(width, inner),
            linear(width, inner),
            linear(inner, width),
        )

    def forward(self, x: Tensor) -> Any:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class OwnExperts(nn.Module):
    def __init__(self, count: int, width: int, inner: int) -> None:
        super().__init__()
        self.count = count
        self.gate, self.up = (nn.Parameter(torch.empty(count * width, inner)) for _ in "gu")
        self.down = nn.Parameter(torch.empty(count * inner, width))

    def forward(self, x: Tensor, multiply: Any) -> Any:
        gate, up, down = (w.unflatten(0, (self.count, -1)) for w in (self.gate, self.up, self.down))
        return multiply(F.silu(multiply(x, gate)) * multiply(x, up), down)


class Mixture(nn.Module):
    """Each rank of `group` holds its own share of the experts."""

    def __init__(self, width: int, experts: Experts, group: Any) -> None:
        super().__init__()
        self.experts, self.router, self.group = experts, linear(width, experts.count), group
        self.own = OwnExperts(experts.count // (group.size() if group else 1), width, experts.inner)
        self.shared = Dense(width, experts.shared * experts.inner) if experts.shared else None

    def forward(self, x: Tensor) -> Tensor:
        weights, chosen = self.router(x).softmax(-1).topk(self.experts.chosen)
        y = (
            self._dropping(x, weights, chosen)
            if self.experts.capacity and not self.group
            else self._sorted(x, weights, chosen)
        )
        return y + self.shared(x) if self.shared else y

    def _sorted(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        experts, order = chosen.flatten().int().sort()
        every = torch.arange(self.experts.count, dtype=torch.int32, device=x.device)
        ends = torch.searchsorted(experts, every, right=True, out_int32=True)
        rows = x.flatten(0, 1).index_select(0, order // self.experts.chosen)
        rows = (self._on_their_ranks if self.group else self._here)(rows, ends)
        rows = rows.index_select(0, order.argsort()).view(*weights.shape, -1)
        return (rows * weights[..., None]).sum(2)

    def _here(self, rows: Tensor, ends: Tensor) -> Any:
        return self.own(rows, lambda a, b: torch._grouped_mm(a, b, ends))

    def _on_their_ranks(self, rows: Tensor, ends: Tensor) -> Any:
        capacity = int((self.experts.capacity or 1) * len(rows) / self.group.size())
        counts = ends.diff(prepend=ends.new_zeros(1))
        routing = ExpertRouting(counts, len(rows), self.group, capacity=capacity)
        own_ends = routing.counts.cumsum(0, dtype=torch.int32)
        return routing.combine(self._here(routing.dispatch(rows), own_ends))

    def _dropping(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Each expert takes a fixed number of each sequence's tokens, by products with masks."""
        count, length = self.experts.count, x.size(1)
        places = int((self.experts.capacity or 1) * length * self.experts.chosen / count)
        shares = x.new_zeros(*x.shape[:2], count).scatter(2, chosen, weights)
        place = (shares > 0).int().cumsum(1, dtype=torch.int32)[..., None]
        combine = shares[..., None] * (
            place == torch.arange(places, dtype=torch.int32, device=x.device)
        )
        rows = torch.einsum("bsec,bsm->ebcm", (combine > 0).type_as(x), x)
        rows = self.own(rows.flatten(1, 2), torch.bmm).view_as(rows)
        return torch.einsum("ebcm,bsec->bsm", rows, combine)


class Layer(nn.Module):
    """Between its two halves, each rank of `group` holds its own share of the tokens."""

    def __init__(self, model: Model, number: int, group: Any, expert_group: Any = None) -> None:
        super().__init__()
        self.group, ranks = group, group.size() if group else 1
        self.norms = nn.ModuleList(nn.RMSNorm(model.width) for _ in range(2))
        window = model.window if number % 6 < 5 else 0
        self.attention = (
            LatentAttention(model, *model.latent)
            if model.latent
            else Attention(model, ranks, window)
        )
        is_sparse = model.experts and number >= model.experts.dense_layers
        self.mlp = (
            Mixture(model.width, model.experts, expert_group)
            if model.experts and is_sparse
            else Dense(model.width, model.inner // ranks)
        )

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        for norm, half, more in zip(
            self.norms, (self.attention, self.mlp), ([angles], []), strict=True
        ):
            y = Exchange.apply(norm(x), self.group, True) if self.group else norm(x)
            y = half(y.unflatten(0, (-1, len(angles))), *more).flatten(0, 1)
            x = x + (Exchange.apply(y, self.group, False) if self.group else y)
        return x
