"""Expert parallelism, with counts that never leave the device."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def _starts(counts: Tensor) -> Tensor:
    """Where each run begins, if those along the last dimension lie end to end."""
    return counts.cumsum(-1, dtype=torch.int32) - counts


class ExpertRouting:
    """Sends tokens to the ranks that hold their experts, and the results back.

    This rank has `rows` tokens, sorted by expert, of which `counts[e]` are for expert e. Rank r
    holds the r-th equal share of the experts. It sends at most `capacity` rows to each rank, and
    raises if more are routed to one. Every rank must give the same capacity, which is `rows` by
    default and then never raises.
    """

    def __init__(
        self, counts: Tensor, rows: int, group: Any = None, *, capacity: int | None = None
    ) -> None:
        group = group or dist.group.WORLD
        if group is None or counts.device.type != "tpu":
            raise ValueError(
                f"ExpertRouting needs a process group and counts on tpu, got {counts.device}"
            )
        ranks, capacity = group.size(), rows if capacity is None else capacity
        if counts.dim() != 1 or counts.is_floating_point() or len(counts) % ranks:
            raise ValueError(
                f"ExpertRouting: counts must be integers, equally many for each of {ranks} ranks, "
                f"got {counts.dtype} of shape {list(counts.shape)}"
            )
        if rows < 0 or capacity < 0 or ranks * capacity >= 2**31:
            raise ValueError(
                f"ExpertRouting: rows and capacity must be from 0 to 2^31 / {ranks}, "
                f"got {rows} and {capacity}"
            )
        self._group, self._rows, self._room = group.group_name, rows, ranks * capacity
        sent = torch.ops.torch_pjrt._expert_counts(counts.reshape(ranks, -1), rows, capacity)
        received = torch.ops.torch_pjrt._all_to_all(sent, self._group)
        #: The rows that `dispatch` gives for each of this rank's experts.
        self.counts: Tensor = received.sum(0, dtype=torch.int32)

        for_rank = sent.sum(1, dtype=torch.int32)
        slots = torch.arange(ranks, dtype=torch.int32, device=counts.device) * capacity
        self._packing = _starts(for_rank), slots, for_rank
        arrived, by_expert = (slots[:, None] + _starts(received)).T, received.T.flatten()
        self._sorting = arrived.flatten(), _starts(by_expert), by_expert

    def dispatch(self, tokens: Tensor) -> Tensor:
        """Gives `ranks * capacity` rows: the tokens, by expert and by sender, and then zeros."""
        self._expect_rows("dispatch", tokens, self._rows)
        return self._exchange(tokens, self._packing, self._sorting, self._room)

    def combine(self, results: Tensor) -> Tensor:
        """Returns each row to the place that its token had before `dispatch`."""
        self._expect_rows("combine", results, self._room)
        unsorting, unpacking = ((b, a, n) for a, b, n in (self._sorting, self._packing))
        return self._exchange(results, unsorting, unpacking, self._rows)

    def _exchange(self, x: Tensor, before: Any, after: Any, rows: int) -> Tensor:
        ops = torch.ops.torch_pjrt
        x = ops._all_to_all(ops._move_rows(x, *before, self._room), self._group)
        moved: Tensor = ops._move_rows(x, *after, rows)
        return moved

    @staticmethod
    def _expect_rows(name: str, x: Tensor, rows: int) -> None:
        if x.dim() == 0 or len(x) != rows:
            raise ValueError(f"ExpertRouting.{name} takes {rows} rows, got shape {list(x.shape)}")


def _all_to_all(x: Tensor, group: str) -> Tensor:
    resolved: Any = dist.distributed_c10d._resolve_process_group(group)  # type: ignore[arg-type]
    exchanged: Tensor = resolved._get_backend(x.device).even_all_to_all(x)
    return exchanged


def _note_arguments(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.save_for_backward(*(x for x in inputs[1:] if isinstance(x, Tensor)))
    ctx.rows, ctx.last = len(inputs[0]), inputs[-1]


def _move_back(ctx: Any, grad: Tensor) -> Any:
    sources, targets, counts = ctx.saved_tensors
    return torch.ops.torch_pjrt._move_rows(grad, targets, sources, counts, ctx.rows), *[None] * 4


def _send_back(ctx: Any, grad: Tensor) -> Any:
    return torch.ops.torch_pjrt._all_to_all(grad, ctx.last), None


@functools.cache
def register() -> None:
    library, prefix = torch.library, "torch_pjrt::"
    library.define(f"{prefix}_all_to_all", "(Tensor self, str group) -> Tensor")
    library.impl(f"{prefix}_all_to_all", "PrivateUse1", _all_to_all)
    library.register_fake(f"{prefix}_all_to_all", lambda x, _: x.new_empty(x.shape))
    library.register_fake(f"{prefix}_move_rows", lambda x, *a: x.new_empty(a[-1], *x.shape[1:]))
    library.register_fake(
        f"{prefix}_expert_counts", lambda x, *_: x.new_empty(x.shape, dtype=torch.int32)
    )
    for name, backward in (("_all_to_all", _send_back), ("_move_rows", _move_back)):
        library.register_autograd(prefix + name, backward, setup_context=_note_arguments)
