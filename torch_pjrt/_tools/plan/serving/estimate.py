"""From the times of two kinds of step, what a server gives when it is always kept busy."""

import math
from typing import Any

from torch_pjrt._platform.targets import Target
from torch_pjrt._tools.device_model import DeviceModel
from torch_pjrt._tools.plan.serving.workload import PAGE_SIZE, STEP_TOKENS, Steps, Workload

_MEMORY_SHARE = 0.92  # vLLM's default.
# What vLLM's scheduler and the plugin add to a step, and for each request in it. They are measured
# by `make bench-serving`, and the device waits for them.
_STEP_SECONDS = 1.3e-3
_REQUEST_SECONDS = 40e-6


def estimate(
    workload: Workload,
    target: Target,
    device: DeviceModel,
    steps: Steps,
    price: float | None,
    ranks: int,
) -> dict[str, Any]:
    """`price` is of a chip-hour. A slice with more devices than ranks runs several servers, so
    this one pays for its own share."""
    requests, output = workload.concurrency, workload.output_tokens
    chunks = math.ceil(workload.input_tokens / STEP_TOKENS)
    decode = [x + _STEP_SECONDS + requests * _REQUEST_SECONDS for x in steps.decode_seconds]
    prompt = [chunks * (x + _STEP_SECONDS) for x in steps.prefill_seconds]
    # A request waits through its own tokens, and through one prompt for each place in the batch.
    request = [requests * p + (output - 1) * d for p, d in zip(prompt, decode, strict=True)]
    slowest, likely, fastest = (requests * output / seconds for seconds in reversed(request))
    first_token = prompt[1] + decode[1]
    room = device["usable_bytes"] * _MEMORY_SHARE - steps.peak_bytes
    pages = max(int(room // (steps.token_bytes * PAGE_SIZE)), 0)
    held = pages // math.ceil((workload.input_tokens + output) / PAGE_SIZE)
    hourly = None if price is None else price * ranks / target.devices_per_chip
    return {
        "name": target.name,
        "chips": target.chips,
        "ranks": ranks,
        "fits": held >= requests,
        "weight_bytes_per_rank": steps.weight_bytes,
        "cache_tokens": pages * PAGE_SIZE,
        "cache_requests": held,
        "tokens_per_second": likely,
        "tokens_per_second_range": [slowest, fastest],
        "first_token_seconds": first_token,
        "token_seconds": max((request[1] - first_token) / max(output - 1, 1), decode[1]),
        "request_seconds": request[1],
        "decode_step_seconds": decode[1],
        "cost": {
            "per_chip_hour": price,
            "per_hour": hourly,
            "per_million_tokens": None if hourly is None else hourly / 3600 / likely * 1e6,
        },
    }
