"""Shares the scores of built-in and per-sample rewards among worker processes."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.rewards.failures import retried
from hybrid_grpo.rewards.reward import Outcome, pairs, place
from hybrid_grpo.rewards.worker import Checker, Worker
from hybrid_grpo.runtime import progress
from hybrid_grpo.runtime.records import Completion, Group, Prompt

_MOST_WORKERS = 4


class Pool:
    """A thread waits on each worker, so the caller is free until it asks for the results."""

    def __init__(self, settings: RewardSettings) -> None:
        self._settings = settings
        self._size = settings.reward_workers or _default_size()
        self._checkers: dict[str, Checker] = {}
        self._threads = ThreadPoolExecutor(self._size, "reward")
        self._workers: list[Worker] = []
        self._idle: SimpleQueue[int] = SimpleQueue()  # places in _workers

    def add(self, name: str, checker: Checker) -> "PooledReward":
        self._checkers[name] = checker
        return PooledReward(name, checker, self)

    def start(self) -> None:
        """Doesn't wait for the workers to be ready."""
        while self._checkers and len(self._workers) < self._size:
            self._workers.append(Worker(self._checkers))
            self._idle.put(len(self._workers) - 1)

    def submit(self, name: str, groups: Sequence[Group]) -> Iterable[Outcome]:
        return self._threads.map(lambda pair: self._score(name, *pair), pairs(groups))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()

    def _score(self, name: str, prompt: Prompt, completion: Completion) -> Outcome:
        attempt = partial(self._attempt, name, prompt, completion)
        return retried(attempt(), _has_raised, attempt, self._settings.reward_retries)

    def _attempt(self, name: str, prompt: Prompt, completion: Completion) -> Outcome:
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
    checker: Checker
    pool: Pool
    in_workers = True

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        return self.checker.check(prompts)

    def load(self) -> None:
        self.pool.start()

    def submit(self, groups: Sequence[Group]) -> Iterable[Outcome]:
        return self.pool.submit(self.name, groups)


def _has_raised(outcome: Outcome) -> bool:
    return outcome.failure is not None and outcome.failure.kind == "errors"


def _default_size() -> int:
    cores = len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(cores, _MOST_WORKERS))
