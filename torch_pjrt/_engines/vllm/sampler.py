"""From hidden states to tokens and logprobs. A step runs only the stages that its requests need."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_pjrt._engines.vllm import constraints, sampling
from torch_pjrt._engines.vllm.refusals import MOST_BIASES
from torch_pjrt._engines.vllm.requests import Request
from torch_pjrt._engines.vllm.stages import Stage, smallest_that_holds

# From rows of the step's hidden states and their LoRA slots, the logits.
Head = Callable[[Tensor, Tensor], Tensor]


class _Bucket:
    """The stages for one number of rows, and the tensors that pass between them."""

    def __init__(
        self, sampler: "Sampler", rows: int, head: Head, captures: tuple[bool, bool]
    ) -> None:
        self._sampler, self._head, size = sampler, head, sampler.vocabulary
        self._raw, self._logits = (torch.zeros(rows, size, device="tpu") for _ in range(2))
        self.tokens = torch.zeros(rows, dtype=torch.int64, device="tpu")
        self.table = torch.zeros(rows, 2 * sampler.listed + 3, dtype=torch.int32, device="tpu")
        each, (captures_head, captures_rest) = (rows,), captures
        self.project = Stage(self._project, {"rows": each, "slots": each}, captures=captures_head)
        self.constrain = Stage(
            self._constrain,
            {
                "allowed": (rows, math.ceil(size / 32)),
                "biased": (rows, MOST_BIASES),
                "count_rows": each,
                "last_tokens": each,
                "increments": each,
            },
            {"biases": (rows, MOST_BIASES), "penalties": (rows, 3)},
            captures=captures_rest,
        )
        self.draw = Stage(
            self._draw, {}, {"settings": (rows, 4), "uniform": each}, captures=captures_rest
        )
        self.score = Stage(self._score, {"given": each}, captures=captures_rest)

    def _choose_largest(self, logits: Tensor) -> None:
        self._logits.copy_(logits)
        self.tokens.copy_(logits.argmax(1))

    def _project(self, rows: Tensor, slots: Tensor) -> None:
        logits = self._head(rows, slots).float()
        self._raw.copy_(logits)
        self._choose_largest(logits)

    def _constrain(
        self,
        allowed: Tensor,
        biased: Tensor,
        biases: Tensor,
        count_rows: Tensor,
        last_tokens: Tensor,
        increments: Tensor,
        penalties: Tensor,
    ) -> None:
        table = self._sampler.counts.table
        table.index_put_((count_rows, last_tokens), increments, accumulate=True)
        counts = table[count_rows]
        logits = self._logits.scatter_add(1, biased.long(), biases)
        logits = sampling.penalized(logits, counts >> 1, counts > 0, penalties)
        is_allowed = sampling.unpack_bits(allowed, logits.size(1))
        self._choose_largest(torch.where(is_allowed, logits, -math.inf))

    def _draw(self, settings: Tensor, uniform: Tensor) -> None:
        self._logits.copy_(sampling.filtered(self._logits, settings))
        drawn = sampling.draw(self._logits, uniform)
        self.tokens.copy_(torch.where(settings[:, 0] == 0, self.tokens, drawn))

    def _score(self, given: Tensor) -> None:
        source, kind = self._sampler.mode.split("_")
        logits = self._raw if source == "raw" else self._logits
        tokens = torch.where(given < 0, self.tokens, given)
        self.table.copy_(
            sampling.logprobs(logits, tokens, self._sampler.listed, kind == "logprobs")
        )


class Sampler:
    def __init__(
        self, config: Any, head: Head, sizes: list[int], captures: tuple[bool, bool]
    ) -> None:
        """`captures` is for the head, which may hold a collective, and for the other stages."""
        model = config.model_config
        self.vocabulary, self.mode = model.get_vocab_size(), model.logprobs_mode
        most = model.max_logprobs
        self.listed = self.vocabulary if most < 0 else min(most, self.vocabulary)
        self.counts = constraints.TokenCounts(sizes[-1], self.vocabulary)
        self._fill_counts = Stage(
            lambda row, counts: self.counts.table.index_copy_(0, row.long(), counts),
            {"row": (1,), "counts": (1, self.vocabulary)},
            captures=captures[1],
        )
        self._buckets = {rows: _Bucket(self, rows, head, captures) for rows in sizes}
        # Every rank has the same seed, and so draws the same tokens.
        self._random = np.random.default_rng(model.seed)

    def stages(self) -> Iterator[Stage]:
        """In an order that launches every program. A draw has two: only after constraints can it
        take the buffer of its logits."""
        yield self._fill_counts
        for bucket in self._buckets.values():
            yield from (bucket.project, bucket.draw)
            yield from (bucket.project, bucket.constrain, bucket.draw, bucket.score)

    def project(self, rows: list[int], slots: list[int]) -> None:
        """Starts on the logits, which need not wait for a grammar's mask."""
        stage = smallest_that_holds(self._buckets, len(rows)).project
        stage.inputs["rows"][: len(rows)], stage.inputs["slots"][: len(rows)] = rows, slots
        stage.start()

    def sample(
        self, requests: list[Request], grammars: dict[str, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """After `project`: the tokens, and `sampling.logprobs` if any request wants them."""
        bucket = smallest_that_holds(self._buckets, len(requests))
        if grammars or any(map(constraints.is_constrained, requests)):
            self._constrain(bucket.constrain, requests, grammars)
        if any(request.options.temperature for request in requests):
            self._draw(bucket.draw, requests)
        if all(request.options.logprobs is None for request in requests):
            return bucket.tokens.cpu().numpy()[: len(requests)], None
        table = self.score([-1] * len(requests))
        return table[:, 1], table

    def score(self, tokens: list[int]) -> np.ndarray:
        """After `project`: `sampling.logprobs` of these tokens, or for -1 of the one sampled."""
        bucket = smallest_that_holds(self._buckets, len(tokens))
        bucket.score.inputs["given"][: len(tokens)] = tokens
        bucket.score.start()
        return bucket.table.cpu().numpy()[: len(tokens)]

    def _constrain(
        self, stage: Stage, requests: list[Request], grammars: dict[str, np.ndarray]
    ) -> None:
        inputs = stage.inputs
        inputs["allowed"][:], inputs["biases"][:], inputs["increments"][:] = -1, 0, 0
        inputs["count_rows"][:] = self.counts.unused_row
        self.counts.keep(requests)
        for i, request in enumerate(requests):
            options, allowed = request.options, inputs["allowed"][i]
            if (mask := grammars.get(request.id)) is not None:
                allowed[:] = np.pad(mask, (0, max(len(allowed) - len(mask), 0)))[: len(allowed)]
            constraints.restrict(allowed, request)
            if biases := options.logit_bias:
                inputs["biased"][i, : len(biases)] = list(biases)
                inputs["biases"][i, : len(biases)] = list(biases.values())
            inputs["penalties"][i] = (
                options.repetition_penalty,
                options.frequency_penalty,
                options.presence_penalty,
            )
            if not constraints.is_penalized(options):
                continue
            inputs["count_rows"][i], counts = self.counts.place(request)
            if counts is None:
                inputs["last_tokens"][i], inputs["increments"][i] = request.tokens[-1], 2
            else:
                self._fill_counts.inputs["row"][:] = inputs["count_rows"][i]
                self._fill_counts.inputs["counts"][:] = counts
                self._fill_counts.start()
        stage.start()

    def _draw(self, stage: Stage, requests: list[Request]) -> None:
        settings, uniform = stage.inputs["settings"], stage.inputs["uniform"]
        settings[:] = 0
        uniform[: len(requests)] = self._random.random(len(requests), np.float32)
        for i, request in enumerate(requests):
            options = request.options
            top_k = min(options.top_k, self.vocabulary)
            settings[i] = options.temperature, options.min_p, top_k, options.top_p
            # A seeded request's draws then depend on neither its batch nor its preemptions.
            if options.seed is not None:
                own = np.random.default_rng([options.seed % 2**64, len(request.tokens)])
                uniform[i] = own.random(dtype=np.float32)
        stage.start()
