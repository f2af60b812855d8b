"""What a compiled token costs: python -m benchmarks.decoding {qwen,depth}

`qwen` counts a token of Qwen3-0.6B in a dry run, with the cost model's bytes for a v6e. `depth`
times the compile of one launch for thin models of up to 80 layers.
"""

import argparse
import json
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.planned.qwen import CONFIG
from torch_pjrt._base import _C
from torch_pjrt._device import _state, programs, synchronize
from torch_pjrt._platform.targets import parse_target
from torch_pjrt._tools.device_model import model_of
from torch_pjrt._tools.journal import launches

CACHE_LENGTH = 128


def thin_config(layers: int) -> Any:
    """Qwen3's ops, with almost no arithmetic."""
    widths = {"hidden_size": 32, "intermediate_size": 64, "head_dim": 16, "vocab_size": 256}
    return transformers.Qwen3Config(
        num_hidden_layers=layers, num_attention_heads=2, num_key_value_heads=1, **widths
    )


def decoder(model: Any, prepare: Callable[..., Any]) -> tuple[Callable[[int], None], Any]:
    """A function that decodes so many tokens and reads each, and its static cache."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=CACHE_LENGTH)

    def forward(token: torch.Tensor) -> Any:
        return model(input_ids=token, past_key_values=cache).logits.argmax(-1)

    prepared = prepare(forward)
    with torch.no_grad():
        first = forward(torch.ones(1, 1, dtype=torch.int64, device=model.device))

    @torch.no_grad()
    def decode(count: int) -> None:
        token = first
        for _ in range(count):
            token = prepared(token)
            token.item()

    return decode, cache


def count_token(config: Any) -> dict[str, float]:
    _state.keep_journal(1 << 10)
    with torch.device("tpu"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    decode, cache = decoder(model, torch.compile)
    decode(2)
    _C.take_journal(-1, True)
    decode(1)
    entries, device = _C.take_journal(-1, True), model_of(parse_target("v6e-1")).core()
    held = [*model.parameters(), *(x for layer in cache.layers for x in (layer.keys, layer.values))]
    moved = sum(_C.estimate_program(e.program, device).bytes_moved for e in launches(entries))
    return {
        "launches": len(launches(entries)),
        "reads": sum(entry.kind in ("read", "placeholder") for entry in entries),
        "bytes_over_weights_and_cache": moved / sum(x.nbytes for x in held),
    }


def time_compiles() -> None:
    os.environ["TORCH_PJRT_CACHE_SIZE"] = "0"
    for layers in (10, 20, 80):
        model = transformers.AutoModelForCausalLM.from_config(thin_config(layers)).to("tpu").eval()
        decode, _ = decoder(model, lambda f: torch.compile(f, mode="reduce-overhead"))
        decode(1)
        synchronize()
        whole = max(programs(), key=lambda program: len(program.ops))
        print(f"{layers} layers: {len(whole.ops):,} ops compile in {whole.seconds:.1f} s")
        torch.compiler.reset()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.decoding", description=__doc__)
    parser.add_argument("what", choices=["qwen", "depth"])
    if parser.parse_args().what == "qwen":
        print(json.dumps(count_token(CONFIG)))
    else:
        time_compiles()


if __name__ == "__main__":
    main()
