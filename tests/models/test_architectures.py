"""Architectures of every kind train as on the CPU, with no fallback."""

import pytest
import torch

from . import nn_models, transformers_models
from .example import assert_trains_as_on_cpu

ARCHITECTURES = transformers_models.OTHERS | nn_models.MODELS
QUICK = {"dlrm", "graph_attention", "mixtral", "unet"}


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in ARCHITECTURES
    ],
)
def test_training_matches_cpu(name: str) -> None:
    torch.manual_seed(0)
    assert_trains_as_on_cpu(ARCHITECTURES[name]())


@pytest.mark.parametrize(
    "name",
    [n if n == "mixtral" else pytest.param(n, marks=pytest.mark.slow) for n in ARCHITECTURES],
)
def test_compiled_steps_match_cpu(name: str) -> None:
    torch.manual_seed(0)
    assert_trains_as_on_cpu(ARCHITECTURES[name](), compiles=True)
