"""The reference workloads, in plain PyTorch, so that a peer's environment can import them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import nn

# Does one step, and gives a tensor of one element that depends on it.
Step = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class Workload:
    build: Callable[[str, str], Step]  # From the device, and "eager", "compiled" or "captured".
    warm_up_steps: int
    timed_steps: int


def _forward(model: nn.Module, style: str) -> Any:
    return torch.compile(model) if style == "compiled" else model


def captured(step: Step) -> Step:
    """Its first call is eager, so that the optimizer's state exists before the capture."""
    graph = torch.accelerator.Graph()
    results: list[torch.Tensor] = []

    def replay() -> torch.Tensor:
        if not results:
            first = step()
            with graph:
                results.append(step())
            return first
        graph.replay()
        return results[0]

    return replay


def _train(model: nn.Module, loss: Step, style: str = "eager") -> Step:
    captures = style == "captured"
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-4, capturable=captures)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        value = loss()
        torch.autograd.backward(value)
        optimizer.step()
        return value

    return captured(step) if captures else step


def mlp(device: str, style: str) -> Step:
    """Eight small blocks, so the host's time for each op is what counts."""
    model = nn.Sequential()
    for _ in range(8):
        model.extend(nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()))
    model.to(device)
    batch = torch.randn(32, 64).to(device)
    forward = _forward(model, style)
    return _train(model, lambda: forward(batch).square().mean(), style)


def gpt(device: str, style: str) -> Step:
    """Trains a four-layer GPT-2, with dropout, on 8 x 128 tokens."""
    return gpt_in(lambda model: _forward(model, style), device)


def gpt_in(wrap: Callable[[nn.Module], Any], device: str) -> Step:
    config = transformers.GPT2Config(
        vocab_size=4096, n_positions=128, n_embd=256, n_layer=4, n_head=4, use_cache=False
    )
    model = transformers.GPT2LMHeadModel(config).to(device)
    tokens = torch.randint(4096, (8, 128)).to(device)
    forward = wrap(model)
    return _train(model, lambda: forward(input_ids=tokens, labels=tokens).loss)


def resnet(device: str, style: str) -> Step:
    """Trains ResNet-18 on 16 images of 64 x 64."""
    config = transformers.ResNetConfig(
        hidden_sizes=[64, 128, 256, 512], depths=[2] * 4, layer_type="basic", num_labels=10
    )
    model = transformers.ResNetForImageClassification(config).to(device)
    images, labels = torch.randn(16, 3, 64, 64).to(device), torch.randint(10, (16,)).to(device)
    forward = _forward(model, style)
    return _train(model, lambda: forward(pixel_values=images, labels=labels).loss)


def bert(device: str, style: str) -> Step:
    """Classifies 4 x 128 tokens with pretrained DistilBERT."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    model.to(device).eval()
    tokens = torch.randint(1000, 9000, (4, 128)).to(device)
    forward = _forward(model, style)

    @torch.no_grad()
    def step() -> Any:
        return forward(input_ids=tokens).logits.sum()

    return step


def generate(device: str, style: str) -> Step:
    """Decodes 16 tokens greedily from distilgpt2, with a cache that grows unless compiled."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return _decode(model, 1, 16, device, style)


def _decode(model: Any, batch: int, count: int, device: str, style: str) -> Step:
    model.to(device).eval()
    prompt = torch.randint(1000, 4000, (batch, 12)).to(device)

    def step() -> Any:
        tokens = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            min_new_tokens=count,
            max_new_tokens=count,
            pad_token_id=0,
            cache_implementation="static" if style == "compiled" else None,
        )
        return tokens[0, -1]

    return step


def smollm(batch: int, device: str, style: str) -> Step:
    """Decodes 32 tokens greedily from SmolLM2-135M in bfloat16."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.bfloat16
    )
    return _decode(model, batch, 32, device, style)


def ops(device: str, style: str) -> Step:
    """Calls 1,000 ops on a tiny tensor. On "tpu" they are recorded, and dropped unused."""
    x = torch.ones(4).to(device)
    total = x.sum()

    def step() -> torch.Tensor:
        for _ in range(250):
            (x + x).mul(2.0).tanh().sum()
        return total

    return step


WORKLOADS = {
    "mlp": Workload(mlp, warm_up_steps=10, timed_steps=100),
    "gpt": Workload(gpt, warm_up_steps=5, timed_steps=9),
    "resnet": Workload(resnet, warm_up_steps=5, timed_steps=9),
    "bert": Workload(bert, warm_up_steps=3, timed_steps=9),
    "generate": Workload(generate, warm_up_steps=1, timed_steps=3),
    **{
        f"smollm{batch}": Workload(functools.partial(smollm, batch), warm_up_steps=1, timed_steps=1)
        for batch in (1, 4, 16)
    },
    "ops": Workload(ops, warm_up_steps=10, timed_steps=100),
}
