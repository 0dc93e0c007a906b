"""Runs built-in and per-sample rewards in a pool of worker processes, with retries."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from random import SystemRandom
from threading import Event, RLock
from typing import Any

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.distributed import progress
from hybrid_grpo.records import Completion, Group, Prompt
from hybrid_grpo.rewards.base import (
    RewardError,
    RewardResult,
    call_with_retries,
    describe_row,
    list_completions,
    retry_delays,
)
from hybrid_grpo.rewards.worker_process import PerSampleReward, Worker

_MAX_DEFAULT_WORKERS = 4
_DEFAULT_CONCURRENCY = 16
_JITTER = SystemRandom()  # leaves the run's seeded generator alone
_MAX_FIRST_CRASHES = 10  # of a reward that has yet to return. Each costs the start of a new worker.


class WorkerPool:
    """Scores completions in worker processes. A thread waits for each score, so `submit` does not block.

    An ordinary worker scores one completion at a time. Async rewards share one further worker, which awaits
    --reward_concurrency of them together.
    """

    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._size = settings.reward_workers or _default_size()
        self._concurrency = settings.reward_concurrency or max(_DEFAULT_CONCURRENCY, self._size)
        self._rewards: dict[str, PerSampleReward] = {}
        self._threads = ThreadPoolExecutor(self._size, "reward")
        self._async_threads = ThreadPoolExecutor(self._concurrency, "async reward")
        self._idle: SimpleQueue[Worker | None] = SimpleQueue()  # ordinary workers; None for one that is yet to start
        self._is_started = False
        self._closed = Event()
        self._lock = RLock()  # for all that follows
        self._workers: set[Worker] = set()
        self._async_worker: Worker | None = None
        self._async_calls: Counter[Worker] = Counter()  # in flight
        self._first_crashes: dict[str, list[str]] = {}  # the rows, for each reward that has yet to return
        self._error: RewardError | None = None  # once there is one, every further score raises it

    def add(self, name: str, checker: PerSampleReward) -> "PooledReward":
        """Register a reward, and return the object that scores it in this pool. Call before `start`."""
        self._rewards[name], self._first_crashes[name] = checker, []
        return PooledReward(name, checker, self)

    @property
    def has_async_rewards(self) -> bool:
        return any(reward.is_async for reward in self._rewards.values())

    def start(self) -> None:
        """Start the workers, without waiting until they are ready."""
        if self._is_started:
            return
        self._is_started = True
        needs_ordinary = not all(reward.is_async for reward in self._rewards.values())
        for _ in range(self._size):
            self._idle.put(self._start_worker() if needs_ordinary else None)
        if self.has_async_rewards:
            self._async_worker = self._start_worker(for_async=True)

    def submit(self, name: str, groups: Sequence[Group]) -> Iterable[RewardResult]:
        threads = self._async_threads if self._rewards[name].is_async else self._threads
        return threads.map(lambda pair: self._score(name, *pair), list_completions(groups))

    def close(self) -> None:
        """Drop the scores that are under way, and end the workers."""
        with self._lock:
            self._closed.set()
            for threads in (self._threads, self._async_threads):
                threads.shutdown(wait=False, cancel_futures=True)
            for worker in self._workers:
                worker.kill()
        self._threads.shutdown()
        self._async_threads.shutdown()
        for worker in list(self._workers):
            self._close_worker(worker)

    def _score(self, name: str, prompt: Prompt, completion: Completion) -> RewardResult:
        reward = self._rewards[name]
        attempt = partial(self._attempt, name, reward.arguments(prompt, completion), describe_row(prompt))
        delays = retry_delays(self._settings.reward_retries)
        if reward.is_async:  # it probably calls a server, which needs a pause, and not all retries at one moment
            delays = ((delay + 1) * _JITTER.uniform(0.5, 1) for delay in retry_delays(self._settings.async_retries))
        return call_with_retries(attempt(), _has_raised, attempt, delays, self._closed.wait)

    def _attempt(self, name: str, arguments: Mapping[str, Any], where: str) -> RewardResult:
        if self._error:
            raise self._error
        try:
            outcome = self._score_together(name, arguments, where) if self._rewards[name].is_async else None
            # Another completion may have blocked or killed the async worker, so only a failure alone counts.
            if outcome is None or _has_lost_worker(outcome):
                outcome = self._score_alone(name, arguments, where)
            self._record(name, where, outcome)
            return outcome
        except RewardError as error:
            self._error = self._error or error
            raise
        finally:
            progress.advance()

    def _score_alone(self, name: str, arguments: Mapping[str, Any], where: str) -> RewardResult:
        worker = self._idle.get()
        try:
            if worker and not worker.is_usable():
                self._close_worker(worker)
                worker = None
            worker = worker or self._start_worker()
            outcome = worker.score(name, arguments, where)
            if _has_lost_worker(outcome):
                self._close_worker(worker)
                worker = None
            return outcome
        finally:
            self._idle.put(worker)

    def _score_together(self, name: str, arguments: Mapping[str, Any], where: str) -> RewardResult:
        """Score in the async worker. One that has failed gets no more calls, and is closed after its last."""
        with self._lock:
            self._retire_async_worker()
            worker = self._async_worker = self._async_worker or self._start_worker(for_async=True)
            self._async_calls[worker] += 1
        try:
            return worker.score(name, arguments, where)
        finally:
            with self._lock:
                self._async_calls[worker] -= 1
                self._retire_async_worker()

    def _retire_async_worker(self) -> None:
        if self._async_worker and not self._async_worker.is_usable():
            self._async_calls.setdefault(self._async_worker, 0)
            self._async_worker = None
        for worker, calls in list(self._async_calls.items()):
            if not calls and worker is not self._async_worker:
                del self._async_calls[worker]
                self._close_worker(worker)

    def _start_worker(self, for_async: bool = False) -> Worker:
        with self._lock:
            if self._closed.is_set() or self._error:
                raise self._error or CancelledError()
            rewards = {name: reward for name, reward in self._rewards.items() if reward.is_async or not for_async}
            self._workers.add(worker := Worker(rewards, self._settings, self._concurrency if for_async else 1))
        return worker

    def _close_worker(self, worker: Worker) -> None:
        with self._lock:
            self._workers.discard(worker)
        worker.close()

    def _record(self, name: str, where: str, outcome: RewardResult) -> None:
        """Raise RewardError if the reward has done nothing but kill its workers, on more than one row."""
        with self._lock:
            if not (outcome.failure and outcome.failure.kind == "crashes"):
                self._first_crashes.pop(name, None)
            elif (rows := self._first_crashes.get(name)) is not None and self._settings.reward_max_failure_rate < 1:
                rows.append(where)
                if len(rows) >= _MAX_FIRST_CRASHES and len(set(rows)) > 1:
                    raise RewardError(
                        f"The reward {name} has ended its worker on each of its first {len(rows)} completions. Fix "
                        f"it, or continue with --reward_max_failure_rate 1. The latest failure:\n"
                        f"{outcome.failure.message}"
                    )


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


def _has_lost_worker(outcome: RewardResult) -> bool:
    return outcome.failure is not None and outcome.failure.kind != "errors"


def _default_size() -> int:
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(cores, _MAX_DEFAULT_WORKERS))
