"""A real checkpoint gives the CPU's answers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import DEVICE, counting

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.slow
def test_smollm_generates_the_greedy_tokens_of_the_cpu():
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(NAME).apply_chat_template(
        [{"role": "user", "content": "Why is the sea salty?"}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    expected = model.generate(**prompt, max_new_tokens=24, do_sample=False)
    with counting() as moved:
        actual = model.to(DEVICE).generate(**prompt.to(DEVICE), max_new_tokens=24, do_sample=False)
    assert actual.tolist() == expected.tolist()
    assert moved["fallbacks"] == 0
