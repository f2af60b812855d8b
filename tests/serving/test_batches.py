"""Prompts of unequal length decode together, padded on the left."""

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from tests.support import DEVICE, counting

from .decoding import assert_rounds_no_worse, decode, score_rows_alone

PROMPTS = ["w1 w2 w3 w4 w5 w6 w7", "w8", "w9 w10 w11"]


def load(folder, dtype):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


@pytest.fixture
def prompts(chat_model):
    return AutoTokenizer.from_pretrained(chat_model)(PROMPTS, padding=True, return_tensors="pt")


@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=pytest.mark.slow)])
def test_bfloat16_rows_decode_as_they_would_alone(chat_model, prompts, cache):
    model = load(chat_model, torch.bfloat16).to(DEVICE)
    with counting() as moved:
        sequences, logits = decode(
            model, prompts, 4, cache_implementation=cache, disable_compile=True
        )
    assert moved["fallbacks"] == 0
    reference = load(chat_model, torch.bfloat16)
    on_cpu = score_rows_alone(reference, prompts, sequences)
    assert_rounds_no_worse(logits, on_cpu, score_rows_alone(reference.float(), prompts, sequences))


@pytest.mark.slow
def test_longer_answers_compile_nothing(chat_model, prompts):
    model = load(chat_model, torch.bfloat16).to(DEVICE)
    prompts = prompts.to(DEVICE)
    model.generate(**prompts, max_new_tokens=8).cpu()
    with counting() as moved:
        assert model.generate(**prompts, max_new_tokens=40).cpu().shape == (3, 47)
    assert moved["programs"] == 0


@pytest.mark.slow
def test_continuous_batching_gives_the_greedy_tokens_of_the_cpu(chat_model):
    rows = AutoTokenizer.from_pretrained(chat_model)(PROMPTS)["input_ids"]
    model = load(chat_model, torch.float32)
    greedy = GenerationConfig(do_sample=False, max_new_tokens=5, eos_token_id=1, pad_token_id=0)
    expected = [model.generate(torch.tensor([row]), greedy)[0, len(row) :].tolist() for row in rows]
    with counting() as moved:
        answers = model.to(DEVICE).generate_batch(
            rows,
            generation_config=greedy,
            continuous_batching_config=ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32),
            progress_bar=False,
        )
    assert [answer.generated_tokens for answer in answers.values()] == expected
    assert moved["launches"] > 0
    assert moved["fallbacks"] == 0
