"""Writes a gated activation as a Pallas kernel, and trains through it. It needs the [jax] extra."""

import argparse
from typing import Any

import jax
import torch
from jax.experimental import pallas as pl

import torch_pjrt

ROWS = 8  # The kernel sees this many at a time.


def swiglu(gate: jax.Array, value: jax.Array) -> jax.Array:
    def kernel(gate_ref: Any, value_ref: Any, result_ref: Any) -> None:
        result_ref[...] = jax.nn.silu(gate_ref[...]) * value_ref[...]

    block = pl.BlockSpec((ROWS, gate.shape[1]), lambda step: (step, 0))
    result = jax.ShapeDtypeStruct(gate.shape, gate.dtype)
    grid = (pl.cdiv(gate.shape[0], ROWS),)
    call = pl.pallas_call(kernel, result, grid=grid, in_specs=[block, block], out_specs=block)
    return call(gate, value)


def backward(grad: torch.Tensor, gate: torch.Tensor, value: torch.Tensor) -> Any:
    opening = gate.sigmoid()
    return grad * value * opening * (1 + gate * (1 - opening)), grad * gate * opening


swiglu_op = torch_pjrt.jax_op("example::swiglu", swiglu, backward=backward)


def train(activation: Any, rows: int, steps: int) -> list[float]:
    torch.manual_seed(0)
    inputs = torch.randn(rows, 16, device="tpu")
    layers = torch.nn.ModuleList([torch.nn.Linear(16, 256), torch.nn.Linear(128, 1)]).to("tpu")
    optimizer = torch.optim.SGD(layers.parameters(), lr=0.05)
    losses = []
    for _ in range(steps):
        hidden = activation(*layers[0](inputs).chunk(2, dim=1))
        loss = (layers[1](hidden)[:, 0] - inputs[:, 0] * inputs[:, 1]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=256)
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    if min(options.rows, options.steps) < 1:
        parser.error("--rows and --steps must be positive")

    ways = {"The kernel": swiglu_op, "PyTorch": lambda a, b: torch.nn.functional.silu(a) * b}
    for name, activation in ways.items():
        losses = train(activation, options.rows, options.steps)
        print(f"{name}: the loss went from {losses[0]:.6f} to {losses[-1]:.6f}.")


if __name__ == "__main__":
    main()
