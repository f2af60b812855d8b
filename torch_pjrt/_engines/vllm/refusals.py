"""The features of vLLM that the plugin lacks, so that each is refused by name."""

from typing import Any

from vllm.exceptions import VLLMValidationError

CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")
QUANTIZATIONS = (
    "int8",
    "fp8",
    "fp8_per_tensor",
    "fp8_per_channel",
    "fp8_per_block",
    "compressed-tensors",
)
MOST_BIASES = 1024


def _refuse(features: dict[str, Any], error: type[Exception] = ValueError) -> None:
    if asked := [name for name, is_asked in features.items() if is_asked]:
        raise error(f"torch-pjrt's plugin for vLLM does not support {'; '.join(asked)}")


def _of_model(config: Any) -> dict[str, Any]:
    model = config.model_config
    return {
        f"the {model.runner_type} runner": model.runner_type != "generate",
        "encoder-decoder models": model.is_encoder_decoder,
        "images, audio or video (pass --language-model-only)": model.supports_multimodal_inputs,
        "state-space layers": model.is_hybrid or model.is_attention_free,
        "latent attention (set VLLM_MLA_DISABLE=1 for the plain form)": model.use_mla,
        "diffusion models": config.diffusion_config,
        f"{model.quantization} quantization (it has {', '.join(QUANTIZATIONS)})": (
            model.quantization not in (None, *QUANTIZATIONS)
        ),
        "quantized experts": model.is_moe and model.quantization,
        "LoRA for a model with experts": model.is_moe and config.lora_config,
        "--enable-prompt-embeds": model.enable_prompt_embeds,
        "--logits-processors": model.logits_processors,
        "--enable-sleep-mode": model.enable_sleep_mode,
        "--return-sampling-mask": model.return_sampling_mask,
        "--enable-trace-replay": model.enable_trace_replay,
    }


def check_config(config: Any) -> None:
    parallel, cache, offload = config.parallel_config, config.cache_config, config.offload_config
    executor = parallel.distributed_executor_backend
    _refuse(
        {
            **(_of_model(config) if config.model_config else {}),
            "speculative decoding": config.speculative_config,
            "pipeline parallelism": parallel.pipeline_parallel_size > 1,
            "data parallelism": parallel.data_parallel_size > 1,
            "expert parallelism": parallel.enable_expert_parallel,
            "context parallelism": parallel.decode_context_parallel_size > 1
            or parallel.prefill_context_parallel_size > 1,
            "--enable-dbo": parallel.enable_dbo,
            f"the {executor} executor": executor not in (None, "uni", "mp", "external_launcher"),
            f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype not in CACHE_DTYPES,
            "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
            "--prefix-match-unit": cache.prefix_match_unit,
            "--kv-sharing-fast-prefill": cache.kv_sharing_fast_prefill,
            "moving the cache off the device": config.kv_transfer_config
            or config.ec_transfer_config
            or cache.kv_offloading_size,
            "offloading weights": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "transferring weights": config.weight_transfer_config,
            "--enable-return-routed-experts": config.aux_output_config.enabled,
            "watermarks": config.watermark_config,
            "--profiler-config": config.profiler_config.profiler,
        }
    )


def check_attention(asked: Any) -> None:
    """For what only the layers themselves know."""
    _refuse(
        {
            f"{asked.attn_type} attention": asked.attn_type != "decoder",
            "attention that is not causal": asked.use_non_causal,
            "sparse attention": asked.use_sparse or asked.use_rswa,
            "a cache with a scale for each head": asked.use_per_head_quant_scales,
            "VLLM_BATCH_INVARIANT": asked.use_batch_invariant,
        }
    )


def check_request(options: Any) -> None:
    biases = len(options.logit_bias or ())
    _refuse(
        {
            "thinking_token_budget": options.thinking_token_budget is not None,
            "logprob_token_ids": options.logprob_token_ids,
            "prompt_logprob_token_ids": options.prompt_logprob_token_ids is not None,
            f"a logit_bias of over {MOST_BIASES} tokens, got {biases}": biases > MOST_BIASES,
        },
        VLLMValidationError,
    )
