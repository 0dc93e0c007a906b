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
from queue import SimpleQueue
from typing import Any, Protocol

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.distributed import progress
from hybrid_grpo.distributed.background import PACKAGE_ROOT, start_guarded_group
from hybrid_grpo.plugins.loader import submit_awaitable
from hybrid_grpo.records import Completion, Group, Prompt
from hybrid_grpo.rewards.base import (
    Failure,
    FailureKind,
    RewardError,
    RewardResult,
    call_with_retries,
    describe_exception,
    describe_row,
    list_completions,
    to_reward_result,
)

_MAX_DEFAULT_WORKERS = 4
_SECONDS_TO_START = 600  # a plugin may import torch from a slow file system
_SERVE = f"import sys; sys.path.insert(0, {PACKAGE_ROOT!r}); from {__name__} import serve; del sys.path[0]; serve()"
# These ask a run to finish its step and save, and SLURM sends them to every process of the job.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class PerSampleReward(Protocol):
    """A reward that scores one completion at a time. It is pickled and sent to each worker."""

    def check(self, prompts: Sequence[Prompt]) -> list[str]: ...

    def arguments(self, prompt: Prompt, completion: Completion) -> dict[str, Any]: ...

    def load(self) -> Callable[..., Any]:
        """Return the function that takes `arguments`. Called in the worker, before any time limit applies."""


class Worker:
    """A process that scores one completion at a time, and that can be killed together with its children.

    It is a new interpreter, because a fork of a rank would inherit the rank's CUDA context, locks and sockets.
    """

    def __init__(self, rewards: Mapping[str, PerSampleReward]) -> None:
        self._connection, theirs = Pipe()
        self._guard = start_guarded_group()  # not a thread in the worker: a reward stuck in C code holds the GIL
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-c", _SERVE, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=2,  # stdout may carry a command's JSON
                pass_fds=[theirs.fileno()],
                process_group=self._guard.pid,
                env={"OMP_NUM_THREADS": "1", **os.environ},
            )
        self._connection.send(rewards)
        self._ready = False

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def score(self, name: str, arguments: Mapping[str, Any], where: str, timeout: float) -> RewardResult:
        """Score one completion. After a timeout or a crash, close the worker and return the failure."""
        try:
            self._wait_until_ready()
            self._connection.send((name, arguments, where))
            return self._receive(timeout)
        except TimeoutError:
            kind: FailureKind = "timeouts"
            message = f"The reward {name} took over {timeout:g} s (--reward_timeout) on {where}."
        except (EOFError, ConnectionError):
            kind, message = "crashes", f"The process of the reward {name} {self._describe_exit()} on {where}."
        self.close()
        return RewardResult(failure=Failure(kind, message))

    def kill(self) -> None:
        """Kill the worker and its children. Safe while another thread waits in `score`."""
        if self._guard.returncode is None:  # until the guard is reaped, no other group can have its id
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
        self._process.kill()  # the worker may have left the group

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
            how = f"took over {_SECONDS_TO_START} s" if isinstance(error, TimeoutError) else self._describe_exit()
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

    def _describe_exit(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(1)
            return f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return "closed its pipe"


def serve() -> None:
    """Run the worker process: load the rewards, then answer requests until the pipe closes."""
    connection = Connection(int(sys.argv.pop()))
    os.set_inheritable(connection.fileno(), False)
    _ignore_stop_signals()
    with suppress(EOFError, ConnectionError):
        rewards = connection.recv()
        try:
            functions = {name: reward.load() for name, reward in rewards.items()}
        except Exception as error:
            connection.send(RewardError(f"A reward worker could not start: {error}"))
            return
        connection.send(True)
        while True:
            name, arguments, where = connection.recv()
            connection.send(_call_reward(name, functions[name], arguments, where))


def _ignore_stop_signals() -> None:
    """Ignore the stop signals with a handler. A reward's children would inherit SIG_IGN, and ignore terminate()."""
    for number in _STOP_SIGNALS:
        signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=partial(signal.signal, number, signal.SIG_DFL))


def _call_reward(
    name: str, function: Callable[..., Any], arguments: Mapping[str, Any], where: str
) -> RewardResult | RewardError:
    try:
        result = function(**arguments)
        if inspect.isawaitable(result):
            result = submit_awaitable(result)()
    except Exception as error:
        return RewardResult(failure=describe_exception(name, where, error))
    try:
        return to_reward_result(name, result, where)
    except RewardError as error:
        return error


class WorkerPool:
    """Scores completions in worker processes. A thread waits on each worker, so `submit` does not block."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._size = settings.reward_workers or _default_size()
        self._rewards: dict[str, PerSampleReward] = {}
        self._threads = ThreadPoolExecutor(self._size, "reward")
        self._workers: list[Worker] = []
        self._idle: SimpleQueue[int] = SimpleQueue()  # indices into _workers

    def add(self, name: str, checker: PerSampleReward) -> "PooledReward":
        """Register a reward, and return the object that scores it in this pool. Call before `start`."""
        self._rewards[name] = checker
        return PooledReward(name, checker, self)

    def start(self) -> None:
        """Start the workers, without waiting until they are ready."""
        while self._rewards and len(self._workers) < self._size:
            self._workers.append(Worker(self._rewards))
            self._idle.put(len(self._workers) - 1)

    def submit(self, name: str, groups: Sequence[Group]) -> Iterable[RewardResult]:
        return self._threads.map(lambda pair: self._score(name, *pair), list_completions(groups))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    def _score(self, name: str, prompt: Prompt, completion: Completion) -> RewardResult:
        attempt = partial(self._attempt, name, prompt, completion)
        return call_with_retries(attempt(), _has_raised, attempt, self._settings.reward_retries)

    def _attempt(self, name: str, prompt: Prompt, completion: Completion) -> RewardResult:
        index = self._idle.get()
        try:
            if not self._workers[index].is_alive:
                self._workers[index].close()
                self._workers[index] = Worker(self._rewards)
            arguments = self._rewards[name].arguments(prompt, completion)
            return self._workers[index].score(name, arguments, describe_row(prompt), self._settings.reward_timeout)
        finally:
            self._idle.put(index)
            progress.advance()


@dataclass(frozen=True)
class PooledReward:
    """A per-sample reward that runs in a WorkerPool."""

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
    return max(1, min(cores, _MAX_DEFAULT_WORKERS))
