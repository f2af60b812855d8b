"""Tokens a second of vLLM, beside transformers' `generate` on the CPU and llama.cpp's server."""

import argparse
import contextlib
import functools
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import torch
import transformers

from benchmarks.serving import MODEL

TOKENS, BATCHES, ROUNDS = 128, (1, 16), 3
Prompts = list[list[int]]


def _is_up(url: str) -> bool:
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False


@contextlib.contextmanager
def _serving(command: list[Any], folder: Path) -> Iterator[Callable[[Prompts], None]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, log = f"http://127.0.0.1:{port}", folder / f"{port}.log"

    def complete(client: httpx.Client, prompt: list[int]) -> None:
        asked = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "ignore_eos": True}
        answer = client.post(f"{url}/v1/completions", json=asked).raise_for_status().json()
        assert answer["usage"]["completion_tokens"] == TOKENS

    def serve(prompts: Prompts) -> None:
        with ThreadPoolExecutor(len(prompts)) as pool:
            list(pool.map(functools.partial(complete, client), prompts))

    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    env = os.environ | {"TORCH_PJRT_CACHE_DIR": str(folder / "cache")}
    with (
        log.open("w") as file,
        httpx.Client(timeout=None) as client,
        subprocess.Popen(words, env=env, stdout=file, stderr=file) as process,
    ):
        try:
            began = time.perf_counter()
            while not _is_up(url):
                assert process.poll() is None, log.read_text()
                time.sleep(0.5)
            print(f"{Path(words[0]).name} is ready in {time.perf_counter() - began:.0f} s")
            yield serve
        finally:
            process.terminate()


def _generate(model: Any, prompts: Prompts) -> None:
    ids = torch.tensor(prompts)
    counts = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **counts)


def _compare(contenders: dict[str, Callable[[Prompts], None]]) -> None:
    """They take turns. Every prompt is new, so none is in a prefix cache."""
    draw = random.Random(0)
    for batch in BATCHES:
        speeds: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(ROUNDS):
            prompts = [draw.choices(range(1000, 40000), k=TOKENS) for _ in range(batch)]
            for name, run in contenders.items():
                began = time.perf_counter()
                run(prompts)
                speeds[name].append(batch * TOKENS / (time.perf_counter() - began))
        for name, each in speeds.items():
            print(f"{batch} at once, {name}: {statistics.median(each):.1f} tokens a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", choices=("bfloat16", "float32"), default="bfloat16")
    parser.add_argument(
        "--llama-server", type=Path, help="the program; it needs `pip install gguf`"
    )
    options = parser.parse_args()
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=options.dtype)
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        vllm = [Path(sys.executable).with_name("vllm"), "serve", MODEL, "--dtype", options.dtype]
        with _serving(vllm, folder):
            print("That was from an empty cache. It now starts again.")
        contenders = {"vLLM": stack.enter_context(_serving(vllm, folder))}
        contenders["generate on CPU eager"] = functools.partial(_generate, model)
        if options.llama_server:
            from benchmarks.serving import gguf_file

            file = folder / "model.gguf"
            gguf_file.write(model, transformers.AutoTokenizer.from_pretrained(MODEL), file)
            llama = [options.llama_server, "--model", file, "--parallel", max(BATCHES)]
            llama += ["--ctx-size", 4 * TOKENS * max(BATCHES), "--threads", os.cpu_count()]
            contenders["llama-server"] = stack.enter_context(_serving(llama, folder))
        _compare(contenders)


if __name__ == "__main__":
    main()
