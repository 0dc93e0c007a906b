"""A reward worker: the process that runs per-sample rewards, and the rank's handle on it."""

import inspect
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any, Protocol

import psutil

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.distributed.background import PACKAGE_ROOT, start_guarded_group
from hybrid_grpo.errors import collect_notices
from hybrid_grpo.plugins.loader import event_loop, submit_awaitable
from hybrid_grpo.records import Completion, Prompt
from hybrid_grpo.rewards.base import (
    Failure,
    FailureKind,
    RewardError,
    RewardResult,
    describe_exception,
    to_reward_result,
)

_POLL_SECONDS = 0.2  # between two checks that a busy worker is alive and within its memory
_SECONDS_TO_START = 600  # a plugin may import torch from a slow file system
_SERVE = f"import sys; sys.path.insert(0, {PACKAGE_ROOT!r}); from {__name__} import serve; del sys.path[0]; serve()"
# These ask a run to finish its step and save, and SLURM sends them to every process of the job.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class PerSampleReward(Protocol):
    """A reward that scores one completion at a time. It is pickled and sent to each worker."""

    @property
    def is_async(self) -> bool: ...

    def check(self, prompts: Sequence[Prompt]) -> list[str]: ...

    def arguments(self, prompt: Prompt, completion: Completion) -> dict[str, Any]: ...

    def load(self) -> Callable[..., Any]:
        """Return the function that takes `arguments`. Called in the worker, before any time limit applies."""


class Worker:
    """A process that scores up to `slots` completions at a time, and that can be killed together with its children.

    It is a new interpreter, because a fork of a rank would inherit the rank's CUDA context, locks and sockets.
    Each slot has its own pipe, so that `slots` threads can call `score` at once.
    """

    def __init__(self, rewards: Mapping[str, PerSampleReward], settings: RewardSettings, slots: int = 1) -> None:
        self._settings = settings
        self._connections, theirs = zip(*(Pipe() for _ in range(slots)), strict=True)
        descriptors = [connection.fileno() for connection in theirs]
        self._guard = start_guarded_group()  # not a thread in the worker: a reward stuck in C code holds the GIL
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", _SERVE, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=2,  # stdout may carry a command's JSON
            pass_fds=descriptors,
            process_group=self._guard.pid,
            env={"OMP_NUM_THREADS": "1", **os.environ},
        )
        for connection in theirs:
            connection.close()
        self._connections[0].send(rewards)
        self._free: SimpleQueue[Connection] = SimpleQueue()
        for connection in self._connections:
            self._free.put(connection)
        self._starting = Lock()
        self._start_error: RewardError | None = None
        self._bytes_at_start: int | None = None  # None until the worker is ready
        self._measured_at = 0.0
        self._is_over_memory = self._has_failed = False

    def is_usable(self) -> bool:
        """Return False after a timeout or a crash, and once earlier calls have left too much memory in use."""
        return not (self._has_failed or self._process.poll() is not None or self._exceeds_memory())

    def score(self, name: str, arguments: Mapping[str, Any], where: str) -> RewardResult:
        """Score one completion. After a timeout or a crash, the caller must close the worker."""
        self._wait_until_ready()
        connection, timeout = self._free.get(), self._settings.reward_timeout
        try:
            connection.send((name, arguments, where))
            result = self._receive(connection, timeout)
        except TimeoutError:
            kind: FailureKind = "timeouts"
            message = f"The reward {name} took over {timeout:g} s (--reward_timeout) on {where}."
        except (EOFError, ConnectionError):
            kind, message = "crashes", f"The process of the reward {name} {self._describe_exit()} on {where}."
        else:
            self._free.put(connection)  # not after a timeout, when the late reply would pass for the next one
            if isinstance(result, RewardError):
                raise result
            return result
        self._has_failed = True
        return RewardResult(failure=Failure(kind, message))

    def kill(self) -> None:
        """Kill the worker and its children. Safe while another thread waits in `score`."""
        if self._guard.returncode is None:  # until the guard is reaped, no other group can have its id
            with suppress(ProcessLookupError):
                os.killpg(self._guard.pid, signal.SIGKILL)
        self._process.kill()  # the worker may have left the group

    def close(self) -> None:
        self.kill()
        with self._guard, self._process:  # leaving closes their pipes and reaps them
            for connection in self._connections:
                connection.close()

    def _wait_until_ready(self) -> None:
        with self._starting:
            if self._bytes_at_start is None and self._start_error is None:
                try:
                    self._start_error = self._receive(self._connections[0], _SECONDS_TO_START)
                except (TimeoutError, EOFError, ConnectionError) as error:
                    how = (
                        f"took over {_SECONDS_TO_START} s" if isinstance(error, TimeoutError) else self._describe_exit()
                    )
                    self._start_error = RewardError(
                        f"A reward worker {how} while it started. Check what --external_plugins do on import, "
                        "and that there is memory for --reward_workers copies of them."
                    )
                self._bytes_at_start = _memory_of_group(self._guard.pid)
        if self._start_error:
            raise self._start_error

    def _receive(self, connection: Connection, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        while not connection.poll(min(_POLL_SECONDS, timeout)):
            if self._exceeds_memory():
                self.kill()
            # A dead worker's child can keep the pipe open.
            if self._process.poll() is not None and not connection.poll():
                raise EOFError
            if time.monotonic() >= deadline and not self._is_over_memory:
                raise TimeoutError
        return connection.recv()

    def _exceeds_memory(self) -> bool:
        """Return whether the worker and its children have grown by more than --reward_memory_gb.

        The memory is measured, because an rlimit counts address space, of which CUDA and the JVM reserve far more
        than they use, and applies to each child by itself.
        """
        limit, now = self._settings.reward_memory_gb * 2**30, time.monotonic()
        if limit and self._bytes_at_start is not None and now - self._measured_at >= _POLL_SECONDS:
            self._measured_at = now
            self._is_over_memory |= _memory_of_group(self._guard.pid) - self._bytes_at_start > limit
        return self._is_over_memory

    def _describe_exit(self) -> str:
        if self._is_over_memory:
            return f"was killed for using over {self._settings.reward_memory_gb:g} GiB (--reward_memory_gb)"
        with suppress(subprocess.TimeoutExpired):
            status = self._process.wait(1)
            return f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
        return "closed its pipe"


def _memory_of_group(group: int) -> int:
    """Return the bytes that a process group has in RAM. A page that forked processes share counts once."""
    total = 0
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):  # the process has ended
            if os.getpgid(pid) == group:
                total += psutil.Process(pid).memory_full_info().pss
    return total


def serve() -> None:
    """Run the worker process: load the rewards, then answer requests until the pipes close."""
    first, *others = connections = [Connection(int(descriptor)) for descriptor in sys.argv[1:]]
    del sys.argv[1:]
    for connection in connections:
        os.set_inheritable(connection.fileno(), False)
    _ignore_stop_signals()
    with suppress(EOFError, ConnectionError):
        rewards = first.recv()
        try:
            with collect_notices():  # the rank has shown them
                functions = {name: reward.load() for name, reward in rewards.items()}
        except Exception as error:
            first.send(RewardError(f"A reward worker could not start: {error}"))
            return
        if others:
            event_loop()  # before the threads, each of which might start one
        for connection in others:
            Thread(target=_answer, args=(connection, functions), daemon=True).start()
        first.send(None)
        _answer(first, functions)  # on the main thread, where a reward may use signals


def _answer(connection: Connection, functions: Mapping[str, Callable[..., Any]]) -> None:
    with suppress(EOFError, ConnectionError):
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
