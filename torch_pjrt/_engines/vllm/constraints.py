"""Which tokens a request may take next, and how often it has had each."""

from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from torch_pjrt._engines.vllm.requests import Request


def is_penalized(options: Any) -> bool:
    return bool(
        options.repetition_penalty != 1 or options.frequency_penalty or options.presence_penalty
    )


def is_constrained(request: Request) -> bool:
    options = request.options
    return bool(
        options.logit_bias
        or options.allowed_token_ids
        or options.bad_words_token_ids
        or request.generated < options.min_tokens
        or is_penalized(options)
    )


def _words(tokens: Any, count: int) -> np.ndarray:
    tokens = np.array([token for token in tokens if 0 <= token < 32 * count], np.int64)
    words = np.zeros(count, np.uint32)
    np.bitwise_or.at(words, tokens // 32, (1 << tokens % 32).astype(np.uint32))
    return words.view(np.int32)


def restrict(allowed: np.ndarray, request: Request) -> None:
    """Clears the bits of the tokens that the request's options forbid."""
    options, count = request.options, len(allowed)
    if options.allowed_token_ids:
        allowed &= _words(options.allowed_token_ids, count)
    if options.bad_words_token_ids:
        output = request.tokens[request.prompt_length :]
        ends = [
            last
            for *start, last in options.bad_words_token_ids
            if not start or output[-len(start) :] == start
        ]
        allowed &= ~_words(ends, count)
    if request.generated < options.min_tokens:
        going_on = allowed & ~_words(options.all_stop_token_ids, count)
        if going_on.any():  # A grammar that is complete allows nothing else.
            allowed[:] = going_on


class TokenCounts:
    """A row on the device for each penalized request: twice a token's count in the output, plus 1
    if the prompt has it. A step adds only the last token. All other requests share the last row."""

    def __init__(self, requests: int, vocabulary: int) -> None:
        self.table = torch.zeros(requests + 1, vocabulary, dtype=torch.int32, device="tpu")
        self.unused_row = requests
        # By request, least recently used first: its row, and how many tokens that has counted.
        self._rows: OrderedDict[Request, tuple[int, int]] = OrderedDict()

    def keep(self, requests: list[Request]) -> None:
        """Call it with a step's requests, so that no other of them takes the row of one."""
        for request in requests:
            if request in self._rows:
                self._rows.move_to_end(request)

    def place(self, request: Request) -> tuple[int, np.ndarray | None]:
        """The request's row, and what to fill it with unless it lacks only the last token."""
        if request in self._rows:
            row, counted = self._rows[request]
        elif len(self._rows) < self.unused_row:
            row, counted = len(self._rows), -1
        else:
            row, counted = self._rows.popitem(last=False)[1][0], -1
        self._rows[request] = row, len(request.tokens)
        if counted == len(request.tokens) - 1:
            return row, None
        size, tokens = self.table.size(1), np.array(request.tokens)
        prompt, output = np.split(tokens, [request.prompt_length])
        in_prompt, in_output = (np.bincount(x, minlength=size)[:size] for x in (prompt, output))
        return row, 2 * in_output + (in_prompt > 0)
