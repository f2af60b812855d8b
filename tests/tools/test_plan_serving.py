"""`torch-pjrt plan --serve`. Its host times are measured, so no test bounds a time."""

import json

import pytest

LAYERS, WIDTH, KEY_HEADS, HEAD = 2, 4096, 8, 128
TOKEN_BYTES = LAYERS * 2 * KEY_HEADS * HEAD * 2


@pytest.fixture
def model(tmp_path):
    config = {
        "model_type": "llama",
        "num_hidden_layers": LAYERS,
        "hidden_size": WIDTH,
        "intermediate_size": 4 * WIDTH,
        "num_attention_heads": 32,
        "num_key_value_heads": KEY_HEADS,
        "vocab_size": 1024,
        "max_position_embeddings": 65536,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


def test_each_target_gets_a_speed_a_capacity_and_a_price(shell, model):
    lengths = ["--input-tokens", 30000, "--output-tokens", 720, "--concurrency", 64]
    targets = ["--target", "v5e-1,v6e-1,h100-1", "--price", "v6e=3.6"]
    report = shell.report("plan", "--serve", model, *lengths, *targets)
    v6e, h100, v5e = report["targets"]
    assert [(plan["name"], plan["fits"]) for plan in (v6e, h100, v5e)] == [
        ("v6e-1", True),
        ("h100-1", True),
        ("v5e-1", False),
    ]
    matrices = LAYERS * WIDTH * (14 * WIDTH + 2 * KEY_HEADS * HEAD) + 2 * 1024 * WIDTH
    assert v6e["weight_bytes_per_rank"] == pytest.approx(2 * matrices, rel=1e-3)
    assert v6e["cache_tokens"] * TOKEN_BYTES == pytest.approx(27.5 * 2**30, rel=0.05)
    assert v6e["cache_requests"] == v6e["cache_tokens"] // 30720
    # A step reads the weights and every request's cache, at no more than 1.64 TB/s.
    assert v6e["decode_step_seconds"] > (2 * matrices + 64 * 30000 * TOKEN_BYTES) / 1.64e12
    assert v6e["tokens_per_second"] * v6e["request_seconds"] == pytest.approx(64 * 720)
    assert v6e["cost"]["per_million_tokens"] == pytest.approx(1000 / v6e["tokens_per_second"])
    assert h100["cost"]["per_million_tokens"] is None
    assert "Does not fit" in shell.output


@pytest.mark.slow
def test_a_search_grows_until_the_cache_fits(shell, model):
    options = ["--input-tokens", 60000, "--concurrency", 128, "--target", "v5e"]
    narrow = ["--quantization", "int8", "--kv-cache-dtype", "fp8"]
    (plan,) = shell.report("plan", "--serve", model, *options, *narrow)["targets"]
    assert (plan["name"], plan["ranks"], plan["fits"]) == ("v5e-4", 4, True)
    assert plan["weight_bytes_per_rank"] < 1.1 * LAYERS * WIDTH * 14.5 * WIDTH / 4


def test_bad_options_say_why(shell, model):
    assert "does not go with a script" in shell("plan", "--serve", model, "train.py", status=2)
    assert "got 1024, 256 and 0" in shell("plan", "--serve", model, "--concurrency", 0, status=2)
