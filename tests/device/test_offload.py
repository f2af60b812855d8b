"""Copies to pinned memory that run beside the programs."""

import pytest
import torch

from tests.support import DEVICE, assert_close, counting, sample, sync

SHAPE = 128, 256


def pinned(*shape):
    return torch.zeros(*shape or SHAPE, pin_memory=True)


def until_done(event):
    while not event.query():
        pass


WAITS = {
    "device": lambda x: sync(),
    "event": lambda x: torch.tpu.current_stream().record_event().synchronize(),
    "query": lambda x: until_done(torch.tpu.current_stream().record_event()),
    "a later read": lambda x: x[0, 0].item(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_copy_starts_nothing_and_holds_the_values_of_its_call(wait):
    expected, host = sample(*SHAPE), pinned()
    x = expected.to(DEVICE)
    sync()
    with counting() as moved:
        host.copy_(x.mul_(2), non_blocking=True)
        x.add_(1)
        assert host.abs().sum() == 0
    assert moved["host_reads"] == 0
    WAITS[wait](x)
    assert_close([host, x], [2 * expected, 2 * expected + 1])


def test_a_buffer_is_not_reused_under_a_copy():
    x, hosts = torch.zeros(2048, 2048, device=DEVICE), [pinned(2048, 2048) for _ in range(4)]
    for host in hosts:
        x += 1
        torch.tpu.memory_allocated()  # It launches the sum.
        host.copy_(x, non_blocking=True)
    sync()
    assert [(host.min().item(), host.max().item()) for host in hosts] == [
        (n, n) for n in (1, 2, 3, 4)
    ]


def test_an_upload_comes_after_the_copy_into_its_source():
    expected = sample(4, 16, 32, 32).to(memory_format=torch.channels_last)
    host = (expected.to(DEVICE) + 1).to("cpu", non_blocking=True)
    assert host.is_pinned()
    assert_close(host[1:].to(DEVICE, non_blocking=True), expected[1:] + 1)


def test_padded_values_and_dropped_tensors():
    for rows in (70, 75, 81, 90, 99):
        expected = sample(rows, 256)
        x = expected.to(DEVICE).exp()
        x.to("cpu", non_blocking=True)
        host = x.to("cpu", non_blocking=True)
        sync()
        assert_close(host, expected.exp())


def test_a_small_copy_is_done_when_it_returns():
    assert (torch.ones(3, device=DEVICE) + 1).to("cpu", non_blocking=True).tolist() == [2] * 3


def test_a_failed_value_is_not_uploaded_again():
    rows = sample(4, 256).to(DEVICE)[torch.full((128,), 9, device=DEVICE)]
    host = rows.to("cpu", non_blocking=True)
    with pytest.raises(IndexError, match="9"):
        host.to(DEVICE)


def test_offloaded_activations_cut_no_program_and_give_the_same_gradients():
    def gradient(device):
        x = weight = (sample(128, 128) / 9).to(device).requires_grad_()
        with counting() as moved, torch.autograd.graph.save_on_cpu(device != "cpu", "tpu"):
            for _ in range(3):
                x = (x @ weight).tanh()
        assert moved["host_reads"] == 0
        return torch.autograd.grad(x.sum(), weight)

    assert_close(gradient(DEVICE), gradient("cpu"))
