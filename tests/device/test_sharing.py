"""A tensor goes to another process by value."""

import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.multiprocessing as mp

from tests.support import DEVICE, assert_close, sample


def sent(value):
    return pickle.loads(ForkingPickler.dumps(value))


def add_to_each(model, requests, replies):
    while (x := requests.get()) is not None:
        replies.put(x.add_(model.bias.detach()))


def test_a_spawned_process_gets_arguments_and_answers_through_queues():
    context, model = mp.get_context("spawn"), torch.nn.Linear(2, 3).to(DEVICE)
    requests, replies = context.Queue(), context.SimpleQueue()
    child = context.Process(target=add_to_each, args=(model, requests, replies), daemon=True)
    child.start()
    x = sample(3).to(DEVICE)
    requests.put(x)
    x.zero_()  # What was put is the value at that time.
    requests.put(None)
    child.join(120)
    assert child.exitcode == 0
    reply = replies.get()
    assert reply.device == x.device
    assert_close(reply, sample(3) + model.bias.detach().cpu())
    assert not x.any()


def test_views_dtypes_and_layouts_arrive():
    base = sample(4, 6).to(DEVICE)
    others = [
        base.bfloat16(),
        base > 0,
        base[:0],
        base.relu().to_sparse(),
        torch.nn.Parameter(base),
    ]
    whole, view, *rest = sent([base, base.t()[1:3], *others])
    assert_close([x.cpu() for x in rest], [x.cpu() for x in others])
    assert rest[-1].requires_grad
    view.zero_()
    assert not whole[:, 1:3].any()
    assert_close(base, sample(4, 6))


@pytest.mark.parametrize("queue", ["Queue", "JoinableQueue", "SimpleQueue"])
def test_a_tensor_that_asked_for_shared_memory_is_refused(queue):
    model = torch.nn.Linear(2, 3).to(DEVICE).share_memory()
    for value in (model, {"part": model.weight.detach()[1:]}):
        with pytest.raises(RuntimeError, match=r"share_memory_\(\) was called"):
            getattr(mp.get_context("spawn"), queue)().put(value)
    assert_close(sent(model.bias.detach().clone()), model.bias.detach())
