"""Writes the StableHLO that a TPU gets for a few typical programs, each to a file of a folder.

To pin a deliberate change: python -m tests.stablehlo.tpu_programs tests/stablehlo/pinned
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn import functional as F

from torch_pjrt._device import _state
from torch_pjrt._tools.journal import take_launches


def tensor(*sizes, dtype=torch.bfloat16):
    return torch.ones(sizes, dtype=dtype).to("tpu")


def feed_forward():
    return F.gelu(F.linear(F.rms_norm(tensor(8, 128), [128]), tensor(256, 128), tensor(256)))


def convolution():
    return F.max_pool2d(F.conv2d(tensor(8, 3, 16, 16), tensor(16, 3, 3, 3), padding=1).relu(), 2)


def attention_in_blocks():
    return F.scaled_dot_product_attention(*(tensor(1, 2, 4096, 32) for _ in "qkv"), is_causal=True)


def embedding_and_loss():
    tokens = tensor(8, dtype=torch.int64)
    return F.cross_entropy(F.embedding(tokens, tensor(64, 64, dtype=torch.float32)), tokens)


def collectives():
    x, whole = tensor(8, 128), tensor(32, 128)
    dist.all_gather_single(whole, x)
    dist.reduce_scatter_single(x, whole)
    return x


def grouped_products():
    x, weights = tensor(64, 128), tensor(4, 128, 256)
    ends = tensor(4, dtype=torch.int32)
    y = F.grouped_mm(x, weights, offs=ends)
    return y, F.grouped_mm(x.t(), y, offs=ends)


def main(folder):
    _state.keep_journal(1 << 10, ("tpu",), 4)
    dist.init_process_group(rank=0, world_size=4, store=dist.HashStore())
    dist.all_reduce(tensor(1))  # The first collective of a group cuts the program.
    works = feed_forward, convolution, attention_in_blocks, embedding_and_loss, collectives
    for work in (*works, grouped_products):
        take_launches()
        result = work()
        (launch,) = take_launches()
        del result
        Path(folder, f"{work.__name__}.mlir").write_text(launch.program.text())


if __name__ == "__main__":
    main(*sys.argv[1:])
