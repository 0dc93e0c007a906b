"""Runs built-in and per-sample rewards in a pool of worker processes that can be killed."""

import inspect
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

from hybrid_grpo.config.inputs import RewardSettings
from hybrid_grpo.distributed import progress
from hybrid_grpo.plugins.loader import begin
from hybrid_grpo.records import Completion, Group, Prompt
from hybrid_grpo.rewards.base import (
    Failure,
    FailureKind,
    RewardError,
    RewardResult,
    outcome_of,
    pairs,
    place,
    raised,
    retried,
)

# A process that scores one completion at a time, and that can be killed with all its children.
#
# It is a new interpreter, because a fork of a rank would inherit its CUDA context, locks and sockets.


_SECONDS_TO_START = 600  # a plugin may import torch from a slow file system
_ROOT = str(Path(__file__).parents[2])
_SERVE = f"import sys; sys.path.insert(0, {_ROOT!r}); from {__name__} import serve; del sys.path[0]; serve()"
# Waits on a pipe that closes when the rank dies, however it dies, and then kills its own process group. A thread in
# the worker could not: a checker that is stuck in C code holds the GIL.
_GUARD = ["/bin/sh", "-c", "trap '' INT TERM USR1; read _; kill -s KILL 0"]
# These ask a run to finish its step and save, and SLURM sends them to every process of the job.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class PerSampleReward(Protocol):
    """A reward of one completion. It is pickled, and sent to each worker."""

    def check(self, prompts: Sequence[Prompt]) -> list[str]: ...

    def arguments(self, prompt: Prompt, completion: Completion) -> dict[str, Any]: ...

    def load(self) -> Callable[..., Any]:
        """In the worker, before any time limit: the function that takes the arguments."""


class Worker:
    def __init__(self, checkers: Mapping[str, PerSampleReward]) -> None:
        self._connection, theirs = Pipe()
        self._guard = subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _SERVE, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout may carry a command's JSON
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
                env={"OMP_NUM_THREADS": "1", **os.environ},
            )
        self._connection.send(checkers)
        self._ready = False

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def score(self, name: str, arguments: Mapping[str, Any], where: str, timeout: float) -> RewardResult:
        try:
            self._wait_until_ready()
            self._connection.send((name, arguments, where))
            return self._receive(timeout)
        except TimeoutError:
            kind: FailureKind = "timeouts"
            message = f"The reward {name} took over {timeout:g} s (--reward_timeout) on {where}."
        except (EOFError, ConnectionError):
            kind, message = "crashes", f"The process of the reward {name} {self._ending()} on {where}."
        self.close()
        return RewardResult(failure=Failure(kind, message))

    def kill(self) -> None:
        """Safe while another thread waits in score()."""
        if self._guard.returncode is None:  # until the guard is reaped, no other group can have its id
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
        self._process.kill()  # it may have left the group

    def close(self) -> None:
        self.kill()
        with self._connection, self._guard, self._process:  # leaving closes pipes and reaps
            pass

    def _wait_until_ready(self) -> None:
        if self._ready:
            return
        try:
            self._ready = self._receive(_SECONDS_TO_START)
        except (TimeoutError, EOFError, ConnectionError) as error:
            how = f"took over {_SECONDS_TO_START} s" if isinstance(error, TimeoutError) else self._ending()
            raise RewardError(
                f"A reward worker {how} while it started. Check what --external_plugins do on import, "
                "and that there is memory for --reward_workers copies of them."
            ) from error

    def _receive(self, timeout: float) -> Any:
        if not self._connection.poll(timeout):
            raise TimeoutError if self.is_alive else EOFError  # a dead worker's child can keep the pipe open
        reply = self._connection.recv()
        if isinstance(reply, RewardError):
            raise reply
        return reply

    def _ending(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(1)
            return f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return "closed its pipe"


def serve() -> None:
    """The worker's side."""
    connection = Connection(int(sys.argv.pop()))
    os.set_inheritable(connection.fileno(), False)
    _outlast_stop_signals()
    with suppress(EOFError, ConnectionError):
        checkers = connection.recv()
        try:
            functions = {name: checker.load() for name, checker in checkers.items()}
        except Exception as error:
            connection.send(RewardError(f"A reward worker could not start: {error}"))
            return
        connection.send(True)
        while True:
            name, arguments, where = connection.recv()
            connection.send(_reply(name, functions[name], arguments, where))


def _outlast_stop_signals() -> None:
    """Not with SIG_IGN, which a checker's children would inherit: it could no longer terminate() them."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))


def _reply(
    name: str, function: Callable[..., Any], arguments: Mapping[str, Any], where: str
) -> RewardResult | RewardError:
    try:
        result = function(**arguments)
        if inspect.isawaitable(result):
            result = begin(result)()
    except Exception as error:
        return RewardResult(failure=raised(name, where, error))
    try:
        return outcome_of(name, result, where)
    except RewardError as error:
        return error


_MOST_WORKERS = 4


class WorkerPool:
    """A thread waits on each worker, so the caller is free until it asks for the results."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._size = settings.reward_workers or _default_size()
        self._checkers: dict[str, PerSampleReward] = {}
        self._threads = ThreadPoolExecutor(self._size, "reward")
        self._workers: list[Worker] = []
        self._idle: SimpleQueue[int] = SimpleQueue()  # places in _workers

    def add(self, name: str, checker: PerSampleReward) -> "PooledReward":
        self._checkers[name] = checker
        return PooledReward(name, checker, self)

    def start(self) -> None:
        """Doesn't wait for the workers to be ready."""
        while self._checkers and len(self._workers) < self._size:
            self._workers.append(Worker(self._checkers))
            self._idle.put(len(self._workers) - 1)

    def submit(self, name: str, groups: Sequence[Group]) -> Iterable[RewardResult]:
        return self._threads.map(lambda pair: self._score(name, *pair), pairs(groups))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    def _score(self, name: str, prompt: Prompt, completion: Completion) -> RewardResult:
        attempt = partial(self._attempt, name, prompt, completion)
        return retried(attempt(), _has_raised, attempt, self._settings.reward_retries)

    def _attempt(self, name: str, prompt: Prompt, completion: Completion) -> RewardResult:
        index = self._idle.get()
        try:
            if not self._workers[index].is_alive:
                self._workers[index].close()
                self._workers[index] = Worker(self._checkers)
            arguments = self._checkers[name].arguments(prompt, completion)
            return self._workers[index].score(name, arguments, place(prompt), self._settings.reward_timeout)
        finally:
            self._idle.put(index)
            progress.advance()


@dataclass(frozen=True)
class PooledReward:
    name: str
    checker: PerSampleReward
    pool: WorkerPool
    in_workers = True

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        return self.checker.check(prompts)

    def load(self) -> None:
        self.pool.start()

    def submit(self, groups: Sequence[Group]) -> Iterable[RewardResult]:
        return self.pool.submit(self.name, groups)


def _has_raised(outcome: RewardResult) -> bool:
    return outcome.failure is not None and outcome.failure.kind == "errors"


def _default_size() -> int:
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(cores, _MOST_WORKERS))
