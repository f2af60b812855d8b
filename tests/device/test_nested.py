"""Nested tensors, strided and jagged."""

import pytest
import torch
import torch.nn.functional as F

from tests.support import DEVICE, assert_matches_cpu, counting, sample, sync

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def weight(x, *shape):
    return sample(*shape).to(x.device)


def attend(x):
    heads = x.reshape(2, -1, 2, 2).transpose(1, 2).contiguous()
    return F.scaled_dot_product_attention(heads, heads, heads).contiguous()


def padded_with_gradients(function, device):
    parts = [sample(n, 4, seed=n).to(device).requires_grad_() for n in (3, 5)]
    y = function(torch.nested.as_nested_tensor(parts))
    padded = y.to_padded_tensor(0.5) if y.is_nested else y
    return padded, *torch.autograd.grad(padded.square().sum(), parts)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x,
        lambda x: F.gelu(F.linear(x.relu() * 2 + x, weight(x, 3, 4), weight(x, 3))),
        lambda x: x.softmax(-1).clone(),
        lambda x: torch.cat(x.unbind()) + x[1].sum(),
        lambda x: torch.bmm(x.transpose(1, 2), x),
        lambda x: x.double().cpu().to(x.device),
        attend,
        lambda x: x.sum(-1, keepdim=True),
        lambda x: F.layer_norm(x, [4], *weight(x, 2, 4)),
    ],
    ids=["itself", "linear", "softmax", "parts", "bmm", "moved", "attention", "sum", "layer_norm"],
)
def test_values_and_gradients_stay_on_the_device(function):
    with counting() as moved:
        assert_matches_cpu(lambda device: padded_with_gradients(function, device))
    assert moved["fallbacks"] == 0


def test_a_dense_tensor_is_nested_as_a_view():
    def run(device):
        x = sample(2, 3, 4).to(device)
        nested = torch.nested.as_nested_tensor(x)
        nested.mul_(2)
        return x, *nested.unbind()

    assert_matches_cpu(run)


def test_an_op_that_pytorch_lacks_is_refused_by_name():
    x = torch.nested.nested_tensor([sample(2), sample(3)], device=DEVICE)
    with pytest.raises(NotImplementedError, match=r"aten::cumsum.*nested tensors"):
        x.cumsum(1)


def jagged(values, lengths):
    offsets = torch.tensor([0, *lengths]).cumsum(0).to(values.device)
    return torch.nested.nested_tensor_from_jagged(values, offsets)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.to_padded_tensor(0.5),
        lambda x: x.to_padded_tensor(-1.0, (3, 7, 4)),
        lambda x: F.layer_norm(F.linear(x, weight(x, 6, 4)).relu(), [6]).values(),
        lambda x: x.amax(1) + x.detach().sum(1),
        lambda x: x.softmax(1).values(),
        lambda x: (x * weight(x, 3, 1, 4)).values(),
        lambda x: torch.cat(x.unbind()),
    ],
    ids=["padded", "longer", "layers", "reduced", "softmax", "broadcast", "parts"],
)
def test_jagged_ops_stay_on_the_device(function):
    def run(device):
        values = sample(10, 4).to(device).requires_grad_()
        y = function(jagged(values, [3, 5, 2]))
        return y, *torch.autograd.grad(y.sin().sum(), values)

    with counting() as moved:
        assert_matches_cpu(run)
    assert moved["fallbacks"] == 0


@pytest.mark.parametrize(
    ("key_lengths", "key_heads", "width", "options"),
    [
        ([3, 5, 2], 4, 8, {}),
        ([3, 5, 2], 4, 8, {"is_causal": True, "scale": 0.2}),
        ([6, 1, 4], 2, 6, {"enable_gqa": True}),
        ([6, 1, 4], 4, 8, {"is_causal": True}),
    ],
)
def test_jagged_attention_is_that_of_each_sequence(key_lengths, key_heads, width, options):
    lengths, total = [[3, 5, 2], key_lengths, key_lengths], sum(key_lengths)
    inputs = sample(10, 4, 8), sample(total, key_heads, 8, seed=1), sample(total, key_heads, width)

    def run(device):
        leaves = [x.to(device, copy=True).requires_grad_() for x in inputs]
        if device == "cpu":
            parts = zip(*map(torch.split, leaves, lengths), strict=True)
            heads_first = ([x.transpose(0, 1) for x in part] for part in parts)
            outs = [F.scaled_dot_product_attention(*part, **options) for part in heads_first]
            out = torch.cat(outs, 1).transpose(0, 1)
        else:
            q, k = map(jagged, leaves[:2], lengths)
            v = torch.nested.nested_tensor_from_jagged(leaves[2], k.offsets())
            out = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), **options)
            assert out.size(2) == q.size(1)
            out = out.transpose(1, 2).values()
        return out, *torch.autograd.grad(out.sin().sum(), leaves)

    with counting() as moved:
        assert_matches_cpu(run)
    assert moved["fallbacks"] == 0


def test_jagged_attention_reads_nothing_and_stops_compiling():
    def step(total):
        values = sample(total, 2, 8).to(DEVICE).requires_grad_()
        x = jagged(values, [5, total - 12, 7]).transpose(1, 2)
        F.scaled_dot_product_attention(x, x, x).transpose(1, 2).values().sum().backward()
        sync()

    for total in range(33, 39):
        step(total)
    with counting() as moved:
        step(39), step(40)
    assert (moved["programs"], moved["host_reads"]) == (0, 0)


def test_offsets_that_fall_raise():
    with pytest.raises(RuntimeError, match="offsets must rise"):
        jagged(sample(6, 2).to(DEVICE), [5, -2, 3]).to_padded_tensor(0.0, (3, 5, 2)).cpu()


@pytest.mark.slow
def test_a_jagged_tensor_passes_through_a_compiled_layer():
    def layer(x, weight):
        heads = F.linear(x, weight).unflatten(-1, (2, 2)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).values()

    def run(device):
        x, leaf = jagged(sample(10, 4).to(device), [3, 5, 2]), sample(4, 4).to(device)
        if device == "cpu":
            x = torch.nested.as_nested_tensor(x.unbind(), layout=torch.jagged)
        function = layer if device == "cpu" else torch.compile(layer, fullgraph=True)
        y = function(x, leaf.requires_grad_())
        return y, *torch.autograd.grad(y.sin().sum(), leaf)

    assert_matches_cpu(run)
