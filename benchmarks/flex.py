"""Flex attention over 8,192 tokens, with a window of 256 and with a causal mask."""

import resource
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

LENGTH, WINDOW, HEADS, ROUNDS = 8192, 256, 8, 5


def main() -> None:
    q, k, v = (torch.randn(1, HEADS, LENGTH, 64).to("tpu").requires_grad_() for _ in range(3))
    flex = torch.compile(flex_attention)

    def masked(mask_mod: Any) -> Callable[[], torch.Tensor]:
        mask = create_block_mask(mask_mod, None, None, LENGTH, LENGTH, "tpu")
        return lambda: flex(q, k, v, block_mask=mask)

    contenders = {
        "flex, window": masked(lambda b, h, i, j: (i >= j) & (i - j < WINDOW)),
        "flex, causal": masked(lambda b, h, i, j: i >= j),
        "SDPA, causal": lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    }
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _ in range(ROUNDS + 1):
        for name, attend in contenders.items():
            began = time.perf_counter()
            out = attend()
            torch.accelerator.synchronize()
            between = time.perf_counter()
            out.sum().backward()
            torch.accelerator.synchronize()
            times[name].append((between - began, time.perf_counter() - between))
    for name, each in times.items():
        forward, backward = (1e3 * statistics.median(x) for x in zip(*each[1:], strict=True))
        print(f"{name}: {forward:.0f} ms forward, {backward:.0f} ms backward")
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    peak = torch.accelerator.max_memory_allocated() / 2**20
    print(f"Peak: {peak:.0f} MiB on the device, and {resident:.0f} MiB in the whole process")


if __name__ == "__main__":
    main()
