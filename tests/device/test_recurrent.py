"""Recurrent layers as loops on the device, and the ops on ragged batches around them."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves

from tests.support import DEVICE, assert_close, assert_matches_cpu, counting, sample

LAYERS = {
    "lstm": lambda: nn.LSTM(3, 4, 2, bidirectional=True, batch_first=True),
    "projected": lambda: nn.LSTM(3, 4, proj_size=2, bias=False),
    "gru": lambda: nn.GRU(3, 4, bidirectional=True),
    "relu": lambda: nn.RNN(3, 4, nonlinearity="relu"),
}


def results_and_gradients(layer, device, lengths, order=1):
    layer, x = copy.deepcopy(layer).to(device), sample(5, 5, 3).to(device).requires_grad_()
    given = rnn.pack_padded_sequence(x, lengths, layer.batch_first, False) if lengths else x
    output, last = layer(given)
    if lengths:
        output = rnn.pad_packed_sequence(output, layer.batch_first, 0.5, 6)[0]
    results, inputs = [output, *tree_leaves(last)], [x, *layer.parameters()]
    for _ in range(order):
        loss = sum(y.sin().sum() for y in results)
        results = [*results, *torch.autograd.grad(loss, inputs, create_graph=order > 1)]
    return results


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("lengths", [None, [2, 5, 1, 4, 4]])
@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_and_its_gradients(name, lengths):
    layer = LAYERS[name]()
    assert_matches_cpu(lambda device: results_and_gradients(layer, device, lengths))


def test_second_derivatives():
    layer = nn.GRU(3, 2)
    assert_matches_cpu(lambda device: results_and_gradients(layer, device, [2, 3, 1, 3, 3], 2))


def test_the_program_does_not_grow_with_the_length():
    def compiled_ops(length, width):
        layer, x = nn.LSTM(width, width).to(DEVICE), sample(length, 2, width).to(DEVICE)
        with counting() as moved:
            layer(x)[0].sum().backward()
        assert moved["host_reads"] == 0
        return moved["compiled_ops"]

    assert compiled_ops(500, 7) == compiled_ops(5, 9)


def test_autocast_and_inference_mode():
    layer, x = nn.GRU(3, 4), sample(6, 2, 3)
    expected = layer(x)[0]
    layer.to(DEVICE)
    with torch.inference_mode(), torch.autocast(DEVICE):
        actual = layer(x.to(DEVICE))[0]
    assert actual.dtype == torch.bfloat16
    assert_close(actual.float(), expected, atol=0.02)


def settles(step, warm_up=10):
    """`step` takes a device and a generator of sizes, and is checked against the CPU."""
    for seed in range(warm_up + 4):
        with counting() as moved:
            assert_matches_cpu(
                lambda device, seed=seed: step(device, random.Random(seed)), atol=1e-4
            )
        assert seed < warm_up or moved["programs"] == 0, seed


def test_packed_batches_stop_compiling():
    layer = nn.LSTM(3, 4)

    def step(device, sizes):
        own, lengths = copy.deepcopy(layer).to(device), [sizes.randint(2, 30) for _ in range(4)]
        packed = rnn.pack_padded_sequence(sample(30, 4, 3).to(device), lengths, False, False)
        return torch.autograd.grad(own(packed)[1][0].sum(), list(own.parameters()))

    settles(step)


@pytest.mark.parametrize("side", ["left", "right"])
def test_pad_sequence_stops_compiling(side):
    def step(device, sizes):
        pieces = [sample(sizes.randint(2, 25), 3).to(device) for _ in range(4)]
        return rnn.pad_sequence(pieces, side == "left", -2, side)

    settles(step)


@pytest.mark.parametrize("form", ["tensors", "lists", "concatenated"])
def test_ctc_loss_stops_compiling(form):
    def step(device, sizes):
        x = sample(20, 3, 6).to(device).requires_grad_()
        times, labels = ([sizes.randint(*limits) for _ in range(3)] for limits in ((9, 20), (2, 8)))
        targets = torch.arange(24).view(3, 8) % 5 + 1
        if form == "concatenated":
            targets = torch.cat([row[:count] for row, count in zip(targets, labels, strict=True)])
        if form == "tensors":
            times, labels = torch.tensor([times, labels]).to(device)
        loss = nn.functional.ctc_loss(x.log_softmax(-1), targets.to(device), times, labels)
        return loss, *torch.autograd.grad(loss, x)

    settles(step)


def test_bad_lengths_raise_as_on_the_cpu():
    x = sample(4, 2, 3).to(DEVICE)
    with pytest.raises(RuntimeError, match="must be sorted in decreasing order"):
        rnn.pack_padded_sequence(x, [2, 4])
    with pytest.raises(RuntimeError, match="input_lengths"):
        nn.functional.ctc_loss(x, torch.ones(2, 2, dtype=torch.long).to(DEVICE), [9, 4], [2, 2])
