"""What a worker knows of the requests that the scheduler is running."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


@dataclass(eq=False)
class Request:
    id: str
    tokens: list[int]  # The prompt's, and then those generated.
    prompt_length: int
    computed: int  # How many of them are in the cache.
    pages: np.ndarray
    options: Any  # vLLM's SamplingParams.
    lora: Any
    prompt_logprobs: list[np.ndarray] = field(default_factory=list)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length


class Chunk(NamedTuple):
    """A request's tokens in one step."""

    request: Request
    row: int  # Of the first, among the step's tokens.
    size: int

    @property
    def end(self) -> int:
        return self.request.computed + self.size

    @property
    def samples(self) -> bool:
        return self.end == len(self.request.tokens)


class Requests:
    def __init__(self) -> None:
        self._by_id: dict[str, Request] = {}

    def chunks_of(self, step: Any) -> list[Chunk]:
        """Takes in a `SchedulerOutput`. A preempted request comes back as a new one."""
        for ended in (*step.finished_req_ids, *(step.preempted_req_ids or ())):
            self._by_id.pop(ended, None)
        for new in step.scheduled_new_reqs:
            (pages,) = new.block_ids
            self._by_id[new.req_id] = Request(
                new.req_id,
                list(new.prefill_token_ids),
                new.prompt_len,
                new.num_computed_tokens,
                np.array(pages, np.int32),
                new.sampling_params,
                new.lora_request,
            )
        known = step.scheduled_cached_reqs
        changes = zip(known.req_ids, known.num_computed_tokens, known.new_block_ids, strict=True)
        for name, computed, added in changes:
            request = self._by_id[name]
            request.computed = computed
            if added:
                request.pages = np.concatenate([request.pages, np.array(added[0], np.int32)])
        chunks, row = [], 0
        for name, count in step.num_scheduled_tokens.items():
            chunks.append(Chunk(self._by_id[name], row, count))
            row += count
        return chunks
