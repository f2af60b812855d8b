"""Trains in bfloat16 on the device, eager and captured, and on the CPU with two seeds.

python -m benchmarks.accuracy FILE.svg

The model is a small Llama, and its text is the bytes of Python's language reference. A seed chooses
the first weights and the order of the batches.
"""

import statistics
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from benchmarks.workloads import captured

STEPS, BATCH, LENGTH = 300, 8, 64
WINDOW = 10  # The plot shows the mean of this many steps.
RUNS = {
    "CPU, seed 0": ("cpu", 0, False),
    "CPU, seed 1": ("cpu", 1, False),
    "Device, seed 0": ("tpu", 0, False),
    "Device, captured, seed 0": ("tpu", 0, True),
}
STROKES = [("#222", "none"), ("#999", "none"), ("#1a73e8", "6 4"), ("#d93025", "2 4")]


def train(device: str, seed: int, captures: bool) -> list[float]:
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=4,
        num_attention_heads=4,
        use_cache=False,
    )
    model = transformers.LlamaForCausalLM(config).to(device, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3, capturable=captures)
    text = torch.tensor(list("".join(topics.values()).encode()))
    starts = torch.randint(len(text) - LENGTH, (STEPS, BATCH, 1))
    tokens = torch.zeros(BATCH, LENGTH, dtype=torch.int64, device=device)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss: torch.Tensor = model(input_ids=tokens, labels=tokens).loss
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    run, losses = captured(step) if captures else step, []
    for batch in starts:
        tokens.copy_(text[batch + torch.arange(LENGTH)])
        losses.append(run().item())
    return losses


def smoothed(losses: list[float]) -> list[float]:
    return [statistics.mean(losses[i : i + WINDOW]) for i in range(0, STEPS, WINDOW)]


def plot(curves: dict[str, list[float]]) -> str:
    def y(loss: float) -> float:
        return round(280 - (loss - 1) * 65, 1)

    def x(step: float) -> float:
        return round(50 + step * 490 / STEPS, 1)

    parts = ['<rect width="560" height="320" fill="#fff"/>']
    for loss in range(1, 6):
        parts.append(f'<path d="M50 {y(loss)}H540" stroke="#ddd"/>')
        parts.append(f'<text x="34" y="{y(loss) + 4}">{loss}</text>')
    parts += [
        f'<text x="{x(step) - 10}" y="298">{step}</text>' for step in range(0, STEPS + 1, 100)
    ]
    parts.append('<text x="280" y="314">Step</text><text x="2" y="120">Loss</text>')
    for n, ((name, losses), (colour, dashes)) in enumerate(
        zip(curves.items(), STROKES, strict=True)
    ):
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        points = (f"{x((i + 0.5) * WINDOW)},{y(loss)}" for i, loss in enumerate(smoothed(losses)))
        parts.append(f'<polyline points="{" ".join(points)}" {stroke}/>')
        parts.append(f'<path d="M330 {36 + 18 * n}h30" {stroke}/>')
        parts.append(f'<text x="368" y="{40 + 18 * n}">{name}</text>')
    head = '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 560 320" font-size="12"'
    return "\n".join([f'{head} font-family="sans-serif">', *parts, "</svg>\n"])


def main(file: str) -> None:
    curves = {name: train(*run) for name, run in RUNS.items()}
    Path(file).write_text(plot(curves))
    reference = smoothed(curves["CPU, seed 0"])
    for name, losses in curves.items():
        gaps = [abs(a - b) for a, b in zip(smoothed(losses), reference, strict=True)]
        last = statistics.mean(losses[-5 * WINDOW :])
        print(f"{name}: mean gap {statistics.mean(gaps):.4f}, most {max(gaps):.4f}, end {last:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
