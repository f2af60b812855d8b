"""Runs the scheduler's steps. Each is padded to a bucket that was compiled at start-up."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import get_layers_from_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.v1.outputs import LogprobsLists, LogprobsTensors, ModelRunnerOutput

from torch_pjrt._engines.vllm.attention import Batch
from torch_pjrt._engines.vllm.lora import Adapters
from torch_pjrt._engines.vllm.requests import Chunk, Request, Requests
from torch_pjrt._engines.vllm.sampler import Sampler
from torch_pjrt._engines.vllm.stages import Stage, bucket_sizes, smallest_that_holds


def _columns(table: np.ndarray, count: int | None = None) -> tuple[np.ndarray, ...]:
    """The tokens, logarithms and ranks in `sampling.logprobs`, with the `count` likeliest."""
    tokens, bits = np.split(table[:, 1:], 2, axis=1)
    width = None if count is None or count < 0 else count + 1
    return tokens[:, :width].copy(), bits[:, :width].copy().view(np.float32), table[:, 0].copy()


class Runner:
    def __init__(self, config: Any, model: Any, adapters: Adapters | None) -> None:
        self._config, self._model, self._adapters = config, model, adapters
        self.layers = get_layers_from_vllm_config(config, Attention)
        self._requests = Requests()
        self._chunks: list[Chunk] = []
        self._passes: dict[int, Stage] = {}
        scheduler, is_eager = config.scheduler_config, config.model_config.enforce_eager
        # A captured graph cannot hold a collective.
        self._captures = not is_eager and config.parallel_config.world_size == 1
        self.token_sizes = bucket_sizes(scheduler.max_num_batched_tokens, 2)
        self._most_rows = min(scheduler.max_num_seqs, scheduler.max_num_batched_tokens)
        self._hidden = torch.zeros(
            scheduler.max_num_batched_tokens,
            config.model_config.get_hidden_size(),
            dtype=config.model_config.dtype,
            device="tpu",
        )
        row_sizes = bucket_sizes(self._most_rows, 4)
        self.sampler = Sampler(config, self._head, row_sizes, (self._captures, not is_eager))

    def allocate_cache(self, pages: int) -> None:
        page_size = self._config.cache_config.block_size
        for layer in self.layers.values():
            shared = layer.kv_sharing_target_layer_name
            layer.kv_cache = (
                self.layers[shared].kv_cache
                if shared
                else layer.impl.new_cache(layer, pages, page_size)
            )

    def new_pass(self, tokens: int, captures: bool) -> Stage:
        """The model's stage for a bucket. It starts with one token, in vLLM's null page."""
        model, sequences = self._config.model_config, min(tokens, self._most_rows)
        pages = math.ceil(model.max_model_len / self._config.cache_config.block_size)
        shapes = {
            "tokens": (tokens,),
            "positions": (tokens,),
            "slots": (tokens,),
            "page_table": (sequences, pages),
            "lengths": (sequences,),
            "query_starts": (sequences + 1,),
        }
        stage = Stage(self._forward, shapes, captures=captures)
        stage.inputs["lengths"][0] = stage.inputs["query_starts"][1:] = 1
        return stage

    def add_bucket(self, tokens: int) -> Stage:
        self._passes[tokens] = self.new_pass(tokens, self._captures)
        return self._passes[tokens]

    def probe(self) -> None:
        """Runs a step of one token in the null page, and waits for it."""
        stage = self._passes[self.token_sizes[0]]
        for array in stage.inputs.values():
            array[:] = 0
        stage.inputs["lengths"][0] = stage.inputs["query_starts"][1:] = 1
        stage.start()
        torch.accelerator.synchronize()

    def _forward(self, tokens: Tensor, positions: Tensor, slots: Tensor, **batch: Tensor) -> None:
        if self._adapters:
            self._adapters.use(slots)
        if self._config.model_config.uses_mrope:  # Text has one position on each of its axes.
            positions = positions.expand(3, -1)
        metadata = dict.fromkeys(self.layers, Batch(**batch))
        with set_forward_context(metadata, self._config, num_tokens=len(tokens), slot_mapping={}):
            hidden = self._model(input_ids=tokens, positions=positions.long())
        self._hidden[: len(tokens)] = hidden

    def _head(self, rows: Tensor, slots: Tensor) -> Tensor:
        if self._adapters:
            self._adapters.use(slots)
        logits = self._model.compute_logits(self._hidden[rows])
        if masked := self._config.model_config.masked_token_ids:
            logits = logits.index_fill(1, torch.tensor(masked, device="tpu"), -math.inf)
        return logits

    def _slot(self, request: Request) -> int:
        return self._adapters.slot_of(request.lora) if self._adapters else -1

    def start(self, step: Any) -> bool:
        """Starts the model on a `SchedulerOutput`, unless that has no tokens."""
        self._chunks = chunks = self._requests.chunks_of(step)
        if not chunks:
            return False
        if self._adapters:
            self._adapters.activate({chunk.request.lora for chunk in chunks} - {None})
        total = step.total_num_scheduled_tokens
        stage = smallest_that_holds(self._passes, total)
        inputs = stage.inputs
        inputs["query_starts"][:], inputs["lengths"][:] = total, 0
        for name in ("tokens", "positions", "slots"):
            inputs[name][total:] = 0
        for i, chunk in enumerate(chunks):
            request, rows = chunk.request, slice(chunk.row, chunk.row + chunk.size)
            inputs["tokens"][rows] = request.tokens[request.computed : chunk.end]
            inputs["positions"][rows] = range(request.computed, chunk.end)
            inputs["slots"][rows] = self._slot(request)
            inputs["query_starts"][i], inputs["lengths"][i] = chunk.row, chunk.end
            inputs["page_table"][i, : len(request.pages)] = request.pages
        stage.start()
        for chunk in chunks:
            self._score_prompt(chunk)
        if ending := [chunk for chunk in chunks if chunk.samples]:
            rows_of_last = [chunk.row + chunk.size - 1 for chunk in ending]
            self.sampler.project(rows_of_last, [self._slot(chunk.request) for chunk in ending])
        return True

    def _score_prompt(self, chunk: Chunk) -> None:
        request, options = chunk.request, chunk.request.options
        if options.prompt_logprobs is None or request.generated:
            return
        # A position's logits are for the token after it.
        first = max(request.computed, options.prompt_logprob_start or 0)
        positions = range(first, min(chunk.end, request.prompt_length - 1))
        for start in range(0, len(positions), self._most_rows):
            some = positions[start : start + self._most_rows]
            rows = [chunk.row + position - request.computed for position in some]
            self.sampler.project(rows, [self._slot(request)] * len(rows))
            request.prompt_logprobs.append(
                self.sampler.score([request.tokens[p + 1] for p in some])
            )

    def finish(self, grammar: Any) -> ModelRunnerOutput:
        """Samples for the step that was started, given its `GrammarOutput` or None."""
        chunks, self._chunks = self._chunks, []
        requests = [chunk.request for chunk in chunks if chunk.samples]
        others = [chunk.request for chunk in chunks if not chunk.samples]
        output = ModelRunnerOutput([request.id for request in requests + others])
        if requests:
            masks = {}
            if grammar is not None:
                names = grammar.structured_output_request_ids
                masks = dict(zip(names, grammar.grammar_bitmask, strict=True))
            tokens, table = self.sampler.sample(requests, masks)
            output.sampled_token_ids = tokens[:, None].tolist()
            output.logprobs = None if table is None else LogprobsLists(*_columns(table))
        for request, (token,) in zip(requests, output.sampled_token_ids, strict=True):
            request.tokens.append(token)
            if request.prompt_logprobs:
                parts = _columns(
                    np.concatenate(request.prompt_logprobs), request.options.prompt_logprobs
                )
                output.prompt_logprobs_dict[request.id] = LogprobsTensors(
                    *map(torch.from_numpy, parts)
                )
                request.prompt_logprobs = []
        output.sampled_token_ids += [[] for _ in others]
        return output
