"""Sums a sparse tensor over ranks, by gathering their entries."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from torch_pjrt._base import _C
from torch_pjrt._device._sparse.kernels import COO, assign, coo


def all_reduce(x: Tensor, group: Any, averages: bool) -> None:
    """The hosts agree on a bucket for the entries, so it reads nothing and stops compiling."""
    ranks, count = group.size(), x._nnz()
    own = [count * (rank == group.rank()) for rank in range(ranks)]
    counts = torch.tensor(group._get_backend(x.device).largest(x.device, own), device="cpu")
    if (most := int(counts.max())) == 0:
        return
    room = _C.bucket_of(most)
    indices = F.pad(x._indices().t(), (0, 0, 0, room - count))
    values = F.pad(x._values(), (0, 0) * x.dense_dim() + (0, room - count))
    gathered = [part.new_empty((ranks * room, *part.shape[1:])) for part in (indices, values)]
    group.allgather_into_tensor_coalesced(gathered, [indices, values]).wait()
    indices, values = gathered
    # The padding is zeros at a real entry's place, since SparseAdam moves any row that is listed.
    is_real = (torch.arange(room, device="cpu") < counts[:, None]).view(-1, 1).to(x.device)
    indices = torch.where(is_real, indices, indices[int(counts.argmax()) * room])
    assign(x, coo(indices.t().contiguous(), values / ranks if averages else values, x.shape))


def _kernel(tensors: list[Tensor], group: Any, op: Any, *_: Any) -> Any:
    kind = dist.ReduceOp.RedOpType(op.op())
    if kind not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG) or len(tensors) != 1:
        raise ValueError(
            f"all_reduce: one sparse tensor is summed or averaged, got {len(tensors)} "
            f"and {kind.name}"
        )
    all_reduce(tensors[0], dist.ProcessGroup.unbox(group), kind == dist.ReduceOp.AVG)
    done: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    done.set_result(tensors)
    work = torch._C._distributed_c10d._create_work_from_future(done)  # type: ignore[attr-defined]
    return tensors, work.boxed()


@functools.cache
def install() -> torch.library.Library:
    """The kernel lasts as long as the result, which the cache keeps."""
    library = torch.library.Library("c10d", "IMPL")
    library.impl("allreduce_", _kernel, COO)
    return library
