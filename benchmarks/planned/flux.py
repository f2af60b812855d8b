"""Trains a block of the shape of FLUX's DoubleStreamBlock: two streams that attend together."""

import sys
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

BATCH, WIDTH, HEADS, LENGTHS = 2, 1024, 8, (512, 32256)


class Stream(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.modulation, self.heads = nn.Linear(WIDTH, 6 * WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH // HEADS) for _ in "qk")
        self.merge = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH)
        )

    def before(self, x: Any, knobs: Any) -> tuple[Any, Any, Any]:
        heads = self.heads(F.layer_norm(x, [WIDTH]) * (1 + knobs[0]) + knobs[1])
        q, k, v = heads.unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.norms[0](q), self.norms[1](k), v

    def after(self, x: Any, attended: Any, knobs: Any) -> Any:
        x = x + knobs[2] * self.merge(attended)
        return x + knobs[3] * self.mlp(F.layer_norm(x, [WIDTH]) * (1 + knobs[4]) + knobs[5])


def rotated(x: Any, angles: Any) -> Any:
    even, odd = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).type_as(x)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.streams: Any = nn.ModuleList(Stream() for _ in LENGTHS)

    def forward(self, inputs: list[Any], condition: Any, angles: Any) -> Any:
        knobs = [stream.modulation(F.silu(condition)).chunk(6, -1) for stream in self.streams]
        heads = [self.streams[i].before(x, knobs[i]) for i, x in enumerate(inputs)]
        q, k, v = (torch.cat(pair, 2) for pair in zip(*heads, strict=True))
        joint = F.scaled_dot_product_attention(rotated(q, angles), rotated(k, angles), v)
        parts = joint.transpose(1, 2).flatten(2).split(LENGTHS, 1)
        return [self.streams[i].after(x, parts[i], knobs[i]) for i, x in enumerate(inputs)]


def main(style: str = "eager") -> None:
    block = Block().to("cuda", torch.bfloat16)
    forward = torch.compile(block) if style == "compiled" else block
    optimizer = torch.optim.AdamW(block.parameters())
    condition, *inputs = (
        torch.randn(BATCH, length, WIDTH, dtype=torch.bfloat16, device="cuda")
        for length in (1, *LENGTHS)
    )
    angles = torch.randn(sum(LENGTHS), WIDTH // HEADS // 2, device="cuda")
    for _ in range(13):
        text, image = forward(inputs, condition, angles)
        (text.square().mean() + image.square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main(*sys.argv[1:])
