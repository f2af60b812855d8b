"""Sizes that vary. Padding is filled with NaN, so any that reaches a result shows."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers

from tests.support import DEVICE, assert_close, counting, run_for_json, sample, sync


def indices(x, limit):
    return (x.detach().abs() * 100).long() % limit


def written(x, change):
    y = x.clone()
    change(y)
    return y


def attend(x, **options):
    x = x[:, None]
    return F.scaled_dot_product_attention(x, x.cos(), x.sin(), **options)


# Each takes x of [3, n, 4] and y of [m, 4].
OPS = {
    "sum": lambda x, y: x.sum(1) + y.mean(0) + x.prod(),
    "extremes": lambda x, y: x.amax(1) + x.min(1).values + x.argmax(1) + y.argmin(),
    "any": lambda x, y: (x > 9).any(1) | (x.exp() > 0).all(1),
    "moments": lambda x, y: x.var(1) + x.norm(dim=1) + x.logsumexp(1),
    "softmax": lambda x, y: x.softmax(1) + x.log_softmax(1),
    "matmul": lambda x, y: x @ y.t() @ y + x @ (x.mT @ x),
    "merge": lambda x, y: (x.view(-1, 4) @ y.t()).view(3, -1, len(y)).transpose(0, 1).sum(0),
    "split": lambda x, y: x.flatten(1).exp().view(3, -1, 2).sum(-1),
    "cat": lambda x, y: torch.cat([y, x[0], y[:2], x[1]]),
    "stack": lambda x, y: torch.stack([x, -x], 2),
    "slices": lambda x, y: x[:, 1:] * x[:, :-1] + x[:, -1:] + y[-2],
    "flip": lambda x, y: x.flip(1, 2) + x.roll(2, 1),
    "pad": lambda x, y: F.pad(x, (0, 0, 2, 3), value=1.5)[:, 1:] + F.pad(x, (0, 0, -1, 5)),
    "cumsum": lambda x, y: x.cumsum(1) + x.flip(1).cummax(1).values,
    "sort": lambda x, y: x.sort(1).values + x.argsort(1, descending=True) + x.topk(2, 2)[0].sum(),
    "triangle": lambda x, y: (x @ y.t()).tril(1) + torch.arange(len(y), device=x.device),
    "embedding": lambda x, y: F.embedding(indices(x, len(y)), y),
    "gather": lambda x, y: x[0].gather(0, indices(y, x.size(1))) + x[1][indices(y[:, 0], 5) - 5],
    "scatter": lambda x, y: x[0].index_add(0, indices(y[:, 0], x.size(1)), y),
    "write": lambda x, y: written(x, lambda t: (t[:, 1:-2].mul_(2), t[1, -1].copy_(y[0]))),
    "mask": lambda x, y: written(x, lambda t: t.masked_fill_(t > 0, 2)).where(x < 1, y[0]),
    "cross entropy": lambda x, y: F.cross_entropy(x.view(-1, 4), indices(x, 4)[..., 0].flatten()),
    "layer norm": lambda x, y: F.layer_norm(x, (4,), y[0], y[1]),
    "batch norm": lambda x, y: F.batch_norm(x.mT, None, None, y[0], y[1], training=True),
    "convolution": lambda x, y: F.conv1d(x.mT, y[:3, :, None] * y[3, :3], padding=1),
    "pooling": lambda x, y: F.avg_pool1d(x.mT, 3, 1, 1) + F.max_pool1d(x.mT, 3, 1, 1),
    "attention": lambda x, y: attend(x, is_causal=True) + attend(x, attn_mask=x[0] @ x[1].t()),
    "top": lambda x, y: x.topk(3, 1)[0] + x.topk(3, 1, largest=False)[1],
    "search": lambda x, y: torch.searchsorted(y[:, 0].sort()[0], x),
    "frames": lambda x, y: torch.view_as_real(torch.fft.rfft(x)),
    "bits": lambda x, y: x.detach().view(torch.int16).sum(1) + x.sum(),
}
# These must be right, but may compile for each size.
OTHER_OPS = {
    "strided": lambda x, y: x[:, ::2].sum(1) + x.flatten()[1::3].sum(),
    "product": lambda x, y: (x @ y.t()).transpose(0, 1).flatten(),
    "unfold": lambda x, y: x.unfold(1, 3, 2),
    "diagonal": lambda x, y: (x @ y.t()).diagonal(1, 1, 2),
    "nonzero": lambda x, y: x[x > 0].cumsum(0),
    "fft": lambda x, y: torch.fft.rfft(x, dim=1).abs(),
    "solve": lambda x, y: torch.linalg.solve(y @ y.t() + torch.eye(len(y), device=y.device), y),
    "resize": lambda x, y: F.interpolate(x.mT, size=len(y), mode="linear"),
    "median": lambda x, y: x.median(1).values + x.topk(3, 1).values.sum(1),
    "repeat": lambda x, y: x.repeat(1, 2, 1) + x.repeat_interleave(2, 1),
    "strided convolution": lambda x, y: F.conv_transpose1d(
        F.conv1d(x.mT, y[:4, :, None] * y[4, :3], stride=2), y[:4, :, None] * y[5], stride=3
    ),
}


def compare(op, n, m):
    def run(device):
        x, y = (t.to(device).requires_grad_() for t in (sample(3, n, 4), sample(m, 4, seed=n)))
        result = op(x, y)
        if result.requires_grad:
            result.backward(sample(*result.shape, seed=1).to(device))
        return [t.cpu() for t in (result.detach(), x.grad, y.grad) if t is not None]

    assert_close(run(DEVICE), run("cpu"), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", OPS)
def test_an_op_is_right_and_stops_compiling(name):
    for n, m in [(17, 37), (22, 41), (19, 47), (23, 35), (21, 39)]:
        compare(OPS[name], n, m)
    with counting() as moved:
        for n, m in [(20, 43), (25, 45), (26, 34)]:
            compare(OPS[name], n, m)
    assert moved["programs"] == 0
    compare(OPS[name], 32, 9)


@pytest.mark.parametrize("name", OTHER_OPS)
def test_an_op_that_may_refuse_padding_is_right(name):
    for n, m in [(17, 11), (23, 13), (19, 10), (25, 14), (30, 7)]:
        compare(OTHER_OPS[name], n, m)


def with_gradients(op, device, *inputs):
    inputs = [x.detach().to(device).requires_grad_() for x in inputs]
    result = op(*inputs)
    grads = torch.autograd.grad(result, inputs, sample(*result.shape, seed=1).to(device))
    return [t.cpu() for t in (result.detach(), *grads)]


def assert_right_with_gradients(op, *inputs):
    assert_close(with_gradients(op, DEVICE, *inputs), with_gradients(op, "cpu", *inputs), atol=1e-4)


# At the last size, a window is as long as its dimension and starts as a scan's does.
@pytest.mark.parametrize(
    ("op", "last"),
    [
        (lambda x: F.avg_pool1d(x, 3, 1), 5),
        (lambda x: F.avg_pool1d(x, 2, 2, 1), 2),
        (lambda x: F.max_pool1d(x, 2, 1, 1), 2),
    ],
    ids=["average_gradient", "average", "maximum"],
)
def test_a_pooling_window_keeps_its_size(op, last):
    for n in (11, 14, 13, 10, last):
        assert_right_with_gradients(op, sample(2, 4, n))


def test_the_padding_of_a_kernel_meets_no_infinity_or_nan():
    signal = sample(2, 4, 60)
    signal[0, 1, 30], signal[1, 0, 20], signal[1, 2, 22] = torch.nan, torch.inf, -torch.inf
    for n in (11, 14, 13, 10, 2, 4):
        kernel = sample(2, 4, n)
        kernel[0, 0, 1] = 0
        assert_close(F.conv1d(signal.to(DEVICE), kernel.to(DEVICE)), F.conv1d(signal, kernel))


def test_an_infinite_input_reaches_only_the_weights_that_met_it():
    for n in (41, 44, 43, 40):
        x = sample(2, 4, n)
        x[0, 1, -1] = torch.inf
        assert_right_with_gradients(F.conv1d, x, sample(3, 4, 3))


def test_padded_queries_add_nothing_to_the_gradients_of_long_attention():
    for n in (2100, 2130, 2110):
        q, k, v = (sample(1, 1, n, 2, seed=seed) for seed in range(3))
        bias = torch.zeros(1, 1, 1, n)
        bias[..., 5] = 100  # Its exponential overflows, unless a row's own total is taken off.

        def op(q, k, v, bias=bias):
            return F.scaled_dot_product_attention(q, k, v, bias.to(q.device))

        expected = with_gradients(op, "cpu", q, k, v)
        assert_close(with_gradients(op, DEVICE, q, k, v), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("op", [torch.mm, lambda a, b: attend((a @ b)[None]).sum(-1)])
def test_bfloat16_gradients_of_padded_products(op):
    def run(device, n):
        a, b = (t.bfloat16().to(device).requires_grad_() for t in (sample(n, 8), sample(8, 16)))
        return [grad.cpu() for grad in torch.autograd.grad(op(a / 8, b).sum(), (a, b))]

    for n in (17, 22, 19, 23, 21):
        assert_close(run(DEVICE, n), run("cpu", n), rtol=3e-2, atol=3e-2)


STEPS = [
    lambda a, b: a + b.mean(),
    lambda a, b: a.log(),  # NaN in results must stay where the CPU has it.
    lambda a, b: a.t(),
    lambda a, b: a.reshape(a.size(1), -1),
    lambda a, b: a.softmax(0),
    lambda a, b: a.cumsum(1).tanh(),
    lambda a, b: a.flip(0),
    lambda a, b: torch.cat([a, a[1:].sin()]),
    lambda a, b: (a @ a.t()).cos(),
    lambda a, b: a - a.amax(0),
    lambda a, b: F.pad(a, (1, 0, 0, 2)),
    lambda a, b: written(a, lambda t: t[1:, :-1].add_(b[0, 0])),
    lambda a, b: a.sort(0).values,
]


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(s, marks=pytest.mark.slow) for s in range(8, 80))]
)
def test_random_programs_at_random_sizes(seed):
    chance = random.Random(seed)
    plan = [
        (chance.choice(STEPS), chance.randrange(i + 1), chance.random() < 0.3) for i in range(7)
    ]

    def run(x):
        made = [x]
        for step, other, cuts in plan:
            made.append(step(made[-1], made[other]))
            if cuts:
                sync()
        return [t.cpu() for t in made[::-1]]

    for _ in range(7):
        x = sample(chance.randint(2, 12), chance.randint(2, 12), seed=seed).double()
        assert_close(run(x.to(DEVICE)), run(x), rtol=1e-6, atol=1e-6)


def test_draws_do_not_depend_on_padding():
    def draw(n):
        torch.manual_seed(0)
        x = torch.ones(1, 2, n, 3, device=DEVICE)
        return F.dropout(x).cpu(), F.scaled_dot_product_attention(x, x, x, dropout_p=0.5).cpu()

    found = [draw(n) for n in (11, 14, 13, 10)]
    for _ in range(70):  # The size settles, and gets a program of its own.
        last = draw(10)
    assert_close(last, found[-1])


def test_padding_does_not_fail_an_index_check_or_hide_a_failure():
    table = sample(5, 2).to(DEVICE)
    for n in (9, 12, 10, 13):
        assert F.embedding(torch.full((n,), 4).to(DEVICE), table).cpu().shape == (n, 2)
    with pytest.raises(IndexError, match="7"):
        F.embedding(torch.tensor([0] * 10 + [7]).to(DEVICE), table).cpu()


def test_a_size_that_settles_gets_its_own_program():
    def run(n, times):
        with counting() as moved:
            for _ in range(times):
                sample(n, 3).to(DEVICE).atan().sinh().sum(0).cpu()
        return moved["programs"]

    assert [run(n, 1) for n in (9, 12, 10, 13)] == [1, 1, 1, 0]
    assert [run(13, 100), run(13, 100), run(14, 1)] == [1, 0, 0]


def test_padding_can_be_switched_off():
    code = """
        import torch

        for n in range(9, 15):
            torch.ones(n).to("tpu").exp().cpu()
        print(torch.tpu.counters()["compiles"])
    """
    env = {"TORCH_PJRT_CACHE_SIZE": 0}
    assert [run_for_json(code, env=env | {"TORCH_PJRT_PADDING": v}) for v in (0, 1)] == [6, 3]


def llama(width):
    config = transformers.LlamaConfig(
        vocab_size=90,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.3,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


@pytest.mark.parametrize("batch", [1, 3], ids=["single", "left_padded"])
def test_decoding_with_the_default_cache_stops_compiling(batch):
    prompt = torch.randint(3, 90, (batch, 7), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(7) >= 2 * torch.arange(batch)[:, None]).long()

    def generate(model, count):
        inputs = {"input_ids": prompt.to(model.device), "attention_mask": mask.to(model.device)}
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        return model.generate(**inputs, **lengths, do_sample=False, pad_token_id=0).cpu()

    expected, model = generate(llama(32).eval(), 256), llama(32).eval().to(DEVICE)
    generate(model, 32)
    with counting() as moved:
        assert_close(generate(model, 256), expected)
    assert moved["programs"] <= 40


@pytest.mark.parametrize("batches", [24, pytest.param(200, marks=pytest.mark.slow)])
def test_training_on_random_lengths_stops_compiling(batches):
    def train(model, lengths):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-4), []
        for length in lengths:
            tokens = torch.randint(90, (4, length), generator=torch.Generator().manual_seed(length))
            tokens = tokens.to(model.device)
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return losses

    with counting() as one_length:
        train(llama(batches).to(DEVICE), [50] * 3)
    lengths = random.Random(0).choices(range(16, 257), k=batches)
    with counting() as moved:
        losses = train(llama(48).to(DEVICE), lengths)
    assert_close(losses, train(llama(48), lengths), rtol=1e-3)
    assert moved["programs"] <= 8 * one_length["programs"]
