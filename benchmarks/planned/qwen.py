"""Decodes 32 tokens greedily from a model of Qwen3-0.6B's sizes. "static" compiles, too."""

import sys

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

CONFIG = Qwen3Config(
    vocab_size=151936,
    hidden_size=1024,
    intermediate_size=3072,
    num_hidden_layers=28,
    num_attention_heads=16,
    num_key_value_heads=8,
    head_dim=128,
    eos_token_id=151645,
    tie_word_embeddings=True,
)


def main(cache: str = "dynamic") -> None:
    model = Qwen3ForCausalLM(CONFIG).to("cuda", torch.bfloat16).eval()
    prompt = torch.ones(1, 16, dtype=torch.long, device="cuda")
    for _ in range(3):
        model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            do_sample=False,
            max_new_tokens=32,
            cache_implementation=cache,
        ).cpu()


if __name__ == "__main__":
    main(*sys.argv[1:])
