"""Real checkpoints give the CPU's answers, with no fallback."""

import pytest
import torch
from transformers import (
    AutoFeatureExtractor,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSeq2SeqLM,
    AutoModelForSpeechSeq2Seq,
    AutoTokenizer,
)

from tests.support import DEVICE, assert_matches_cpu, counting, sample

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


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


def assert_answers_as_on_cpu(model, inputs, answer):
    """`answer(model, **inputs)` gives tensors. Integers must be equal."""

    def run(device):
        return answer(model.to(device), **{name: x.to(device) for name, x in inputs.items()})

    with counting() as moved, torch.no_grad():
        assert_matches_cpu(run, rtol=0, atol=1e-3)
    assert moved["fallbacks"] == 0


def generate(model, **inputs):
    output = model.generate(
        **inputs, max_new_tokens=8, output_logits=True, return_dict_in_generate=True
    )
    return output["sequences"], *output["logits"]


def test_whisper_transcribes():
    name = "openai/whisper-tiny"
    seconds = torch.arange(32_000) / 16_000
    chirp = torch.sin(2 * torch.pi * (200 + 300 * seconds) * seconds) + 0.1 * sample(32_000)
    extract = AutoFeatureExtractor.from_pretrained(name)
    inputs = extract(chirp.numpy(), sampling_rate=16_000, return_tensors="pt")
    assert_answers_as_on_cpu(AutoModelForSpeechSeq2Seq.from_pretrained(name), inputs, generate)


@pytest.mark.parametrize("name", ["microsoft/resnet-50", "google/vit-base-patch16-224"])
def test_image_classifiers_classify(name):
    def classify(model, **inputs):
        logits = model(**inputs).logits
        return logits, logits.topk(5).indices

    blobs = torch.nn.functional.interpolate(sample(2, 3, 7, 7), size=224, mode="bicubic")
    model = AutoModelForImageClassification.from_pretrained(name)
    assert_answers_as_on_cpu(model, {"pixel_values": blobs}, classify)


def test_flan_t5_answers():
    name = "google/flan-t5-small"
    texts = ["Translate to German: The house is small.", "What colour is the sky?"]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    assert_answers_as_on_cpu(AutoModelForSeq2SeqLM.from_pretrained(name), inputs, generate)


def test_minilm_embeds():
    def embed(model, **inputs):
        mask = inputs["attention_mask"][..., None]
        return (model(**inputs).last_hidden_state * mask).sum(1) / mask.sum(1)

    name = "sentence-transformers/all-MiniLM-L6-v2"
    texts = ["A cat sleeps on the sofa.", "Kittens nap.", "Interest rates rose again in March."]
    inputs = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    assert_answers_as_on_cpu(AutoModel.from_pretrained(name), inputs, embed)
