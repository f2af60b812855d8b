"""Gives fake tensors the strides that the device's ops return.

Strides decide whether `reshape` and `contiguous` copy, and so what a later write changes. PyTorch's
meta kernels guess them for each device that they know, so the lowering itself is asked.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from torch_pjrt import _device
from torch_pjrt._base import _C
from torch_pjrt._base.patching import around

_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def install() -> None:
    @around(FakeTensorMode, "_dispatch_impl")
    def _(original: Any, mode: FakeTensorMode, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        result = original(mode, op, types, args, kwargs)
        if _device.is_initialized() and _makes_new_tensors(op):
            return _corrected(mode, op, args, kwargs, result)
        return result


@functools.cache
def _makes_new_tensors(op: Any) -> bool:
    """A composite op is left out, because tracing corrects the ops that it is made of."""
    return (
        isinstance(op, torch._ops.OpOverload)
        and op.namespace == "aten"
        and torch._C._dispatch_has_kernel(op.name())
        and not op.has_kernel_for_dispatch_key(DispatchKey.CompositeImplicitAutograd)
        and all(result.alias_info is None for result in op._schema.returns)
    )


def _corrected(mode: FakeTensorMode, op: Any, args: Any, kwargs: Any, result: Any) -> Any:
    results, structure = tree_flatten(result)
    if not any(map(_has_stride_order, results)):
        return result
    inputs = tree_leaves((args, kwargs))
    if not all(map(_is_known, inputs + results)):
        return result
    found = _real_layouts(op, args, kwargs)
    if len(found) != len(results):
        return result
    storages = {x.untyped_storage()._cdata for x in inputs if isinstance(x, Tensor)}
    for i, (fake, layout) in enumerate(zip(results, found, strict=True)):
        if not _has_stride_order(fake) or layout is None or layout == _layout(fake):
            continue
        if layout[0] != _layout(fake)[0] or fake.untyped_storage()._cdata in storages:
            continue
        if strides := _in_terms_of(fake.shape, *layout):
            with mode:
                results[i] = fake.new_empty_strided(fake.shape, strides)
    return tree_unflatten(results, structure)


def _has_stride_order(x: Any) -> bool:
    return isinstance(x, FakeTensor) and x.fake_device.type == "tpu" and x.dim() > 1


def _is_known(x: Any) -> bool:
    """Whether a real value can take its place. A size that depends on data has no example."""
    if not isinstance(x, Tensor):
        return not isinstance(x, _SYMBOLS) or x.node.has_hint()
    if x.layout != torch.strided or x.is_nested or x.is_conj() or x.is_neg():
        return False
    return all(map(_is_known, (*x.shape, *x.stride())))


def _example(x: Any) -> Any:
    return x.node.hint if isinstance(x, _SYMBOLS) else x


def _layout(x: Tensor) -> tuple[list[int], list[int]]:
    return list(map(_example, x.shape)), list(map(_example, x.stride()))


def _real_layouts(op: Any, args: Any, kwargs: Any) -> list[Any]:
    """Each result's sizes and strides. Empty if the device cannot say without running the op."""

    def run() -> list[Any]:
        real_args, real_kwargs = tree_map(lambda make: make(), makers)
        results = tree_leaves(op(*real_args, **real_kwargs))
        return [_layout(x) if isinstance(x, Tensor) else None for x in results]

    makers = tree_map(_maker, (args, kwargs))
    # An op that refuses its arguments will do so again when it runs, from the user's line.
    with contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError), _outside_tracing():
        return list(_C.probe_strides(run))
    return []


def _maker(x: Any) -> Any:
    """A fake tensor can be read only while tracing, and a real one made only outside it."""
    if not isinstance(x, Tensor):
        return lambda: _example(x)
    if x.dim() == 0 and x.device.type == "cpu":
        return functools.partial(torch.ones, (), dtype=x.dtype)
    device = x.device if x.device.type == "tpu" else "tpu"
    return functools.partial(torch.empty_strided, *_layout(x), dtype=x.dtype, device=device)


@contextlib.contextmanager
def _outside_tracing() -> Iterator[None]:
    included = DispatchKeySet(DispatchKey.BackendSelect)
    with (
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch._C._ForceDispatchKeyGuard(included, torch._C._dispatch_tls_local_exclude_set()),
    ):
        yield


def _in_terms_of(shape: Sequence[Any], sizes: list[int], strides: list[int]) -> list[Any] | None:
    """The strides as products of `shape`, whose example is `sizes`. None if there are gaps."""
    if not any(isinstance(size, torch.SymInt) for size in shape):
        return strides
    products: dict[int, Any] = {1: 1}
    for stride, size, symbol in sorted(zip(strides, sizes, shape, strict=True), key=lambda x: x[0]):
        if stride not in products:
            return None
        products.setdefault(stride * size, products[stride] * symbol)
    return [products[stride] for stride in strides]
