"""A decoding step of vLLM: the host's part, and how it grows with the cache and the lengths."""

import contextlib
import os
import random
import statistics
import time
from collections.abc import Iterator
from multiprocessing import get_context
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.serving import MODEL

SHORT, LONG, STEPS, ROUNDS = 64, 2000, 8, 7
PAGES, LENGTH = 128, 2048
ENGINES = {
    "usual": (PAGES, LENGTH),
    "ten times the cache": (10 * PAGES, LENGTH),
    "ten times max_model_len": (3 * PAGES, 10 * LENGTH),
}
BATCHES = {
    "16 short": [SHORT] * 16,
    "15 short and 1 long": [SHORT] * 15 + [LONG],
    "1 short": [SHORT],
    "1 long": [LONG],
}


def _time_steps(engine: Any, lengths: list[int]) -> tuple[float, float]:
    """The median of a step's time, and of the engine thread's processor time in it."""
    import vllm

    options = vllm.SamplingParams(temperature=0, max_tokens=40, ignore_eos=True, detokenize=False)
    for i, length in enumerate(lengths):
        # The same prompts come in every round, so their pages are cached.
        prompt = random.Random(i + length).choices(range(1000, 40000), k=length)
        engine.add_request(str(i), {"prompt_token_ids": prompt}, options)
    while len(engine.step()) < len(lengths):
        pass
    times = []
    for _ in range(STEPS):
        began = time.perf_counter(), time.thread_time()
        engine.step()
        times.append((time.perf_counter() - began[0], time.thread_time() - began[1]))
    engine.abort_request(list(map(str, range(len(lengths)))))
    whole, host = map(statistics.median, zip(*times, strict=True))
    return whole, host


def _serve(pages: int, length: int, connection: Connection) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_LOGGING_LEVEL="ERROR")
    import vllm

    sizes = {"max_num_seqs": 16, "max_num_batched_tokens": 128, "max_model_len": length}
    longer = {"max_position_embeddings": 10 * LENGTH}
    llm = vllm.LLM(MODEL, num_gpu_blocks_override=pages, hf_overrides=longer, **sizes)
    while True:
        connection.send(_time_steps(llm.llm_engine, connection.recv()))


@contextlib.contextmanager
def _engine(pages: int, length: int) -> Iterator[Connection]:
    ours, theirs = get_context("spawn").Pipe()
    process = get_context("spawn").Process(target=_serve, args=(pages, length, theirs))
    process.start()
    theirs.close()
    try:
        ours.send([SHORT])
        ours.recv()
        yield ours
    finally:
        process.kill()


def main() -> None:
    cases = [(name, "16 short") for name in ENGINES] + [("usual", b) for b in list(BATCHES)[1:]]
    times: dict[tuple[str, str], list[tuple[float, float]]] = {case: [] for case in cases}
    with contextlib.ExitStack() as stack:
        engines = {name: stack.enter_context(_engine(*sizes)) for name, sizes in ENGINES.items()}
        for _ in range(ROUNDS):
            for name, batch in cases:
                engines[name].send(BATCHES[batch])
                times[name, batch].append(engines[name].recv())
    for (name, batch), each in times.items():
        whole, host = (1e3 * statistics.median(column) for column in zip(*each, strict=True))
        print(f"{batch}, {name}: {whole:.1f} ms a step, of which the host takes {host:.2f} ms")


if __name__ == "__main__":
    main()
