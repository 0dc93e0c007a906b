"""Real `hybrid-grpo rollout` processes on loopback. A start takes seconds, so tests share them.

def test_x(servers):
    server = servers(tp=1)
    train(server.model, folder, **server.flags)
"""

import os
import re
import signal
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from hybrid_grpo.cli.main import main
from tests.support.ranks import SERVER

START_SECONDS = 400


@dataclass(frozen=True)
class Command:
    """`hybrid-grpo`, running in the background."""

    process: BaseProcess
    log: Path

    @classmethod
    def start(cls, words, log, **variables):
        log.touch()
        process = SERVER.Process(target=_run, args=([str(word) for word in words], dict(os.environ) | variables, log))
        process.start()
        return cls(process, log)

    @property
    def output(self):
        return self.log.read_text()

    def wait_for(self, pattern):
        until(lambda: re.search(pattern, self.output) or not self.process.is_alive())
        found = re.search(pattern, self.output)
        assert found, self.output
        return found

    def family(self):
        with suppress(psutil.NoSuchProcess):
            if self.process.is_alive():
                return [first := psutil.Process(self.process.pid), *first.children(recursive=True)]
        return []

    def signal_all(self, number):
        for member in self.family():
            with suppress(psutil.NoSuchProcess):
                member.send_signal(number)

    def end(self):
        self.signal_all(signal.SIGKILL)
        self.process.join()


@dataclass(frozen=True)
class Server:
    command: Command
    model: Path
    port: int

    @property
    def flags(self):
        """For `train`."""
        return {"use_vllm": True, "vllm_mode": "server", "vllm_server_port": self.port}

    def ask(self, path, body=None, method="POST", **headers):
        import httpx  # the GPU check collects this file, and does without it

        return httpx.request(
            method, f"http://127.0.0.1:{self.port}{path}", json=body, headers=headers, trust_env=False, timeout=60
        )

    def completes(self, **headers):
        """The status of a request to vLLM's own route."""
        return self.ask("/v1/completions", {"prompt": [1, 2], "max_tokens": 1}, **headers).status_code


@contextmanager
def serving(model, folder, tp=1, port=0, flags=(), **variables):
    words = ["rollout", "--model", model, "--port", port, "--vllm_tensor_parallel_size", tp, *flags]
    command = Command.start(words, folder / "server.log", **variables)
    try:
        yield Server(command, model, int(command.wait_for(r"Serving at 127\.0\.0\.1:(\d+)")[1]))
    finally:
        command.end()


def runs(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def until(condition, seconds=START_SECONDS):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return found


def _run(words, variables, log):
    os.environ.update(variables)
    with log.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    raise SystemExit(main(words))
