"""DistributedDataParallel without its flat buckets.

PyTorch's reducer stays in charge, but gets a bucket for each parameter. Filling one is then no
copy, since a storage keeps the shape in which it was written. A hook sums as many of them in one
collective as the user's bucket size asks for.
"""

import dataclasses
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._prims_common import is_non_overlapping_and_dense_or_false

from torch_pjrt._base.patching import around
from torch_pjrt._distributed import sparse


def _applies_to(ddp: Any) -> bool:
    """With the last of these, the hook could not tell which bucket ends a backward pass."""
    excluded = ddp._use_python_reducer or ddp.mixed_precision or ddp.skip_all_reduce_unused_params
    return ddp.device_type == "tpu" and not excluded


def _in_own_shape(bucket: Any) -> Tensor:
    buffer: Tensor = bucket.buffer()
    first = bucket.parameters()[0]
    if first.numel() != buffer.numel():
        return buffer
    if is_non_overlapping_and_dense_or_false(first):
        return buffer.as_strided(first.shape, first.stride())
    return buffer.view(first.shape)


class _Averager:
    def __init__(self, ddp: Any) -> None:
        self._ddp = weakref.proxy(ddp)
        self._waiting: list[Tensor] = []
        self._bytes = 0

    def add(self, bucket: Any) -> torch.futures.Future[Tensor]:
        """The reducer reads no bucket until the last is done, so each can count as done at once."""
        if bucket.index() == 0:  # The last backward pass may have raised.
            self._waiting, self._bytes = [], 0
        if bucket.buffer().is_sparse:
            self._average_sparse(bucket.buffer())
        else:
            self._waiting.append(_in_own_shape(bucket))
            self._bytes += bucket.buffer().nbytes
        # In the first pass of a static graph, every bucket claims to be the first.
        is_due = (
            bucket.index() == 0 or bucket.is_last() or self._bytes >= self._ddp.bucket_bytes_cap
        )
        if is_due and self._waiting:
            self._average(self._waiting)
            self._waiting, self._bytes = [], 0
        done: torch.futures.Future[Tensor] = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    def _counts_all_ranks(self) -> bool:
        return not self._ddp._join_config.enable or self._ddp._divide_by_initial_world_size

    def _average_sparse(self, grad: Tensor) -> None:
        sparse.all_reduce(grad, self._ddp.process_group, self._counts_all_ranks())
        if not self._counts_all_ranks():
            self._average_over_active([], [grad._values()])

    def _average(self, grads: list[Tensor]) -> None:
        if not self._counts_all_ranks():
            self._average_over_active(grads, grads)
            return
        options = dist.AllreduceCoalescedOptions()
        options.reduceOp = dist.ReduceOp(dist.ReduceOp.AVG)
        self._ddp.process_group.allreduce_coalesced(grads, options)

    def _average_over_active(self, summed: list[Tensor], divided: list[Tensor]) -> None:
        # A rank that has joined calls the hook outside any backward pass.
        active = divided[0].new_full(
            [], torch._C._current_graph_task_id() >= 0, dtype=torch.float32
        )
        options = dist.AllreduceCoalescedOptions()
        self._ddp.process_group.allreduce_coalesced([*summed, active], options)
        for grad in divided:
            grad /= active


def install() -> None:
    owner = torch.nn.parallel.DistributedDataParallel

    @around(owner, "_ddp_init_helper")
    def _(original: Any, ddp: Any, *args: Any, **kwargs: Any) -> Any:
        if not _applies_to(ddp):
            return original(ddp, *args, **kwargs)
        asked, ddp._lazy_init_ran = ddp._bucket_config, False
        ddp._bucket_config = dataclasses.replace(asked, per_bucket_bytes_caps=(1,))
        try:
            return original(ddp, *args, **kwargs)
        finally:
            ddp._bucket_config = asked

    # A reducer takes one hook, so ours waits for the first forward pass, in case the user has one.
    @around(owner, "_lazy_init")
    @torch._disable_dynamo
    def _(original: Any, ddp: Any) -> None:
        original(ddp)
        has_reducer = not ddp._delay_all_reduce_all_params
        if _applies_to(ddp) and has_reducer and not ddp._get_ddp_logging_data().get("comm_hook"):
            dist._register_comm_hook(ddp.reducer, _Averager(ddp), _Averager.add)
