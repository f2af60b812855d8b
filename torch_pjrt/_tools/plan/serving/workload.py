"""What is to be served. It is plain data, so that the command can pass it to a dry run."""

from dataclasses import dataclass

# vLLM's defaults for a server.
STEP_TOKENS = 2048
PAGE_SIZE = 64


@dataclass(frozen=True)
class Workload:
    model: str
    input_tokens: int
    output_tokens: int
    concurrency: int
    quantization: str | None
    kv_cache_dtype: str


@dataclass(frozen=True)
class Steps:
    """Of one device of a target."""

    decode_seconds: list[float]  # Low, likely and high, with a token for every request.
    prefill_seconds: list[float]  # The same for one chunk of one prompt.
    weight_bytes: int
    peak_bytes: int  # Without the cache.
    token_bytes: int  # In the cache.
