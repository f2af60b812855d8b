"""FSDP2 without its flat buffers.

PyTorch packs a layer's shards into one array for each collective, and on a TPU those copies take
longer than the matmuls. Here one collective takes all the shards in their own shapes, so a gather
along the first dimension is the parameter. A custom collective or an all-reduce hook expects the
flat buffer, and still gets it.
"""

import importlib
import inspect
from dataclasses import dataclass
from itertools import chain
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_pjrt._base.imports import when_imported
from torch_pjrt._base.patching import around

_PACKAGE = "torch.distributed.fsdp._fully_shard"


@dataclass
class _Gathered:
    """Takes the place of PyTorch's AllGatherResult. Later ops are ordered after a collective."""

    tensors: list[list[Tensor]]  # For each parameter.
    all_gather_event: None = None
    all_gather_work: None = None


def _shards_of(param: Any) -> list[Tensor]:
    """With the dimension that is sharded first."""
    if param.sharded_state.name != "SHARDED":  # Those of a smaller mesh are flat.
        return list(param.all_gather_inputs)
    size, dim = param.padded_sharded_param_size, param.fsdp_placement.dim
    if hasattr(param._sharded_local_tensor, "fsdp_pre_all_gather"):
        flat = param.all_gather_inputs
        sizes = [size] * len(flat) if dim else param._extensions_data.all_gather_input_sizes
        return [x.view(own or -1).movedim(dim, 0) for x, own in zip(flat, sizes, strict=True)]
    shard = param._sharded_param_data.view(size)
    if param.offload_to_cpu:
        shard = shard.to(param.device, non_blocking=True)
    elif param._orig_size[dim] % param.mesh_info.shard_mesh_size:
        # A short shard has been written only in part, so its storage may have another shape than on
        # the other ranks, and its rank another program. Once it has this one, nothing is recorded.
        shard.data.copy_(shard.clone())
    return [shard.to(param.param_dtype or shard.dtype).movedim(dim, 0)]


@torch.no_grad()
def _gather(params: list[Any], group: Any) -> _Gathered:
    shards = [_shards_of(param) for param in params]
    wholes = [[x.new_empty(len(x) * group.size(), *x.shape[1:]) for x in own] for own in shards]
    group.all_gather_single_coalesced([*chain(*wholes)], [*chain(*shards)])
    return _Gathered(wholes)


@torch.no_grad()
def _store(gathered: _Gathered, params: list[Any], ranks: int) -> None:
    for param, wholes in zip(params, gathered.tensors, strict=True):
        numels, dtypes = [x.numel() // ranks for x in wholes], [x.dtype for x in wholes]
        param.init_all_gather_outputs(numels, dtypes, ranks, param.device)
        param.alloc_all_gather_outputs()
        for whole, storage in zip(wholes, param.all_gather_outputs, strict=True):
            whole = whole.movedim(0, param.fsdp_placement.dim if whole.dim() > 1 else 0)
            # Autograd has saved the parameter, and must not see this as a change to it.
            storage.data.view(whole.shape).copy_(whole)
    gathered.tensors.clear()


def _with_even_rows(x: Tensor, ranks: int) -> Tensor:
    missing = -len(x) % ranks
    return torch.cat([x, x.new_zeros(missing, *x.shape[1:])]) if missing else x


def _divided(tensors: list[Tensor], factor: float | None) -> list[Tensor]:
    return tensors if factor in (None, 1) else [x / factor for x in tensors]


def _reduce_scatter(params: list[Any], grads: list[Tensor], group: Any, op: Any) -> list[Tensor]:
    dims = [param.fsdp_placement.dim for param in params]
    grads = [
        _with_even_rows(grad.movedim(dim, 0), group.size())
        for grad, dim in zip(grads, dims, strict=True)
    ]
    shards = [x.new_empty(len(x) // group.size(), *x.shape[1:]) for x in grads]
    options = dist.ReduceScatterOptions()
    options.reduceOp = op
    group.reduce_scatter_single_coalesced(shards, grads, options)
    return [x.movedim(0, dim).contiguous() for x, dim in zip(shards, dims, strict=True)]


def _accumulate(param: Any, padded: Tensor) -> None:
    """Each op is on the padded shard, so that every rank records the same ones."""
    weight, hooks = param.sharded_param, param.sharded_param._post_accumulate_grad_hooks or {}
    if param.offload_to_cpu:
        overlaps = param.pin_memory and weight.grad is None and not hooks
        padded = padded.to("cpu", non_blocking=overlaps)
        if overlaps:
            param.grad_offload_event = torch.accelerator.current_stream().record_event()
    rows = param.sharded_size[0]
    if weight.grad is None:
        weight.grad = param.to_sharded_dtensor(padded[:rows])
    elif (old := weight.grad._local_tensor)._base is not None and old._base.shape == padded.shape:
        old._base.add_(padded)
    else:
        old.add_(padded[:rows])
    for hook in hooks.values():
        hook(weight)


@torch.no_grad()
def _reduce(find_factors: Any, a: Any) -> dict[Any, Tensor] | None:
    """`a` has the arguments of PyTorch's foreach_reduce. Returns what HSDP has not yet summed."""
    params, shards, replicas = a.fsdp_params, a.reduce_scatter_group, a.all_reduce_group
    dtype = a.reduce_dtype or a.unsharded_grads[0].dtype
    first, last, scatter_op, replica_op = find_factors(
        *(shards, replicas, dtype, a.device.type),
        *(a.gradient_divide_factor, a.force_sum_reduction_for_comms),
    )
    grads = _divided([grad.to(dtype) for grad in a.unsharded_grads], first)
    a.unsharded_grads.clear()
    if shards is not None and shards.size() > 1:
        grads = _reduce_scatter(params, grads, shards, scatter_op)
    else:
        grads = [x.clone(memory_format=torch.contiguous_format) for x in grads]
        grads = _divided(grads, a.gradient_divide_factor if first is last is None else None)
    if replicas is not None:
        earlier = a.partial_reduce_output or {}
        sums = earlier | {
            param: grad + earlier[param] if param in earlier else grad
            for param, grad in zip(params, grads, strict=True)
        }
        if not a.all_reduce_grads:
            return sums
        params, grads = list(sums), list(sums.values())
        options = dist.AllreduceCoalescedOptions()
        options.reduceOp = replica_op
        replicas.allreduce_coalesced(grads, options)
    for param, grad in zip(params, _divided(grads, last), strict=True):
        _accumulate(param, grad.to(a.orig_dtype or grad.dtype))
    return None


def _patch(module: Any) -> None:
    collectives = importlib.import_module(f"{_PACKAGE}._fsdp_collectives")
    gather_signature = inspect.signature(module.foreach_all_gather)
    reduce_signature = inspect.signature(module.foreach_reduce)

    @around(module, "foreach_all_gather")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        a = SimpleNamespace(**gather_signature.bind(*args, **kwargs).arguments)
        if a.device.type != "tpu" or type(a.all_gather_comm) is not collectives.DefaultAllGather:
            return original(*args, **kwargs)
        return _gather(a.fsdp_params, a.group)

    @around(module, "foreach_all_gather_copy_out")
    def _(original: Any, result: Any, params: list[Any], group: Any) -> Any:
        if isinstance(result, _Gathered):
            return _store(result, params, group.size())
        return original(result, params, group)

    @around(module, "foreach_reduce")
    def _(original: Any, *args: Any, **kwargs: Any) -> Any:
        bound = reduce_signature.bind(*args, **kwargs)
        bound.apply_defaults()
        a = SimpleNamespace(**bound.arguments)
        is_default = type(a.reduce_scatter_comm) is collectives.DefaultReduceScatter
        has_one_dtype = len({grad.dtype for grad in a.unsharded_grads}) == 1  # Else it raises.
        if a.device.type != "tpu" or not is_default or a.all_reduce_hook or not has_one_dtype:
            return original(*args, **kwargs)
        partial = _reduce(collectives._get_gradient_divide_factors, a)
        stream = a.reduce_scatter_stream
        event = stream.record_event()
        return None, event, stream, event, None, None, partial


def install() -> None:
    when_imported(f"{_PACKAGE}._fsdp_param_group", _patch)
