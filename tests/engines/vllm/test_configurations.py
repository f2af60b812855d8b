"""Narrow weights and caches, and what the plugin refuses. These use vLLM's `LLM` class."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.engines.vllm import models
from tests.support import run_for_json, run_python

pytestmark = pytest.mark.slow

PROMPT = models.prompts(1, 1, shared=60)[0]
SCORE = """
    import json, sys, vllm

    model, options, prompt = map(json.loads, sys.argv[1:])
    llm = vllm.LLM(model, max_num_seqs=1, max_num_batched_tokens=16, **options)
    asked = vllm.SamplingParams(max_tokens=1, prompt_logprobs=0)
    rows = llm.generate({"prompt_token_ids": prompt}, asked)[0].prompt_logprobs[1:]
    sizes = llm.apply_model(lambda m: [w.itemsize for w in m.parameters() if w.numel() > 4000])
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    cache = [layer.kv_cache.element_size() for layer in layers if hasattr(layer, "kv_cache")]
    print(json.dumps([[row[t].logprob for row, t in zip(rows, prompt[1:])], sizes[0], cache]))
"""
IN_PROCESS = {"VLLM_ENABLE_V1_MULTIPROCESSING": 0, "TORCH_PJRT_FALLBACK": "error"}


def scores(folder, **options):
    """The prompt's logprobs, and the bytes of an element of each matrix and of each cache."""
    found, *sizes = run_for_json(SCORE, *map(json.dumps, (folder, options, PROMPT)), env=IN_PROCESS)
    return torch.tensor(found), *sizes


def error(found, model):
    with torch.no_grad():
        logprobs = model(torch.tensor([PROMPT])).logits[0, :-1].log_softmax(1)
    return (found - logprobs[range(len(found)), PROMPT[1:]]).abs().mean()


@pytest.mark.parametrize(
    ("options", "matrices", "cache", "most"),
    [
        ({"quantization": "int8"}, 8, 2, 0.06),
        ({"quantization": "fp8_per_tensor"}, 8, 2, 0.25),
        ({"quantization": "fp8_per_channel"}, 8, 2, 0.25),
        ({"quantization": "fp8_per_block"}, 8, 2, 0.25),
        ({"kv_cache_dtype": "fp8_e5m2"}, 0, 1, 0.5),  # It has one bit less.
        ({"kv_cache_dtype": "fp8", "enforce_eager": True}, 0, 1, 0.25),
    ],
    ids=str,
)
def test_rounding_as_it_loads(tmp_path, options, matrices, cache, most):
    folder = models.save(tmp_path, "llama")
    found, sizes, caches = scores(folder, dtype="bfloat16", **options)
    assert (sizes.count(1), caches) == (matrices, [cache] * 2)
    assert error(found, models.on_cpu(folder)) < most


def test_plain_latent_attention_with_grouped_routing(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_MLA_DISABLE", "1")
    latent = dict(q_lora_rank=16, kv_lora_rank=16, qk_nope_head_dim=16, qk_rope_head_dim=16)
    routing = dict(n_routed_experts=8, n_group=4, topk_group=2, num_experts_per_tok=2)
    sizes = dict(v_head_dim=16, num_key_value_heads=4, moe_intermediate_size=32)
    routing.update(first_k_dense_replace=1, scoring_func="sigmoid", topk_method="noaux_tc")
    folder = models.save(tmp_path, "deepseek_v3", **latent, **routing, **sizes)
    assert error(scores(folder, dtype="float32")[0], models.on_cpu(folder)) < 1e-3


def compressed(kind, strategy):
    weights = {"num_bits": 8, "type": kind, "strategy": strategy, "symmetric": True}
    inputs = weights | {"strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{kind}-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


BLOCKS = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


@pytest.mark.parametrize(
    ("config", "dtype", "block"),
    [
        (compressed("int", "channel"), torch.int8, (1, None)),
        (compressed("int", "tensor"), torch.int8, (None, None)),
        (compressed("float", "channel"), torch.float8_e4m3fn, (1, None)),
        (BLOCKS, torch.float8_e4m3fn, (32, 32)),
    ],
    ids=["int8 by row", "int8 by tensor", "float8 by row", "float8 by block"],
)
def test_a_checkpoint_with_narrow_weights(tmp_path, config, dtype, block):
    folder = models.save(tmp_path, "llama")
    reference, weights = models.on_cpu(folder), load_file(tmp_path / "model.safetensors")
    for name, wide in reference.named_parameters():
        if name.endswith("_proj.weight"):
            rows, columns = (size or whole for size, whole in zip(block, wide.shape, strict=True))
            blocks = wide.detach().view(-1, rows, wide.size(1) // columns, columns)
            scale = blocks.abs().amax((1, 3), keepdim=True) / 127
            narrow = (blocks / scale).round().to(dtype)
            blocks.copy_(narrow.float() * scale)
            weights[name] = narrow.view(wide.shape)
            scale = scale[:, 0, :, 0] if block[0] else scale.flatten()
            weights[name + ("_scale_inv" if config is BLOCKS else "_scale")] = scale.contiguous()
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": config}))
    found, sizes, _ = scores(folder, dtype="bfloat16")
    assert sizes.count(1) == 8
    assert error(found, reference) < 0.05


def test_missing_features_are_refused_by_name(tmp_path):
    code = """
        import json, sys
        from vllm import EngineArgs

        def refusal(options):
            try:
                EngineArgs(sys.argv[1], **options).create_engine_config()
            except ValueError as error:
                return str(error)

        print(json.dumps([refusal(options) for options in json.loads(sys.argv[2])]))
    """
    cases = {
        "speculative decoding": {
            "speculative_config": {"method": "ngram", "num_speculative_tokens": 2}
        },
        "pipeline parallelism": {"pipeline_parallel_size": 2},
        "the pooling runner": {"runner": "pooling"},
        "--enable-prompt-embeds": {"enable_prompt_embeds": True},
        "offloading weights": {"cpu_offload_gb": 1},
    }
    found = run_for_json(code, models.save(tmp_path, "llama"), json.dumps([*cases.values(), {}]))
    assert found.pop() is None
    for name, message in zip(cases, found, strict=True):
        assert f"does not support {name}" in message


def test_another_release_is_refused(tmp_path):
    (tmp_path / "vllm-0.35.0.dist-info").mkdir()
    (tmp_path / "vllm-0.35.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.35.0\n")
    code = """
        import sys, pytest

        sys.path.insert(0, sys.argv[1])
        with pytest.raises(RuntimeError, match="supports vLLM 0.36.0, but 0.35.0 is installed"):
            from vllm.platforms import current_platform
    """
    run_python(code, tmp_path)


def test_the_plugin_is_inactive_where_the_device_is_not_registered():
    code = "from vllm.platforms import current_platform as p; print(p.is_out_of_tree())"
    assert run_python(code, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": 0}).stdout.endswith("False\n")
