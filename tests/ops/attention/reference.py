"""One sequence's attention by the plain formula, on the CPU."""

import torch


def attend(
    query,
    key,
    value,
    *,
    scale=None,
    before=None,
    after=None,
    soft_cap=None,
    slopes=None,
    sinks=None,
):
    """The arrays are [tokens, heads, features], and the last query is at the last key."""
    sharing = query.size(1) // key.size(1)
    key, value = (x.repeat_interleave(sharing, 1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * (scale or query.size(2) ** -0.5)
    if soft_cap:
        scores = soft_cap * (scores / soft_cap).tanh()
    distance = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    if slopes is not None:
        scores = scores - slopes[:, None, None] * distance.abs()
    if before is not None:
        scores = scores.masked_fill(distance > before, -torch.inf)
    if after is not None:
        scores = scores.masked_fill(-distance > after, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], 2)
    weights = torch._safe_softmax(scores, 2)[..., : len(key)]
    return torch.einsum("hqk,khd->qhd", weights, value)
