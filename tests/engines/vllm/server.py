"""`vllm serve` on loopback."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai

from tests.distributed.launch import LOOPBACK, free_port


class Server:
    def __init__(self, model, log):
        self.model, self.log, self.port = model, log, free_port()
        self.url = f"http://{LOOPBACK}:{self.port}"
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)

    @contextlib.contextmanager
    def running(self, options="", **variables):
        command = [Path(sys.executable).with_name("vllm"), "serve", self.model, *options.split()]
        command += ["--host", LOOPBACK, "--port", str(self.port), "--master-addr", LOOPBACK]
        # The development mode has the endpoint that reaches the workers' counters.
        env = {
            "VLLM_SERVER_DEV_MODE": "1",
            "TORCH_PJRT_FALLBACK": "error",
            **os.environ,
            **variables,
        }
        with self.log.open("w") as log:
            process = subprocess.Popen(command, env=env, stdout=log, stderr=log, process_group=0)
        try:
            deadline = time.monotonic() + 900
            while not self._is_up():
                assert process.poll() is None and time.monotonic() < deadline, self.log.read_text()
                time.sleep(0.2)
            yield self
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{self.url}/health").is_success
        return False

    def counters(self):
        """Of the first rank. Its "programs" are those that were compiled or loaded."""
        answer = httpx.post(f"{self.url}/collective_rpc", json={"method": "counters"}, timeout=60)
        counters = answer.json()["results"][0]
        return counters | {"programs": counters["compiles"] + counters["cache_loads"]}

    def metric(self, name):
        text = httpx.get(f"{self.url}/metrics").text
        return sum(map(float, re.findall(rf"^vllm:{name}{{.*}} (\S+)$", text, re.M)))

    def complete(self, prompt, count, stream=False, model=None, **options):
        """Greedily unless the options say otherwise, and past any token that would end the text."""
        return self.client.completions.create(
            model=model or self.model,
            prompt=prompt,
            max_tokens=count,
            stream=stream,
            extra_body={"temperature": 0, "ignore_eos": True, "return_token_ids": True, **options},
        )

    def tokens(self, prompt, count, stream=False, **options):
        answer = self.complete(prompt, count, stream, **options)
        parts = answer if stream else [answer]
        return [token for part in parts for token in part.choices[0].token_ids]


def at_once(function, *lists, threads=16):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(function, *lists))
