"""A rank of vLLM: it loads the model, sizes the cache, compiles every bucket and then serves."""

import logging
import os
import time
from datetime import timedelta
from typing import Any

import torch
from tqdm import tqdm
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import get_model
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from torch_pjrt._base import _C
from torch_pjrt._device import _state
from torch_pjrt._engines.vllm import experts, narrow_weights, quantization
from torch_pjrt._engines.vllm.lora import Adapters
from torch_pjrt._engines.vllm.runner import Runner
from torch_pjrt._engines.vllm.stages import start_pending_work

log = logging.getLogger("torch_pjrt")

# The cache's size is part of each program, so a restart must choose the same one.
_GRANULE = 64 << 20
# On the CPU plugin the device's memory is the host's, which other programs need too.
_SHARE_OF_HOST = 1 / 8


def _programs() -> int:
    counters = _state.counters()
    return counters["compiles"] + counters["cache_loads"]


class TpuWorker(WorkerBase):
    _adapters: Adapters | None = None

    def init_device(self) -> None:
        parallel = self.parallel_config
        if parallel.world_size > 1:  # As torchrun would, so that each rank opens its own chip.
            place = {"RANK": self.rank, "LOCAL_RANK": self.local_rank}
            sizes = {
                "WORLD_SIZE": parallel.world_size,
                "LOCAL_WORLD_SIZE": parallel.local_world_size,
            }
            os.environ.update({name: str(value) for name, value in (place | sizes).items()})
        seconds = parallel.distributed_timeout_seconds
        distributed.init_distributed_environment(
            parallel.world_size,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            self.current_platform.dist_backend,
            None if seconds is None else timedelta(seconds=seconds),
        )
        distributed.ensure_model_parallel_initialized(parallel.tensor_parallel_size, 1)
        _state.init()
        self.device = torch.device("tpu", torch.accelerator.current_device_index())
        _C.use_exact_sizes(self.device.index)
        set_random_seed(self.model_config.seed)
        experts.register()
        narrow_weights.register()
        quantization.register()

    @torch.no_grad()
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        with set_current_vllm_config(self.vllm_config):
            self._model = get_model(vllm_config=self.vllm_config)
            if self.lora_config:
                self._adapters = Adapters(self.vllm_config, self._model, self.device)
            self._runner = Runner(self.vllm_config, self._model, self._adapters)

    def get_model(self) -> Any:
        return self._model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return {
            name: layer.get_kv_cache_config(self.vllm_config)
            for name, layer in self._runner.layers.items()
            if not layer.kv_sharing_target_layer_name
        }

    @torch.no_grad()
    def determine_available_memory(self) -> int:
        cache = self.cache_config
        if cache.kv_cache_memory_bytes is not None:
            return cache.kv_cache_memory_bytes
        total = torch.accelerator.get_memory_info()[1]
        is_host = _state.platform_name() == "cpu"
        if is_host:
            total //= self.parallel_config.local_world_size
        room = int(total * cache.resolved_gpu_memory_utilization)
        if is_host and cache.gpu_memory_utilization is None:
            layers = self.get_kv_cache_layer_configs().values()
            longest = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
            useful = min(longest * self.scheduler_config.max_num_seqs, int(total * _SHARE_OF_HOST))
            room -= torch.accelerator.memory_allocated()
            room = min(room, max(useful, longest) + 2 * _GRANULE)
        else:
            room -= self._peak_without_cache()
        return max(room, 0) // _GRANULE * _GRANULE

    def _peak_without_cache(self) -> int:
        """It runs the largest step, uncaptured so that only one layer is compiled."""
        runner = self._runner
        runner.allocate_cache(1)
        torch.accelerator.synchronize()
        torch.accelerator.reset_peak_memory_stats()
        for stage in (runner.new_pass(runner.token_sizes[-1], False), *runner.sampler.stages()):
            stage.start()
        torch.accelerator.synchronize()
        return torch.accelerator.max_memory_allocated()

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self._runner.allocate_cache(kv_cache_config.num_blocks)
        torch.accelerator.synchronize()

    @torch.no_grad()
    def compile_or_warm_up_model(self) -> CompilationTimes:
        began, runner, started = time.perf_counter(), self._runner, []
        # All are started before any is waited for, so that they compile side by side.
        with set_current_vllm_config(self.vllm_config):
            for stage in (*map(runner.add_bucket, runner.token_sizes), *runner.sampler.stages()):
                stage.start()
                started.append(start_pending_work())
        for event in tqdm(started, "Compiling buckets", disable=self.rank > 0):
            event.synchronize()
        self._programs = _programs()
        return CompilationTimes(language_model=time.perf_counter() - began, encoder=0.0)

    @torch.no_grad()
    def execute_model(self, scheduler_output: Any) -> Any:
        return None if self._runner.start(scheduler_output) else EMPTY_MODEL_RUNNER_OUTPUT

    @torch.no_grad()
    def sample_tokens(self, grammar_output: Any) -> Any:
        output = self._runner.finish(grammar_output)
        if (programs := _programs()) > self._programs:
            log.warning("torch-pjrt: a step waited for %d compiles", programs - self._programs)
            self._programs = programs
        return output

    def counters(self) -> dict[str, int]:
        """For `collective_rpc`."""
        return _state.counters() | {"allocated_bytes": torch.accelerator.memory_allocated()}

    def probe_forward(self) -> str | None:
        try:
            self._runner.probe()
        except RuntimeError as error:
            return repr(error)
        return None

    def reset_encoder_cache(self) -> None:
        """vLLM asks this of every worker, and this one has no encoder."""

    def _manager(self) -> Any:
        if self._adapters is None:
            raise RuntimeError("LoRA is not enabled; pass --enable-lora")
        return self._adapters

    @torch.no_grad()
    def add_lora(self, lora_request: Any) -> bool:
        with self._manager().changing() as manager:
            return manager.add_adapter(lora_request)

    @torch.no_grad()
    def pin_lora(self, lora_id: int) -> bool:
        with self._manager().changing() as manager:
            return manager.pin_adapter(lora_id)

    def remove_lora(self, lora_id: int) -> bool:
        return self._manager().manager.remove_adapter(lora_id)

    def list_loras(self) -> set[int]:
        return self._manager().manager.list_adapters()
