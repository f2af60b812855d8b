"""A tiny model with a batch, and the comparison of one training step with the CPU's."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import counting


@dataclass
class Example:
    """Made on the CPU. A model that returns no loss is scored by its first output."""

    model: torch.nn.Module
    inputs: dict[str, Any]

    def to(self, device: str) -> "Example":
        inputs = tree_map_only(torch.Tensor, lambda x: x.to(device, copy=True), self.inputs)
        return Example(copy.deepcopy(self.model).to(device), inputs)

    def train_step(self, compiles: bool = False) -> dict[str, Any]:
        model = self.model.train()
        outputs = (torch.compile(model) if compiles else model)(**self.inputs)
        loss = getattr(outputs, "loss", None)
        if loss is None:
            first = tree_leaves(outputs)[0]
            target = torch.randn(first.shape, generator=torch.Generator().manual_seed(0))
            loss = torch.nn.functional.mse_loss(first, target.to(first.device))
        loss.backward()
        parameters = self.model.named_parameters()
        return {
            "loss": loss.detach(),
            "gradients": {name: x.grad for name, x in parameters if x.grad is not None},
            "buffers": dict(self.model.named_buffers()),
        }


def assert_trains_as_on_cpu(example: Example, compiles: bool = False) -> None:
    torch.compiler.reset()
    expected = example.to("cpu").train_step()
    with counting() as moved:
        actual = example.to("tpu").train_step(compiles)
    assert actual["loss"].device.type == "tpu"
    actual = tree_map_only(torch.Tensor, torch.Tensor.cpu, actual)

    if compiles:
        # On any device, AOTAutograd gives zeros to a weight that only an unused output depends on.
        for name in actual["gradients"].keys() - expected["gradients"].keys():
            assert not actual["gradients"].pop(name).any()

    torch.testing.assert_close(actual["loss"], expected["loss"], rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(actual["buffers"], expected["buffers"])
    _assert_gradients_close(actual["gradients"], expected["gradients"])
    assert moved["fallbacks"] == 0


def _assert_gradients_close(
    actual: dict[str, torch.Tensor], expected: dict[str, torch.Tensor]
) -> None:
    """Each gradient is held to its own scale, since a fixed bound would pass any small one.

    One that is zero in exact arithmetic, like a key's bias, is rounding noise from the larger ones.
    """
    assert actual.keys() == expected.keys()
    scales = {name: x.abs().max().item() for name, x in expected.items() if x.numel()}
    assert max(scales.values()) > 0
    noise = 1e-6 * max(scales.values())
    for name, scale in scales.items():
        torch.testing.assert_close(
            {name: actual[name]}, {name: expected[name]}, rtol=0, atol=1e-4 * scale + noise
        )
