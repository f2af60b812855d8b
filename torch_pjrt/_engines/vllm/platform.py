"""Tells vLLM about the device. It opens nothing, since only a worker may take the chip."""

import functools
import os
from typing import Any

import torch
from vllm.platforms.interface import Platform, PlatformEnum

from torch_pjrt._base.patching import assign
from torch_pjrt._engines.vllm import refusals
from torch_pjrt._platform import discovery

_PACKAGE = "torch_pjrt._engines.vllm"
_CPU_TOKENS, _CPU_REQUESTS = 256, 64


@functools.cache
def _shrink_batches_on_cpu() -> None:
    """There a larger step is no faster for each token, and each bucket lengthens the start."""
    from vllm.engine.arg_utils import EngineArgs

    def defaults(world_size: int) -> tuple[dict[Any, int], ...]:
        tokens, requests = original(world_size)
        if discovery.find_platform().name != "cpu":
            return tokens, requests
        return dict.fromkeys(tokens, _CPU_TOKENS), dict.fromkeys(requests, _CPU_REQUESTS)

    original = EngineArgs.get_batch_defaults
    assign(EngineArgs, "get_batch_defaults", staticmethod(defaults))


class TpuPlatform(Platform):
    # PlatformEnum.TPU would select the code that vLLM keeps for Google's plugins.
    _enum = PlatformEnum.OOT
    device_name = "tpu"
    device_type = "tpu"
    dispatch_key = "PrivateUse1"
    dist_backend = "tpu_dist"
    # The runner captures whole steps, so vLLM's own compiled helpers may stay plain functions.
    simple_compile_backend = "eager"

    @classmethod
    def pre_register_and_update(cls, parser: Any = None) -> None:
        from torch_pjrt._engines.vllm import quantization

        quantization.register()
        _shrink_batches_on_cpu()

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        from vllm.config import CompilationMode

        refusals.check_config(vllm_config)
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        if vllm_config.parallel_config.worker_cls == "auto":
            vllm_config.parallel_config.worker_cls = f"{_PACKAGE}.worker.TpuWorker"
        vllm_config.parallel_config.disable_custom_all_reduce = True
        # A step's tokens go back to the device from the host.
        vllm_config.scheduler_config.async_scheduling = False
        if torch.tpu.is_initialized():  # type: ignore[attr-defined]
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        refusals.check_request(params)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        refusals.check_attention(attn_selector_config)
        return f"{_PACKAGE}.attention.PagedBackend"

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return f"{_PACKAGE}.lora.LoraProducts"

    @classmethod
    def import_kernels(cls) -> None:
        """The wheel's own are for CUDA."""

    @classmethod
    def inference_mode(cls) -> torch.no_grad:
        return torch.no_grad()

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        """Every platform has each dtype that vLLM offers."""

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch.accelerator.set_device_index(device)

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        torch.manual_seed(seed)

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return cls.device_name

    @classmethod
    def get_current_memory_usage(cls, device: Any = None) -> float:
        return torch.accelerator.memory_allocated(device)
