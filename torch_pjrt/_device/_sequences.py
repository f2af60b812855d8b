"""Ops on sequences of unequal lengths.

PyTorch's kernels make an op or a constant for each length, so that each new set of lengths would
compile. Here the host works out where each row goes, by running those kernels on row numbers, and
the device does one gather.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_pjrt._device import _composites

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # Two of a loss's reductions.


def _numbers(count: int) -> Tensor:
    return torch.arange(count, device="cpu")


def _take_rows(pieces: Sequence[Tensor], index: Tensor, fill: float) -> Tensor:
    """The index that follows the last row of the pieces gives a row of `fill`."""
    shape = pieces[0].shape[1:]
    rows = torch.cat([*pieces, pieces[0].new_full((1, *shape), fill)])
    return rows.index_select(0, index.flatten().to(rows.device)).view(*index.shape, *shape)


class Packing:
    """Moves rows between a packed batch and [time, batch]."""

    def __init__(self, batch_sizes: Tensor, device: torch.device) -> None:
        live = _numbers(int(batch_sizes[0])) < batch_sizes[:, None]
        places = live.flatten().nonzero()[:, 0]
        rows = torch.full(live.shape, len(places), device="cpu")
        self._rows = rows.masked_scatter(live, _numbers(len(places))).to(device)
        self._places = places.to(device)
        self.live = live[..., None].to(device)

    def spread(self, packed: Tensor) -> Tensor:
        return _take_rows([packed], self._rows, 0)

    def packed(self, spread: Tensor) -> Tensor:
        return spread.flatten(0, 1).index_select(0, self._places)


def _pack(x: Tensor, lengths: Tensor, is_batch_first: bool) -> Any:
    if not _composites.are_plain(x) or x.dim() < 2 or x.numel() == 0:
        return NotImplemented
    numbers = _numbers(x.size(0) * x.size(1)).view(x.shape[:2])
    index, batch_sizes = aten._pack_padded_sequence(numbers, lengths, is_batch_first)
    return x.flatten(0, 1).index_select(0, index.to(x.device)), batch_sizes


def _unpack(x: Tensor, batch_sizes: Tensor, is_batch_first: bool, fill: float, length: int) -> Any:
    if not _composites.are_plain(x) or x.dim() < 1 or x.numel() == 0:
        return NotImplemented
    index, lengths = aten._pad_packed_sequence(_numbers(len(x)), batch_sizes, False, len(x), length)
    padded = _take_rows([x], index, fill)
    return padded.transpose(0, 1) if is_batch_first else padded, lengths


def _pad(
    pieces: list[Tensor], is_batch_first: bool = False, fill: float = 0.0, side: str = "right"
) -> Any:
    if not _composites.are_plain(*pieces) or any(x.dim() == 0 or x.numel() == 0 for x in pieces):
        return NotImplemented
    if len({(x.dtype, x.device, x.shape[1:]) for x in pieces}) != 1:
        return NotImplemented
    lengths = [x.size(0) for x in pieces]
    numbers = _numbers(sum(lengths)).split(lengths)
    return _take_rows(pieces, aten.pad_sequence(numbers, is_batch_first, sum(lengths), side), fill)


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Any:
    if not _composites.are_plain(log_probs) or log_probs.dim() not in (2, 3):
        return NotImplemented
    times, labels = (
        x.flatten() if isinstance(x, Tensor) else torch.tensor(x, dtype=torch.int64, device="cpu")
        for x in (input_lengths, target_lengths)
    )
    # PyTorch's kernel raises these errors at the call.
    for lengths, most in ((times, log_probs.size(0)), (labels, targets.size(-1))):
        if lengths.is_floating_point() or (
            lengths.is_cpu and ((lengths < 0) | (lengths > most)).any()
        ):
            return NotImplemented
    device = log_probs.device
    targets = targets.to(device)
    if targets.dim() == 1 and labels.is_cpu:
        if labels.sum() != len(targets) or len(targets) == 0:
            return NotImplemented
        targets = _pad_concatenated(targets, labels.tolist())
    times, labels = times.to(device), labels.to(device)
    is_batch = log_probs.dim() == 3
    losses = aten._ctc_loss.Tensor(
        log_probs if is_batch else log_probs[:, None], targets, times, labels, blank, zero_infinity
    )[0]
    if zero_infinity:
        losses = torch.where(losses == torch.inf, 0, losses)
    if reduction == _NONE:
        return losses if is_batch else losses[0]
    return (losses / labels.clamp_min(1)).mean() if reduction == _MEAN else losses.sum()


def _pad_concatenated(targets: Tensor, lengths: list[int]) -> Tensor:
    index = aten.pad_sequence(_numbers(len(targets)).split(lengths), True)
    return targets[index.to(targets.device)]


@functools.cache
def register() -> torch.library.Library:
    """The kernels last as long as the result, which the cache keeps."""
    library = torch.library.Library("aten", "IMPL")
    _composites.replace(library, aten._pack_padded_sequence.default, _pack)
    _composites.replace(library, aten._pad_packed_sequence.default, _unpack)
    _composites.replace(library, aten.pad_sequence.default, _pad)
    _composites.replace(library, aten.ctc_loss.IntList, _ctc_loss)
    _composites.replace(library, aten.ctc_loss.Tensor, _ctc_loss)
    return library
