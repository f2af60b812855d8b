"""The options of a request: sampling, logprobs, structured output and LoRA."""

import collections
import json

import peft
import pytest
import torch
import transformers

from tests.engines.vllm import models
from tests.engines.vllm.server import Server, at_once

pytestmark = pytest.mark.slow

PROMPT = models.prompts(1, 1, shared=44)[0]
ADAPTERS = {
    "narrow": dict(r=4, target_modules=["q_proj", "v_proj"]),
    "wide": dict(r=16, lora_alpha=8, target_modules="all-linear"),
    "ends": dict(r=8, target_modules=["embed_tokens", "lm_head", "down_proj"]),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("requests")


@pytest.fixture(scope="module")
def adapted(folder):
    base, merged = models.save(folder / "base", "llama"), {}
    for name, options in ADAPTERS.items():
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model = peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))
        model.save_pretrained(folder / name, save_embedding_layers=False)
        merged[name] = model.merge_and_unload()
    return merged


@pytest.fixture(scope="module")
def server(folder, adapted):
    modules = " ".join(f"{name}={folder / name}" for name in adapted)
    options = "--dtype float32 --max-num-seqs 8 --max-num-batched-tokens 32 --enable-lora "
    options += "--max-loras 2 --max-cpu-loras 3 --enable-lora-embedding-modules "
    options += f"--lora-modules {modules}"
    with Server(str(folder / "base"), folder / "log").running(options) as up:
        before = up.counters()["programs"]
        yield up
        assert up.counters()["programs"] == before


def logits_on_cpu(server, tokens):
    with torch.no_grad():
        return models.on_cpu(server.model)(torch.tensor([tokens])).logits[0]


def test_adapters_share_batches_and_take_turns_in_the_slots(server, adapted):
    names = [None, *adapted] * 3
    found = at_once(lambda name: server.tokens(PROMPT, 20, model=name), names)
    on_cpu = {None: models.on_cpu(server.model), **adapted}
    expected = {name: models.greedy(model, PROMPT, 20) for name, model in on_cpu.items()}
    assert len(set(map(tuple, expected.values()))) == 4
    assert found == [expected[name] for name in names]


def test_logprobs_of_the_prompt_and_the_answer(tmp_path):
    """vLLM refuses the prompt's on the shared server, whose adapters may change the head."""
    options = {"logprobs": 3, "prompt_logprobs": 2, "return_tokens_as_token_ids": True}
    plain = Server(models.save(tmp_path / "model", "llama"), tmp_path / "log")
    with plain.running("--dtype float32 --max-num-seqs 1 --max-num-batched-tokens 16") as server:
        choice = server.complete(PROMPT, 4, temperature=1.5, **options).choices[0]
    tokens = PROMPT + choice.token_ids
    expected = logits_on_cpu(server, tokens).log_softmax(1)
    of_prompt = [
        {int(k): v["logprob"] for k, v in row.items()} for row in choice.prompt_logprobs[1:]
    ]
    rows = choice.logprobs.top_logprobs
    of_answer = [{int(k.partition(":")[2]): v for k, v in row.items()} for row in rows]
    assert len(of_prompt + of_answer) == len(tokens) - 1
    for i, row in enumerate(of_prompt + of_answer):
        listed = {tokens[i + 1], *expected[i].topk(2 if i < len(of_prompt) else 3).indices.tolist()}
        assert row == pytest.approx(
            {token: expected[i, token].item() for token in listed}, abs=1e-3
        )
    rank = choice.prompt_logprobs[1][str(PROMPT[1])]["rank"]
    assert rank == (expected[0] >= expected[0, PROMPT[1]]).sum()


def test_a_bad_word_is_never_chosen(server):
    options = {"logit_bias": {"300": 100, "301": 60}}
    assert server.complete(PROMPT, 3, **options).choices[0].token_ids == [300] * 3
    found = server.complete(PROMPT, 3, bad_words=["<w300><w300>"], **options)
    assert found.choices[0].token_ids == [300, 301, 300]


def test_draws_follow_the_filtered_distribution(server):
    options = {"temperature": 0.7, "top_k": 12, "top_p": 0.8}
    answer = server.complete(PROMPT, 1, n=1500, **options)
    counts = collections.Counter(choice.token_ids[0] for choice in answer.choices)
    scores = logits_on_cpu(server, PROMPT)[-1:] / 0.7
    for warper in (transformers.TopKLogitsWarper(12), transformers.TopPLogitsWarper(0.8)):
        scores = warper(None, scores)
    expected = {i: p for i, p in enumerate(scores.softmax(1)[0].tolist()) if p}
    assert len(expected) > 2
    assert {token: n / 1500 for token, n in counts.items()} == pytest.approx(expected, abs=0.06)


def test_a_seed_gives_the_same_tokens_in_any_batch(server):
    alone = server.tokens(PROMPT, 20, temperature=1, seed=5)
    found = at_once(
        lambda seed: server.tokens(PROMPT, 20, temperature=1, seed=seed), [4, 5, None, -6]
    )
    assert [tokens == alone for tokens in found] == [False, True, False, False]


def test_penalties_and_biases(server):
    def expected(repetition, frequency, presence, bias):
        tokens = list(PROMPT)
        for _ in range(40):
            logits = logits_on_cpu(server, tokens)[-1]
            logits[9] += bias
            seen = list(set(tokens))
            logits[seen] *= torch.where(logits[seen] > 0, 1 / repetition, repetition)
            for token, count in collections.Counter(tokens[len(PROMPT) :]).items():
                logits[token] -= frequency * count + presence
            tokens.append(logits.argmax().item())
        return tokens[len(PROMPT) :]

    def served(case):
        names = ("repetition_penalty", "frequency_penalty", "presence_penalty")
        return server.tokens(
            PROMPT, 40, logit_bias={9: case[3]}, **dict(zip(names, case[:3], strict=True))
        )

    cases = [(1.5, 0, 0, 6), (1, 0.5, 0, 6), (1, 0, -1.5, 0), (0.8, 0.3, 0.2, 3), (1, 0, 0, 0)]
    assert at_once(served, cases * 3) == [expected(*case) for case in cases] * 3


def test_tokens_that_are_allowed_or_must_wait(server):
    assert set(server.tokens(PROMPT, 20, allowed_token_ids=[31, 63, 64])) <= {31, 63, 64}
    ending = {"ignore_eos": False, "logit_bias": {models.END: 100}}
    assert len(server.tokens(PROMPT, 20, **ending)) == 1
    assert len(server.tokens(PROMPT, 20, min_tokens=6, **ending)) == 7


def test_structured_output(server):
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "green"]}, "is_ripe": {"type": "boolean"}},
        "required": ["colour", "is_ripe"],
        "additionalProperties": False,
    }
    letters = {"regex": "[a-c]{12}"}

    def text(structure):
        options = {"ignore_eos": False, "temperature": 1, "structured_outputs": structure}
        return server.complete("A fruit:", 200, **options).choices[0].text

    fruit, word, free = at_once(text, [{"json": schema}, letters, None])
    assert json.loads(fruit).keys() == {"colour", "is_ripe"}
    assert len(word) == 12 and set(word) <= set("abc") < set(free) | set("abc")
