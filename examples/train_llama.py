"""Trains a small Llama from scratch, with FSDP2 and tensor parallelism, on the bytes of a text.

torchrun --nproc-per-node 4 examples/train_llama.py --tensor-parallel 2
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

DEVICE = "tpu"
BATCH, LENGTH, HEADS = 4, 64, 4


def build(tensor_parallel: int, layers: int, width: int) -> tuple[Any, DeviceMesh]:
    shape = (dist.get_world_size() // tensor_parallel, tensor_parallel)
    mesh = init_device_mesh(DEVICE, shape, mesh_dim_names=("data", "tensor"))
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=HEADS,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config)
    plan = {
        "self_attn.[qkv]_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    }
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for layer in model.model.layers:
        if tensor_parallel > 1:
            parallelize_module(layer, mesh["tensor"], plan)
        fully_shard(layer, mesh=mesh["data"], mp_policy=policy)
    fully_shard(model, mesh=mesh["data"], mp_policy=policy)
    return model, mesh


def step(model: Any, optimizer: torch.optim.Optimizer, tokens: torch.Tensor) -> Any:
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensor-parallel", type=int, default=1, choices=[1, 2, HEADS])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()

    dist.init_process_group()
    if dist.get_world_size() % options.tensor_parallel:
        parser.error(f"--tensor-parallel must divide the {dist.get_world_size()} ranks")
    model, mesh = build(options.tensor_parallel, options.layers, options.width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    text = Path(__file__).with_name("lighthouse.txt").read_bytes()
    windows = torch.tensor(list(text)).unfold(0, LENGTH, 1)

    # Ranks that split a layer between them must see the same batch.
    sampler = torch.Generator().manual_seed(mesh["data"].get_local_rank())
    for number in range(1, options.steps + 1):
        tokens = windows[torch.randint(len(windows), (BATCH,), generator=sampler)]
        loss = step(model, optimizer, tokens.to(DEVICE))
        if dist.get_rank() == 0 and (number == 1 or number % 10 == 0):
            print(f"step {number}: loss {loss.item():.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
