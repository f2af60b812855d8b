"""Recurrent layers as loops on the device, so that no program grows with the length.

A packed batch is spread over [time, batch], and a sequence's state stays as it is outside its
length. What does not depend on the state, such as the weights' gradients, is one product outside
the loop.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torch_pjrt._base import _C
from torch_pjrt._device import _composites, _sequences

aten = torch.ops.aten

# From the gates of the input and of the hidden state, and the state, to the next state.
Cell = Callable[..., Sequence[Tensor]]
Body = Callable[[list[Tensor]], list[Tensor]]

_CELLS: dict[str, Cell] = {
    "lstm": lambda x, hidden, h, c: aten._thnn_fused_lstm_cell(x, hidden, c)[:2],
    "gru": lambda x, hidden, h: aten._thnn_fused_gru_cell(x, hidden, h)[:1],
    "rnn_tanh": lambda x, hidden, h: [(x + hidden).tanh()],
    "rnn_relu": lambda x, hidden, h: [(x + hidden).relu()],
}


class _Direction(NamedTuple):
    """One direction of one layer. The tensors after `cell` are the inputs of its loop."""

    cell: Cell
    gates: Tensor  # [time, batch, gate], from the input.
    live: Tensor | None  # [time, batch, 1], if the batch is packed.
    weight: Tensor
    bias: Tensor | None
    projection: Tensor | None

    def rows(self, *tensors: Tensor) -> list[Tensor]:
        return [*tensors] if self.live is None else [*tensors, self.live]

    def run(self, scan: Callable[..., list[Tensor]], state: Sequence[Tensor]) -> list[Tensor]:
        """The last state, and then the state after each step."""
        count = len(state)

        def step(arguments: list[Tensor]) -> list[Tensor]:
            old, (gates, *live) = arguments[:count], arguments[count:]
            h, *rest = self.cell(gates, functional.linear(old[0], self.weight, self.bias), *old)
            new = [h if self.projection is None else functional.linear(h, self.projection), *rest]
            if live:
                new = [torch.where(live[0], *pair) for pair in zip(new, old, strict=True)]
            return new + new

        return scan(state, self.rows(self.gates), step)

    def gradients(
        self, before: Sequence[Tensor], grad_outputs: Tensor, grad_last: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """For the loop's inputs and then its first state. `before` has each step's old state."""
        count = len(before)
        hidden = functional.linear(before[0], self.weight, self.bias)

        def step(arguments: list[Tensor]) -> list[Tensor]:
            (carried, *rest), (grad, *others) = arguments[:count], arguments[count:]
            inputs = [x.detach().requires_grad_() for x in others[: 2 + count]]
            live = others[2 + count :]
            whole = [carried + grad, *rest]
            own = [torch.where(live[0], x, 0) for x in whole] if live else whole
            unprojected = own[0] if self.projection is None else own[0] @ self.projection
            with torch.enable_grad():
                new = self.cell(*inputs)
            gates, hidden, *old = torch.autograd.grad(
                new, inputs, [unprojected, *own[1:]], materialize_grads=True
            )
            old[0] = old[0] + hidden @ self.weight
            if live:
                old = [torch.where(live[0], *pair) for pair in zip(old, whole, strict=True)]
            extra = [] if self.projection is None else [own[0], new[0]]
            return [x.detach() for x in (*old, gates, hidden, *extra)]

        rows = [x.flip(0) for x in self.rows(grad_outputs, self.gates, hidden, *before)]
        results = _scan(grad_last, rows, step)
        gates, hidden, *projected = (x.flip(0) for x in results[count:])
        return [
            gates,
            None,
            _sum_of_outer_products(hidden, before[0]),
            None if self.bias is None else hidden.sum((0, 1)),
            _sum_of_outer_products(*projected) if projected else None,
            *results[:count],
        ]


def _sum_of_outer_products(a: Tensor, b: Tensor) -> Tensor:
    return a.flatten(0, 1).T @ b.flatten(0, 1)


def _scan_on_host(state: Sequence[Tensor], rows: Sequence[Tensor], step: Body) -> list[Tensor]:
    count, outputs = len(state), []
    for row in zip(*rows, strict=True):
        results = step([*state, *row])
        state = results[:count]
        outputs.append(results[count:])
    return [*state, *map(torch.stack, zip(*outputs, strict=True))]


def _scan(state: Sequence[Tensor], rows: Sequence[Tensor], step: Body) -> list[Tensor]:
    # Anomaly detection and hooks that offload saved tensors both read values within a step.
    with contextlib.suppress(NotImplementedError):
        return _C.record_scan(state, rows, step)
    return _scan_on_host(state, rows, step)


class _Loop(torch.autograd.Function):
    """From the fields of a direction and its first state, to its outputs and its last state."""

    @staticmethod
    def forward(context: Any, cell: Cell, *inputs: Any) -> tuple[Tensor, ...]:
        direction, state = _Loop._parse(cell, inputs)
        results = direction.run(_scan, state)
        context.cell, context.count = cell, len(inputs)
        # The outputs are the user's to overwrite.
        context.save_for_backward(*inputs, *(x.clone() for x in results[len(state) :]))
        return results[len(state)], *results[: len(state)]

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = context.saved_tensors
        inputs, after = saved[: context.count], saved[context.count :]
        with torch.autocast("tpu", enabled=False):
            if torch.is_grad_enabled():
                return None, *_Loop._differentiable_gradients(context.cell, inputs, grads)
            direction, state = _Loop._parse(context.cell, inputs)
            before = [torch.cat([x[None], xs[:-1]]) for x, xs in zip(state, after, strict=True)]
            return None, *direction.gradients(before, grads[0], grads[1:])

    @staticmethod
    def _parse(cell: Cell, inputs: Sequence[Any]) -> tuple[_Direction, Sequence[Tensor]]:
        count = len(_Direction._fields) - 1
        return _Direction(cell, *inputs[:count]), inputs[count:]

    @staticmethod
    def _differentiable_gradients(
        cell: Cell, inputs: Sequence[Any], grads: Sequence[Tensor]
    ) -> list[Tensor | None]:
        """Autograd must see each step's ops, so this unrolls the loop."""
        # Through a view, an input's gradient leaves out the ways by which it reaches another input.
        inputs = [x if x is None else x.view_as(x) for x in inputs]
        direction, state = _Loop._parse(cell, inputs)
        results = direction.run(_scan_on_host, state)
        is_wanted = [x is not None and x.requires_grad for x in inputs]
        wanted = [x for x, flag in zip(inputs, is_wanted, strict=True) if flag]
        outputs = [results[len(state)], *results[: len(state)]]
        found = iter(torch.autograd.grad(outputs, wanted, grads, create_graph=True))
        return [next(found) if flag else None for flag in is_wanted]


def _run_direction(
    cell: Cell,
    gates: Tensor,
    live: Tensor | None,
    weights: Sequence[Tensor | None],
    state: Sequence[Tensor],
    is_reversed: bool,
) -> Sequence[Tensor]:
    if is_reversed:
        gates, live = gates.flip(0), None if live is None else live.flip(0)
    outputs, *last = _Loop.apply(cell, gates, live, *weights, *state)
    return outputs.flip(0) if is_reversed else outputs, *last


def _layers(
    cell: Cell,
    x: Tensor,
    packing: _sequences.Packing | None,
    first: Any,
    parameters: Sequence[Tensor],
    has_biases: bool,
    layer_count: int,
    dropout: float,
    train: bool,
    is_bidirectional: bool,
) -> Any:
    first = [first] if isinstance(first, Tensor) else list(first)
    directions = 2 if is_bidirectional else 1
    if torch.is_autocast_enabled("tpu") and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype("tpu")
        x, first, parameters = (
            x.to(dtype),
            *([y.to(dtype) for y in ys] for ys in (first, parameters)),
        )
    size = len(parameters) // (layer_count * directions)
    lasts = []
    with torch.autocast("tpu", enabled=False):
        for layer in range(layer_count):
            outputs = []
            for number in range(layer * directions, (layer + 1) * directions):
                input_weight, weight, *rest = parameters[number * size : (number + 1) * size]
                input_bias, bias = rest[:2] if has_biases else (None, None)
                gates = functional.linear(x, input_weight, input_bias)
                output, *last = _run_direction(
                    cell,
                    packing.spread(gates) if packing else gates,
                    packing.live if packing else None,
                    (weight, bias, rest[-1] if len(rest) % 2 else None),
                    [state[number] for state in first],
                    is_reversed=number % directions == 1,
                )
                outputs.append(packing.packed(output) if packing else output)
                lasts.append(last)
            x = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
            if layer + 1 < layer_count:
                x = functional.dropout(x, dropout, train)
    return x, *map(torch.stack, zip(*lasts, strict=True))


def _suits(x: Tensor, first: Any, parameters: Sequence[Tensor]) -> bool:
    tensors = [x, *([first] if isinstance(first, Tensor) else first), *parameters]
    return _composites.are_plain(*tensors) and all(
        y.is_floating_point() and y.numel() > 0 for y in tensors
    )


def _padded(cell: Cell, x: Tensor, first: Any, parameters: Any, *options: Any) -> Any:
    *options, is_batch_first = options  # type: ignore[assignment]
    if not _suits(x, first, parameters) or x.dim() != 3 or x.size(1 if is_batch_first else 0) == 1:
        return NotImplemented
    output, *last = _layers(
        cell, x.transpose(0, 1) if is_batch_first else x, None, first, parameters, *options
    )
    return output.transpose(0, 1) if is_batch_first else output, *last


def _packed(
    cell: Cell, x: Tensor, sizes: Tensor, first: Any, parameters: Any, *options: Any
) -> Any:
    if not _suits(x, first, parameters) or not sizes.is_cpu:
        return NotImplemented
    return _layers(cell, x, _sequences.Packing(sizes, x.device), first, parameters, *options)


@functools.cache
def register() -> torch.library.Library:
    """The kernels last as long as the result, which the cache keeps."""
    library = torch.library.Library("aten", "IMPL")
    for name, cell in _CELLS.items():
        _composites.replace(library, getattr(aten, name).input, functools.partial(_padded, cell))
        _composites.replace(library, getattr(aten, name).data, functools.partial(_packed, cell))
    return library
