"""The arithmetic of sampling, on float32 [rows, vocabulary] logits. Nothing here reads or sorts."""

import math

import torch
from torch import Tensor

from torch_pjrt._base import _C

_LOWEST = torch.iinfo(torch.int32).min


def unpack_bits(words: Tensor, count: int) -> Tensor:
    """Bit i of word w stands for token 32w + i, as in vLLM's masks of a grammar."""
    places = torch.arange(32, dtype=torch.int32, device=words.device)
    return ((words[..., None] >> places) & 1).flatten(1)[:, :count].bool()


def penalized(logits: Tensor, counts: Tensor, is_seen: Tensor, penalties: Tensor) -> Tensor:
    repetition, frequency, presence = penalties[:, :, None].unbind(1)
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    return torch.where(is_seen, repeated, logits) - frequency * counts - presence * (counts > 0)


def _ordered_bits(x: Tensor) -> Tensor:
    bits = x.view(torch.int32)
    return torch.where(bits < 0, bits ^ ~_LOWEST, bits)


def _largest_until(logits: Tensor, weights: Tensor, wanted: Tensor, applies: Tensor) -> Tensor:
    """Keeps each row's largest logits, as few as have a total weight of `wanted`, and their ties.

    It bisects the threshold's bits, which takes no trip at all if no row `applies`.
    """
    keys = _ordered_bits(logits)

    def halve(bounds: list[Tensor]) -> list[Tensor]:
        low, high = bounds
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        is_enough = torch.where(keys >= middle, weights, 0).sum(1, keepdim=True) >= wanted
        is_enough |= low == high  # A row that has finished stays as it is.
        return [torch.where(is_enough, middle, low), torch.where(is_enough, high, middle - 1)]

    high = torch.where(applies, keys.amax(1, keepdim=True), _LOWEST)
    start = [torch.full_like(high, _LOWEST), high]
    threshold, _ = _C.record_while_loop(start, lambda b: [(b[0] < b[1]).any()], halve)
    return logits.masked_fill(keys < threshold, -math.inf)


def filtered(logits: Tensor, settings: Tensor) -> Tensor:
    """The settings' columns are the temperature, min_p, top_k and top_p, which apply in turn."""
    temperature, min_p, top_k, top_p = settings[:, :, None].unbind(1)
    logits = logits / torch.where(temperature == 0, 1, temperature)
    logits = logits.masked_fill(logits < logits.amax(1, keepdim=True) + min_p.log(), -math.inf)
    logits = _largest_until(logits, logits.new_ones(()), top_k, top_k > 0)
    return _largest_until(logits, logits.softmax(1), top_p, (top_p > 0) & (top_p < 1))


def draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """Inverts each row's distribution at a number in [0, 1)."""
    weights = logits.softmax(1)
    totals = weights.cumsum(1)
    is_past = (totals > uniform[:, None] * totals[:, -1:]) & (weights > 0)
    # Rounding can leave no total past a number near 1, and so can NaN.
    return torch.where(is_past.any(1), is_past.int().argmax(1), logits.argmax(1))


def logprobs(logits: Tensor, tokens: Tensor, count: int, normalizes: bool) -> Tensor:
    """As int32 columns: each token's rank, the token and the `count` likeliest, and the bits of
    their logarithms. One array holds them all, so that one read does."""
    rank = (logits >= logits.gather(1, tokens[:, None])).sum(1, keepdim=True)
    listed = torch.cat([tokens[:, None], logits.topk(count).indices], 1)
    values = (logits.log_softmax(1) if normalizes else logits).gather(1, listed)
    return torch.cat([rank.int(), listed.int(), values.view(torch.int32)], 1)
