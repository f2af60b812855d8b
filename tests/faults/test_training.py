"""Training and inference: tied weights, randomness, compile counts and memory."""

import io

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import (
    DEVICE,
    assert_close,
    assert_matches_cpu,
    counting,
    live_bytes,
    sample,
    sync,
)


def compile_for_device(fn):
    torch.compiler.reset()
    return torch.compile(fn, backend="tpu", fullgraph=True)


def tiny_llama(tied=False):
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.5,  # Spreads the logits, so rounding cannot change the best token.
        tie_word_embeddings=tied,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config).eval()


# Modules and optimizers


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.Rprop])
@pytest.mark.parametrize("foreach", [False, True])
def test_optimizer_moves_a_transposed_parameter(optimizer, foreach):
    def run(device):
        weight = nn.Parameter(sample(4, 3).to(device).t())
        opt = optimizer([weight], lr=0.1, foreach=foreach)
        for _ in range(3):
            opt.zero_grad()
            (weight - 5).square().sum().backward()
            opt.step()
            sync()
        assert (weight.detach().cpu() - sample(4, 3).t()).min() > 0.1
        return [weight]

    assert_matches_cpu(run)


def test_moving_a_model_keeps_its_weights_tied():
    def run(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5, bias=False))
        model[1].weight = model[0].weight
        model.to(device)
        assert model[1].weight is model[0].weight
        assert len(list(model.parameters())) == 1
        tokens = torch.tensor([0, 3, 3, 1], device=device)
        F.cross_entropy(model(tokens), tokens.flip(0)).backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return [model[0].weight.grad, model[0].weight, model[1].weight]

    assert_matches_cpu(run)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_batch_norm_updates_its_running_statistics(compiled):
    def run(device):
        norm = nn.BatchNorm2d(3).to(device)
        call = compile_for_device(norm) if compiled and device == DEVICE else norm
        for step in range(3):
            call((sample(4, 3, 2, 2, seed=step) * 2 + 5).to(device))
            sync()
        norm.eval()
        output = call(sample(4, 3, 2, 2, seed=9).to(device))
        return [output, norm.running_mean, norm.running_var, norm.num_batches_tracked]

    assert_matches_cpu(run)


def test_autocast_runs_normalisation_layers_with_float32_weights():
    def run(device):
        torch.manual_seed(0)
        conv, linear = nn.Conv2d(2, 4, 3, bias=False), nn.Linear(16, 8)
        model = nn.Sequential(conv, nn.BatchNorm2d(4), nn.Flatten(), linear, nn.LayerNorm(8))
        model.to(device)
        with torch.autocast(device, dtype=torch.bfloat16):
            hidden = model[:-1](sample(6, 2, 4, 4).to(device))
            output = model[-1](hidden)
        assert hidden.dtype == torch.bfloat16
        (output.float() * sample(6, 8, seed=1).to(device)).mean().backward()
        grads = [p.grad for p in model.parameters()]
        assert {g.dtype for g in grads} == {torch.float32}
        return grads

    assert_matches_cpu(run, rtol=5e-2, atol=1e-2)


def test_inference_mode_agrees_with_no_grad():
    layer = nn.Linear(4, 3).to(DEVICE)
    with torch.no_grad():
        expected = layer(torch.ones(2, 5, 4, device=DEVICE)).cpu()
    with torch.inference_mode():
        output = layer(torch.ones(2, 5, 4, device=DEVICE))
        assert output.is_inference()
        assert_close(output.cpu(), expected)


# Saving


@pytest.mark.parametrize("target", ["cpu", DEVICE], ids=["to_cpu", "to_device"])
def test_checkpoint_keeps_values_and_sharing(target):
    weight, file = torch.arange(6.0, device=DEVICE).view(2, 3), io.BytesIO()
    torch.save({"weight": weight, "tied": weight.detach(), "row": weight[1]}, file)
    file.seek(0)
    state = torch.load(file, map_location=target)
    assert {t.device.type for t in state.values()} == {target}
    state["weight"].add_(10)
    assert state["tied"].tolist() == [[10, 11, 12], [13, 14, 15]]
    assert state["row"].tolist() == [13, 14, 15]


@pytest.mark.parametrize("tied", [True, False], ids=["tied", "untied"])
def test_save_pretrained_merges_only_shared_tensors(tied, tmp_path):
    expected = tiny_llama(tied).state_dict()
    model = tiny_llama(tied).to(DEVICE)
    model.save_pretrained(tmp_path)
    assert len(load_file(tmp_path / "model.safetensors")) == len(expected) - tied
    loaded = type(model).from_pretrained(tmp_path)
    assert (loaded.lm_head.weight is loaded.model.embed_tokens.weight) == tied
    assert_close(loaded.state_dict(), expected, rtol=0, atol=0)


# Randomness


def draw(generator=None):
    return torch.rand(16, device=DEVICE, generator=generator).tolist()


def test_restoring_the_random_state_repeats_the_draws():
    torch.manual_seed(1)
    unread = torch.rand(16, device=DEVICE)
    state = torch.tpu.get_rng_state()
    first = [draw(), draw()]
    torch.tpu.set_rng_state(state)
    assert [draw(), draw()] == first
    assert unread.tolist() != first[0] != first[1]


def test_equally_seeded_generators_agree():
    one, same, other = (torch.Generator(DEVICE).manual_seed(seed) for seed in (5, 5, 6))
    first = [draw(one), draw(one)]
    assert [draw(same), draw(same)] == first
    assert draw(other) != first[0] != first[1]


def test_private_generator_leaves_the_default_one_alone():
    torch.manual_seed(2)
    expected = draw()
    torch.manual_seed(2)
    draw(torch.Generator(DEVICE).manual_seed(7))
    assert draw() == expected


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_recomputes_the_same_dropout_mask(use_reentrant):
    def gradients(call):
        torch.manual_seed(3)
        block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5)).to(DEVICE)
        opt, seen = torch.optim.SGD(block.parameters(), lr=0.1), []
        for step in range(3):
            opt.zero_grad()
            x = sample(4, 8, seed=step).to(DEVICE).requires_grad_()
            call(block, x).square().mean().backward()
            opt.step()
            sync()
            seen.append([x.grad.cpu(), block[0].weight.grad.cpu()])
        return seen

    recomputed = gradients(lambda block, x: checkpoint(block, x, use_reentrant=use_reentrant))
    assert_close(recomputed, gradients(lambda block, x: block(x)))


def test_compiled_dropout_draws_fresh_repeatable_masks():
    dropout = compile_for_device(nn.Dropout(0.5))

    def masks():
        torch.manual_seed(4)
        seen = []
        for _ in range(3):
            x = torch.ones(128, device=DEVICE, requires_grad=True)
            output = dropout(x)
            output.sum().backward()
            seen.append(tuple(output.tolist()))
            assert set(seen[-1]) == {0, 2}
            assert tuple(x.grad.tolist()) == seen[-1]
        return seen

    first = masks()
    assert len(set(first)) == 3
    assert masks() == first


# Compile counts


@pytest.mark.parametrize("foreach", [False, True])
def test_learning_rate_schedule_does_not_recompile(foreach):
    rates = [0.003 + step / 10_000 for step in range(200)]
    rates[50:55] = [0.0, 1.0, 1e-8, 0.9, 0.999]  # Identities, then Adam's own constants.

    def trainer(device):
        # No other test has this rank, so theirs cannot make this size seem to vary.
        weight = nn.Parameter(sample(5, 3, 2, 2, 2, 2).to(device))
        opt = torch.optim.Adam([weight], foreach=foreach)

        def train(rates):
            for rate in rates:
                opt.param_groups[0]["lr"] = rate
                opt.zero_grad()
                (weight - 50).square().sum().backward()
                opt.step()
                sync()
            return weight.detach()

        return train

    train = trainer(DEVICE)
    train(rates[:5])
    with counting() as moved:
        weight = train(rates[5:])
    assert moved["programs"] == 0
    assert_close(weight.cpu(), trainer("cpu")(rates), atol=1e-4)


def generate(model, cache, tokens):
    options = {"max_new_tokens": tokens, "do_sample": False, "disable_compile": True}
    if cache == "static":
        options.update(cache_implementation="static", max_cache_len=72)
    prompt = torch.tensor([[3, 14, 15, 9]], device=model.device)
    return model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).tolist()


# The default cache has a new shape for every token, so its run is kept short.
each_cache = pytest.mark.parametrize("cache, tokens", [("default", 12), ("static", 64)])


def test_generate_with_a_static_cache_does_not_compile_per_token():
    model = tiny_llama().to(DEVICE)
    generate(model, "static", 8)
    with counting() as moved:
        generate(model, "static", 64)
    assert moved["programs"] <= 16


@each_cache
def test_generate_gives_the_same_tokens_as_the_cpu(cache, tokens):
    expected = generate(tiny_llama(), cache, tokens)
    assert len(expected[0]) == 4 + tokens
    assert generate(tiny_llama().to(DEVICE), cache, tokens) == expected


@each_cache
def test_second_generate_compiles_nothing(cache, tokens):
    model = tiny_llama().to(DEVICE)
    first = generate(model, cache, tokens)
    with counting() as moved:
        assert generate(model, cache, tokens) == first
    assert moved["programs"] == 0


# Memory


def test_python_scalars_do_not_pile_up_on_the_device():
    torch.tpu.empty_cache()
    start, total, levels = live_bytes(), torch.zeros(4, device=DEVICE), []
    for step in range(10_000):
        total = total + step / 1024
        if step % 50 == 49:
            sync()
        if step % 5_000 == 4_999:
            levels.append(live_bytes())
    assert levels[1] - levels[0] < 5_000  # Under a byte for each new scalar.
    assert_close(total.cpu(), torch.full((4,), sum(range(10_000)) / 1024), rtol=1e-3)
    del total
    torch.tpu.empty_cache()
    assert live_bytes() - start <= 1024


def test_unread_gradient_accumulation_does_not_grow_without_limit():
    model = nn.Sequential(*[m for _ in range(4) for m in (nn.Linear(64, 64), nn.Tanh())])
    model.to(DEVICE)
    peak, launches = {}, {}
    for batches in (1, 8, 64):
        model.zero_grad()
        start = live_bytes()
        torch.tpu.reset_peak_memory_stats()
        with counting() as moved:
            for seed in range(batches):
                model(sample(64, 64, seed=seed).to(DEVICE)).square().mean().backward()
        peak[batches] = torch.tpu.max_memory_allocated() - start
        launches[batches] = moved["launches"]
    assert 0 < peak[64] <= 2 * max(peak[1], peak[8])
    # Eight times the work in at least four times the launches: programs at most double.
    assert launches[64] >= 4 * launches[8] > 0
