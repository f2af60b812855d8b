"""Runs `cond`, `while_loop`, `scan` and `map` on the device, with no read.

What the core refuses, such as a body that reads a value, runs as PyTorch's own loop on the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.map import map_impl
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.while_loop import while_loop_op
from torch.utils import _pytree as pytree

from torch_pjrt._base import _C

Function = Callable[..., Any]


class _Body:
    """A function as the core calls it, from a list of tensors to the tensors among its results."""

    def __init__(self, function: Function, others: Sequence[Any]) -> None:
        self._function, self._others = function, others

    def __call__(self, arguments: list[Tensor]) -> list[Tensor]:
        leaves, self.tree = pytree.tree_flatten(self._function(*arguments, *self._others))
        self.fixed = {n: leaf for n, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def results(self, tensors: list[Tensor]) -> Any:
        rest = iter(tensors)
        count = self.tree.num_leaves
        leaves = [self.fixed[n] if n in self.fixed else next(rest) for n in range(count)]
        return pytree.tree_unflatten(leaves, self.tree)


def expect(is_supported: bool) -> None:
    if not is_supported:
        raise NotImplementedError


def _are_tensors(*values: Any) -> bool:
    return all(isinstance(x, Tensor) for x in values)


def _cond(predicate: Any, if_true: Function, if_false: Function, operands: Sequence[Any]) -> Any:
    expect(_are_tensors(predicate) and predicate.device.type == "tpu" and predicate.numel() == 1)
    first, second = _Body(if_true, operands), _Body(if_false, operands)

    def checked_second(arguments: list[Tensor]) -> list[Tensor]:
        tensors = second(arguments)
        expect(first.fixed == second.fixed)
        return tensors

    return first.results(_C.record_cond(predicate.reshape(()).bool(), first, checked_second))


def _while_loop(
    condition: Function, body: Function, state: Sequence[Any], others: Sequence[Any], **options: Any
) -> Any:
    expect(_are_tensors(*state) and not any(options.values()))
    return tuple(_C.record_while_loop(state, _Body(condition, others), _Body(body, others)))


def _scan(body: Function, state: Sequence[Any], rows: Sequence[Any], others: Sequence[Any]) -> Any:
    expect(_are_tensors(*state, *rows))
    step = _Body(body, others)
    return step.results(_C.record_scan(state, rows, step))


def _map(body: Function, rows: Sequence[Any], others: Sequence[Any]) -> Any:
    return _scan(body, [], rows, others)


OPERATORS: dict[Any, Function] = {
    cond_op: _cond,
    while_loop_op: _while_loop,
    scan_op: _scan,
    map_impl: _map,
}


def _on_device_or_host(on_device: Function, on_host: Function, *args: Any, **kwargs: Any) -> Any:
    try:
        return on_device(*args, **kwargs)
    except NotImplementedError:
        pass
    return on_host(*args, **kwargs)


def run_on_device(op: Any, function: Function) -> None:
    """Where `function` raises NotImplementedError, the op runs as PyTorch wrote it."""
    keys = torch._C.DispatchKey
    on_host = op.py_kernels[keys.CompositeExplicitAutograd]
    op.py_impl(keys.PrivateUse1)(functools.partial(_on_device_or_host, function, on_host))


@functools.cache
def register() -> None:
    for op, function in OPERATORS.items():
        run_on_device(op, function)
