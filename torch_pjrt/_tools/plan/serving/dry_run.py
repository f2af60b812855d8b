"""Records a decoding step and a step of a prompt, runs neither, and prices both for each device."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from torch_pjrt._base import _C
from torch_pjrt._device import _state
from torch_pjrt._tools.device_model import DeviceModel
from torch_pjrt._tools.journal import Mark, launches
from torch_pjrt._tools.plan.dry_run import one_rank
from torch_pjrt._tools.plan.dry_run.steps import Interval
from torch_pjrt._tools.plan.estimation import timing
from torch_pjrt._tools.plan.estimation.costs import Costs
from torch_pjrt._tools.plan.serving.model import Decoder
from torch_pjrt._tools.plan.serving.workload import PAGE_SIZE, STEP_TOKENS, Steps, Workload

_SMALL_BYTES = 64
_SMALLEST_BUCKET = 16


class _Recorded(NamedTuple):
    interval: Interval
    cache_bytes: int

    def estimate(self, device: DeviceModel) -> tuple[list[float], int]:
        """The times, and the peak without the cache."""
        costs, interval = Costs(self.interval.entries, device), self.interval
        peak = max(e.live_bytes + costs[e].temporary_bytes for e in launches(interval.entries))
        host = interval.end.time - interval.start.time
        return timing.seconds(interval, costs, host), peak - self.cache_bytes


def _bucket(count: int) -> int:
    return max(1 << math.ceil(math.log2(count)), _SMALLEST_BUCKET)


def _captured(run: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    graph = torch.accelerator.Graph()
    graph.capture_begin()
    tokens = run()
    graph.capture_end()

    def replay() -> torch.Tensor:
        graph.replay()
        return tokens

    return replay


def _record(decoder: Decoder, run: Callable[[], torch.Tensor], captures: bool) -> _Recorded:
    run().cpu()  # It makes the caches.
    step, intervals = _captured(run) if captures else run, []
    for _ in range(3):
        _C.take_journal(-1, True)
        start = Mark(_C.op_number(), _C.journal_time())
        step().cpu()
        end = Mark(_C.op_number(), _C.journal_time())
        intervals.append(Interval(start, end, _C.take_journal(-1, True)))
    fastest = min(intervals, key=lambda interval: interval.end.time - interval.start.time)
    return _Recorded(fastest, sum(cache.nbytes for cache in decoder.caches.values()))


@torch.no_grad()
def measure(workload: Workload, devices: list[DeviceModel], ranks: int) -> list[Steps] | None:
    """None if the model does not split over that many ranks. A process can call this once."""
    _state.keep_journal(_SMALL_BYTES, tuple(device.platform for device in devices), ranks)
    if ranks > 1:
        one_rank.install(0, ranks)
        dist.init_process_group()
    if (decoder := Decoder.of(workload, ranks)) is None:
        return None
    _C.use_exact_sizes(0)
    prompt, requests = workload.input_tokens, _bucket(workload.concurrency)
    # Padding has no keys, so the requests' are shared out among the bucket's rows.
    keys = (prompt + workload.output_tokens / 2) * workload.concurrency / requests
    # As in the plugin, a step with collectives is not captured.
    decode = _record(decoder, decoder.step(requests, requests, math.ceil(keys)), ranks == 1)
    chunk = _bucket(min(prompt, STEP_TOKENS))
    prefill = _record(decoder, decoder.step(chunk, 1, math.ceil(prompt / 2)), ranks == 1)
    if not decoder.caches:
        raise RuntimeError(f"{workload.model} does not use transformers' attention interface")
    weights = sum(weight.nbytes for weight in decoder.model.parameters())
    token_bytes = sum(cache[0].nbytes for cache in decoder.caches.values()) // PAGE_SIZE
    found = []
    for device in devices:
        (decoding, first_peak), (filling, peak) = decode.estimate(device), prefill.estimate(device)
        found.append(Steps(decoding, filling, weights, max(first_peak, peak), token_bytes))
    return found
