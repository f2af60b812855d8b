"""The jobs, each with its shapes, its recomputation and what was measured.

The sources are AI-Hypercomputer/tpu-recipes at c8cfe2f, AI-Hypercomputer/maxtext at e591f30,
jax-ml/jax-llm-examples at 8b4b246, and benchmarks/ of pytorch/torchtitan.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int
    inner: int
    shared: int = 0
    dense_layers: int = 0
    capacity: float | None = None  # None if no token is dropped.


@dataclass(frozen=True)
class Model:
    width: int
    inner: int
    layers: int
    heads: int
    kv_heads: int
    head: int
    vocabulary: int
    experts: Experts | None = None
    latent: tuple[int, int] | None = None  # The ranks of DeepSeek's queries, or 0, and keys.
    window: int = 0  # Of five layers in six.

    def training_flops(self, length: int) -> float:
        """For a token of a dense model, as MaxText counted when it published FLOP/s."""
        attention = self.width * self.head * 2 * (self.heads + self.kv_heads)
        weights = (
            self.layers * (attention + 3 * self.width * self.inner) + self.width * self.vocabulary
        )
        return 6 * weights + 12 * self.layers * self.heads * self.head * length


@dataclass(frozen=True)
class Job:
    label: str
    stack: str
    target: str
    model: Model
    batch: int  # Sequences for each group of `tensor_parallel` ranks.
    length: int
    seconds: float
    # Which results a layer keeps for the backward pass, of the names in layers.py. The rest are
    # computed again. Offloading to the host counts as keeping.
    kept: str = ""
    tensor_parallel: int = 1
    expert_parallel: int = 1
    is_compiled: bool = False
    decodes: str = ""  # The dtype of the weights and the cache, if it decodes and does not train.
    peak_gib: float | None = None


LLAMA_8B = Model(4096, 14336, 32, 32, 8, 128, 128256)
LLAMA_70B = Model(8192, 28672, 80, 64, 8, 128, 128256)
LLAMA_405B = Model(16384, 53248, 126, 128, 8, 128, 128256)
GEMMA_12B = Model(3840, 15360, 48, 16, 8, 256, 262144, window=1024)
MIXTRAL = Model(4096, 0, 32, 32, 8, 128, 32000, Experts(8, 2, 14336, capacity=1.25))
QWEN_235B = Model(4096, 0, 94, 64, 4, 128, 151936, Experts(128, 8, 1536))
DEEPSEEK_V3 = Model(
    7168, 18432, 61, 128, 128, 128, 129280, Experts(256, 8, 2048, 1, 3), (1536, 512)
)
DEEPSEEK_16B = Model(2048, 10944, 27, 16, 16, 128, 102400, Experts(64, 6, 1408, 2, 1), (0, 512))
DENSE_16B = Model(4096, 28672, 32, 64, 64, 128, 32000)
DENSE_22B = Model(6144, 24576, 48, 24, 24, 128, 32000)
DENSE_32B = Model(8192, 28672, 32, 64, 64, 128, 32000)

_PROJECTIONS = "query key value out"
_ALL_PRODUCTS = f"{_PROJECTIONS} gate up down"
_SELECTIVE = "query value attention gate down"  # torchtitan keeps every other product.


def _by_flops(label: str, target: str, model: Model, batch: int, teraflops: float) -> Job:
    seconds = model.training_flops(2048) * batch * 2048 / (teraflops * 1e12)
    return Job(label, "MaxText", target, model, batch, 2048, seconds)


def _titan(label: str, gpus: int, tokens_a_second: float, peak_gib: float) -> Job:
    job = Job(
        label, "torchtitan", f"h100_500w-{gpus}", LLAMA_8B, 2, 8192, 2 * 8192 / tokens_a_second
    )
    return replace(job, kept=_SELECTIVE, is_compiled="compiled" in label, peak_gib=peak_gib)


def _decoding(batch: int, ranks: int, steps_a_second: float) -> Job:
    label = f"Llama 3.1 70B decoding, int8, batch {batch}, TP {ranks}"
    job = Job(label, "JAX", "v5e-16", LLAMA_70B, batch * ranks // 16, 2048, 1 / steps_a_second)
    return replace(job, tensor_parallel=ranks, decodes="int8")


def _vllm(batch: int, seconds: float) -> Job:
    """A request's context is 1,500 tokens on average."""
    job = Job(
        f"Llama 3.3 70B decoding, batch {batch}", "vLLM", "v6e-8", LLAMA_70B, batch, 1500, seconds
    )
    return replace(job, tensor_parallel=8, decodes="bfloat16")


JOBS = {
    "llama-8b": Job("Llama 3.1 8B", "MaxText", "v6e-8", LLAMA_8B, 3, 8192, 3.443, _PROJECTIONS),
    "llama-8b-pod": Job(
        "Llama 3.1 8B", "MaxText", "v6e-256", LLAMA_8B, 4, 8192, 4.546, _PROJECTIONS
    ),
    "gemma": Job("Gemma 3 12B", "MaxText", "v6e-256", GEMMA_12B, 1, 32768, 7.318),
    "mixtral": Job("Mixtral 8x7B", "MaxText", "v6e-256", MIXTRAL, 12, 4096, 13.484, _PROJECTIONS),
    "llama-405b": Job(
        "Llama 3.1 405B", "MaxText", "v5p-1024", LLAMA_405B, 2, 8192, 131.474, "attention down"
    ),
    "deepseek-16b": Job("DeepSeek V2 16B", "MaxText", "v5p-8", DEEPSEEK_16B, 24, 2048, 5.667),
    "deepseek-v3": Job("DeepSeek V3", "MaxText", "tpu7x-256", DEEPSEEK_V3, 8, 4096, 27.02),
    "qwen": Job("Qwen3 235B-A22B", "MaxText", "tpu7x-512", QWEN_235B, 16, 4096, 30.87),
    "dense-16b": _by_flops("Dense 16B", "v5e-256", DENSE_16B, 6, 120),
    "dense-22b": _by_flops("Dense 22B", "v4-128", DENSE_22B, 13, 156),
    "dense-32b": replace(
        _by_flops("Dense 32B, TP 4", "v5p-128", DENSE_32B, 6, 328),
        batch=24,
        tensor_parallel=4,
        kept=_ALL_PRODUCTS,
    ),
    "decode-8": _decoding(8, 16, 159),
    "decode-32": _decoding(32, 16, 108),
    "decode-128": _decoding(128, 16, 39.3),
    "decode-8-tp8": _decoding(8, 8, 84.4),
    "decode-32-tp8": _decoding(32, 8, 74.5),
    "decode-128-tp8": _decoding(128, 8, 50.2),
    "vllm-64": _vllm(64, 23.11e-3),
    "vllm-128": _vllm(128, 30.73e-3),
    "titan-eager": _titan("Llama 3.1 8B, eager", 8, 5762, 82.4),
    "titan": _titan("Llama 3.1 8B, compiled", 8, 6667, 77.0),
    "titan-128-eager": _titan("Llama 3.1 8B, eager", 128, 5605, 67.0),
    "titan-128": _titan("Llama 3.1 8B, compiled", 128, 6514, 62.0),
    "titan-tp": Job(
        "Llama 3.1 8B, TP 8",
        "torchtitan",
        "h100_500w-64",
        LLAMA_8B,
        12,
        8192,
        12 * 1024 / 4378,
        _SELECTIVE,
        8,
    ),
    "titan-70b": Job(
        "Llama 3.1 70B, TP 8",
        "torchtitan",
        "h100_500w-256",
        LLAMA_70B,
        16,
        8192,
        16 * 1024 / 597,
        "",
        8,
    ),
    # The model was not changed after these were first planned.
    "llama-70b": Job(
        "Llama 3.1 70B", "MaxText", "v6e-64", LLAMA_70B, 2, 8192, 18.688, "query key value"
    ),
    "llama-2": Job(
        "Llama 2 70B",
        "MaxText",
        "v6e-256",
        replace(LLAMA_70B, vocabulary=32000),
        2,
        4096,
        9.052,
        "query key value",
    ),
    "mistral": Job(
        "Mistral 7B",
        "MaxText",
        "v6e-8",
        replace(LLAMA_8B, vocabulary=32000),
        6,
        8192,
        6.320,
        _PROJECTIONS,
    ),
    "llama-70b-7x": Job(
        "Llama 3.1 70B",
        "MaxText",
        "tpu7x-128",
        LLAMA_70B,
        2,
        8192,
        12.20,
        "query key value attention",
    ),
    "llama-405b-7x": Job(
        "Llama 3.1 405B", "MaxText", "tpu7x-512", LLAMA_405B, 3, 8192, 98.34, "key value down"
    ),
}
# Nobody has published these, so they only compare `step_seconds` with `tuned_seconds`.
VARIANTS = {
    "mixtral-ep": replace(JOBS["mixtral"], label="Mixtral 8x7B, EP 8", expert_parallel=8),
}
