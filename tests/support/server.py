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

    def wait_for(self, pattern, seconds=START_SECONDS):
        deadline = time.monotonic() + seconds
        while not (found := re.search(pattern, self.output)):
            assert self.process.is_alive() and time.monotonic() < deadline, self.output
            time.sleep(0.1)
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


@contextmanager
def serving(model, folder, tp=1, flags=(), **variables):
    words = ["rollout", "--model", model, "--port", 0, "--vllm_tensor_parallel_size", tp, *flags]
    command = Command.start(words, folder / "server.log", **variables)
    try:
        yield Server(command, model, int(command.wait_for(r"Serving at 127\.0\.0\.1:(\d+)")[1]))
    finally:
        command.end()


def _run(words, variables, log):
    os.environ.update(variables)
    with log.open("a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    raise SystemExit(main(words))
