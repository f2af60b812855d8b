"""Records one rank's step of a small Llama for a TPU, runs nothing, and prints its programs."""

import json
import re

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

from tests.distributed.test_slices import has_matmul_apart_from_gather
from torch_pjrt._base import _C
from torch_pjrt._device import _state
from torch_pjrt._platform.targets import parse_target
from torch_pjrt._tools.device_model import model_of
from torch_pjrt._tools.journal import ops_of, take_launches

RANKS, LAYERS = 4, 6


def sharded(model, compiles=False):
    for layer in model.model.layers:
        if compiles:
            layer.compile(mode="reduce-overhead")
        fully_shard(layer)
    return fully_shard(model)


WRAPS = {
    "unsharded": lambda model: model,
    "fsdp": sharded,
    "compiled": lambda model: sharded(model, True),
    "ddp": torch.nn.parallel.DistributedDataParallel,
}


def describe(wrap):
    """The number of ranks does not divide the vocabulary, so its shards are uneven."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 8}
    config = LlamaConfig(vocab_size=1001, num_hidden_layers=LAYERS, use_cache=False, **sizes)
    with torch.device("tpu"):
        model, tokens = wrap(LlamaForCausalLM(config)), torch.zeros(4, 256, dtype=torch.long)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        take_launches()
        loss = model(input_ids=tokens, labels=tokens).loss
        forward = take_launches()
        loss.backward()
        passes = forward + take_launches()
        optimizer.step()
        optimizer.zero_grad()
    update, device = take_launches(), model_of(parse_target("v6e-4")).core()
    made = [x for entry in passes + update for op in ops_of(entry.program) for x in op.results]
    return {
        "longest_vector": max(map(int, re.findall(r"float32\[(\d+)\]", "".join(made)))),
        "overlapped_gathers": sum(has_matmul_apart_from_gather(e.program.text()) for e in forward),
        "bytes": [
            sum(_C.estimate_program(entry.program, device).bytes_moved for entry in part)
            for part in (passes, update)
        ],
    }


if __name__ == "__main__":
    _state.keep_journal(1 << 16, ("tpu",), RANKS)
    dist.init_process_group("tpu_dist", rank=0, world_size=RANKS, store=dist.HashStore())
    print(json.dumps({name: describe(wrap) for name, wrap in WRAPS.items()}))
