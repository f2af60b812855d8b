"""`transformers serve` answers chat requests on the device, over loopback."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.conformance.job import QUICK_XLA_FLAGS

HOST = "127.0.0.1"
TOKENS = 5


class Server:
    def __init__(self, model, folder):
        self.model, self.cache, self.log = str(model), folder / "cache", folder / "log"
        with socket.socket() as probe:
            probe.bind((HOST, 0))
            self.port = probe.getsockname()[1]

    @contextlib.contextmanager
    def running(self, *options):
        command = [Path(sys.executable).with_name("transformers"), "serve", self.model, *options]
        settings = {
            "HF_HUB_OFFLINE": "1",
            "TORCH_PJRT_CACHE_DIR": str(self.cache),
            "TORCH_PJRT_FALLBACK": "error",
            "XLA_FLAGS": QUICK_XLA_FLAGS,  # Compiling is most of the test.
        }
        with self.log.open("w") as log:
            process = subprocess.Popen(
                [*command, "--host", HOST, "--port", str(self.port)],
                env=os.environ | settings,
                stdout=log,
                stderr=log,
            )
        try:
            deadline = time.monotonic() + 300
            while not self.is_up():
                assert process.poll() is None and time.monotonic() < deadline, self.log.read_text()
                time.sleep(0.2)
            yield self
        finally:
            process.terminate()
            try:
                process.wait(60)
            finally:
                process.kill()

    def request(self, method, path, body=None):
        with contextlib.closing(http.client.HTTPConnection(HOST, self.port, timeout=300)) as link:
            link.request(method, path, body, {"Content-Type": "application/json"})
            response = link.getresponse()
            assert response.status == 200, self.log.read_text()
            return response.read().decode()

    def is_up(self):
        with contextlib.suppress(ConnectionError):
            return bool(self.request("GET", "/health"))
        return False

    def chat(self, messages, **fields):
        body = {"model": self.model, "messages": messages, "max_tokens": TOKENS, "temperature": 0}
        return self.request("POST", "/v1/chat/completions", json.dumps(body | fields))

    def programs(self):
        return sum(path.is_file() for path in self.cache.rglob("*"))


def answer_on_cpu(folder, messages):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(messages, return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder)
    words = tokenizer.decode(model.generate(**prompt, max_new_tokens=TOKENS)[0, -TOKENS:]).split()
    assert len(set(words)) > 1
    return words


@pytest.mark.parametrize(
    "options",
    [
        "--device tpu",
        pytest.param("--compile", marks=pytest.mark.slow),
        pytest.param(
            "--device tpu --continuous-batching --cb-num-blocks 8", marks=pytest.mark.slow
        ),
    ],
)
def test_plain_and_streamed_answers_are_those_of_the_cpu(chat_model, tmp_path, options):
    first, second = ([{"role": "user", "content": text}] for text in ("w1 w2 w3", "w7 w8 w9"))
    with Server(chat_model, tmp_path).running(*options.split()) as server:
        idle = server.programs()
        plain = json.loads(server.chat(first))
        assert server.programs() > idle  # Only work on the device puts programs in its cache.
        events = server.chat(second, stream=True).splitlines()

    assert plain["choices"][0]["message"]["content"].split() == answer_on_cpu(chat_model, first)
    assert plain["usage"]["completion_tokens"] == TOKENS
    chunks = [json.loads(line[6:]) for line in events if line.startswith("data: {")]
    pieces = [choice["delta"].get("content") for chunk in chunks for choice in chunk["choices"]]
    pieces = list(filter(None, pieces))
    assert len(pieces) > 1
    assert "".join(pieces).split() == answer_on_cpu(chat_model, second)
