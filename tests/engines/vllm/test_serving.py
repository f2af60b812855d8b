"""vLLM's answers through the `openai` client, against transformers' on the CPU."""

import itertools
import random
import time

import openai
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.conformance.job import QUICK_XLA_FLAGS
from tests.engines.vllm import models
from tests.engines.vllm.server import Server, at_once

# Twelve pages hold less than two of the requests below, so they preempt one another.
CROWDED = (
    "--dtype float32 --max-model-len 160 --max-num-seqs 4 --max-num-batched-tokens 32 "
    "--block-size 16 --num-gpu-blocks-override 12"
)
slow = pytest.mark.slow


def check_shared_prefixes_and_preemption(server):
    prompts, count, before = models.prompts(6, 30, shared=40), 60, server.counters()
    streams = itertools.cycle([False, True])
    found = at_once(lambda p, stream: server.tokens(p, count, stream), prompts, streams)
    assert found == [models.greedy(models.on_cpu(server.model), p, count) for p in prompts]
    assert len({token for tokens in found for token in tokens}) > 5
    assert server.metric("num_preemptions_total") > 0
    assert server.metric("prefix_cache_hits_total") > 0
    assert server.counters()["programs"] == before["programs"]


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("qwen3", 1),
        *(pytest.param(kind, 1, marks=slow) for kind in models.OPTIONS if kind != "qwen3"),
        *(pytest.param(kind, 2, marks=slow) for kind in ("qwen3", "gemma3_text", "mixtral")),
    ],
)
def test_greedy_tokens_are_those_of_transformers(tmp_path, kind, ranks):
    server = Server(models.save(tmp_path, kind), tmp_path / "log")
    with server.running(f"{CROWDED} --tensor-parallel-size {ranks}", XLA_FLAGS=QUICK_XLA_FLAGS):
        check_shared_prefixes_and_preemption(server)


@slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_smollm(tmp_path, ranks):
    """Its nine heads do not split over two ranks."""
    server = Server(models.SMOLLM, tmp_path / "log")
    with server.running(f"{CROWDED} --tensor-parallel-size {ranks}"):
        check_shared_prefixes_and_preemption(server)
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        chat = server.client.chat.completions.create(
            model=server.model, messages=messages, temperature=0, max_tokens=12
        )
        assert "Paris" in chat.choices[0].message.content


POISON = 300


@pytest.fixture(scope="module")
def busy(tmp_path_factory):
    """One token of its model has an embedding of NaN, and is never generated."""
    folder = tmp_path_factory.mktemp("busy")
    models.save(folder, "llama")
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = torch.nan
    weights["lm_head.weight"][POISON] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    options = "--dtype float32 --max-num-seqs 16 --max-num-batched-tokens 128 --block-size 16"
    with Server(str(folder), folder / "log").running(
        f"{options} --num-gpu-blocks-override 48"
    ) as up:
        yield up


def resident_bytes():
    return sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))


@slow
def test_2000_requests_compile_nothing_and_keep_memory_level(busy):
    draw, started = random.Random(0), busy.counters()
    choices = [{}, {"temperature": 0.8, "top_p": 0.9}, {"repetition_penalty": 1.2}, {"logprobs": 2}]

    def serve(count, seed):
        asked = [(draw.randint(1, 40), draw.choice(choices)) for _ in range(count)]
        prompts = models.prompts(count, 200, seed=seed)
        found = at_once(lambda p, own: busy.tokens(p, own[0], **own[1]), prompts, asked, threads=24)
        assert list(map(len, found)) == [length for length, _ in asked]
        return busy.counters(), resident_bytes()

    (early, early_bytes), (late, late_bytes) = serve(500, 1), serve(1500, 2)
    assert late["programs"] == started["programs"]
    # The raw logits and the changed ones share a buffer until a step changes them.
    assert abs(late["allocated_bytes"] - early["allocated_bytes"]) <= 17 * models.VOCABULARY * 4
    assert late_bytes < 1.03 * early_bytes
    assert late["forced_copies"] == started["forced_copies"]
    assert busy.metric("num_preemptions_total") > 0


@slow
@pytest.mark.parametrize(
    ("options", "launches"),
    [({}, 2), ({"temperature": 1, "top_k": 5, "logprobs": 3, "presence_penalty": 1}, 5)],
)
def test_a_decoding_step_has_one_read(busy, options, launches):
    def counted(count):
        before = busy.counters()
        busy.tokens([1, 2, 3], count, **options)
        after = busy.counters()
        return [after[name] - before[name] for name in ("launches", "host_reads")]

    short, long = counted(10), counted(30)
    assert [(b - a) / 20 for a, b in zip(short, long, strict=True)] == [launches, 1]


@slow
def test_no_request_sees_what_another_left(busy):
    prefix, *others = models.prompts(9, 90, shared=35, seed=3)
    # These fill every page with NaN, and the last leaves a prefix to share.
    poisoned = [[POISON, *prompt] for prompt in models.prompts(12, 20, shared=200)]
    at_once(lambda i: busy.tokens([i, *poisoned[i]], 20), range(12))
    busy.tokens([*prefix[:33], POISON], 5)
    mixed = at_once(lambda prompt: busy.tokens(prompt, 20), [*others, *poisoned[:4]])
    assert mixed[:8] == [models.greedy(models.on_cpu(busy.model), p, 20) for p in others]


@slow
def test_the_server_outlives_bad_requests(busy):
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        busy.tokens([1] * 5000, 1)
    with pytest.raises(openai.BadRequestError, match="does not support logprob_token_ids"):
        busy.tokens([1], 1, logprobs=1, logprob_token_ids=[5])
    with busy.complete([1, 2], 250, stream=True) as stream:
        next(stream)
    deadline = time.monotonic() + 30
    while busy.metric("num_requests_running"):
        assert time.monotonic() < deadline
    assert busy.tokens([7, 8], 9) == models.greedy(models.on_cpu(busy.model), [7, 8], 9)
