"""Scores groups of completions with every reward of the run."""

import asyncio
import inspect
import weakref
from collections.abc import Awaitable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.rewards.catalog import load_rewards
from hybrid_grpo.rewards.results import checked_values
from hybrid_grpo.rewards.reward import Batch
from hybrid_grpo.runtime.records import Group, Prompt, Score, ScoredGroup


class Scorer:
    def __init__(self, settings: RewardSettings, columns: Collection[str] = ()) -> None:
        """Functions get `columns` in every batch, even one in which no row has them."""
        self._rewards = load_rewards(settings, columns)
        self._weights = dict(zip(self._rewards, settings.reward_weights or [1.0] * len(self._rewards), strict=True))
        # One loop for the whole run: a plugin's client or semaphore is bound to the loop that first used it.
        self._runner = asyncio.Runner()
        weakref.finalize(self, self._runner.close)

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        """Raises UserError if a row lacks a column that a reward needs, and returns notices for the user."""
        return [notice for reward in self._rewards.values() for notice in reward.check(prompts)]

    def score(self, groups: Sequence[Group]) -> list[ScoredGroup]:
        """Call from the main thread: math-verify's time limit is a signal."""
        batch = [(group.prompt, completion) for group in groups for completion in group.completions]
        if not batch:
            return []
        values = {name: checked_values(name, result, batch) for name, result in self._results(batch).items()}
        scores = (self._combine(dict(zip(values, row, strict=True))) for row in zip(*values.values(), strict=True))
        return [ScoredGroup(group, tuple(islice(scores, len(group.completions)))) for group in groups]

    def _results(self, batch: Batch) -> dict[str, Any]:
        # Plain functions run outside the loop, so they are free to start one of their own.
        results = {}
        for name, reward in self._rewards.items():
            with _blaming(name):
                results[name] = reward(batch)
        pending = {name: result for name, result in results.items() if inspect.isawaitable(result)}
        return results | self._runner.run(_await_together(pending)) if pending else results

    def _combine(self, rewards: Mapping[str, float | None]) -> Score:
        terms = [self._weights[name] * value for name, value in rewards.items() if value is not None]
        return Score(rewards, sum(terms) if terms else None)


async def _await_together(pending: Mapping[str, Awaitable[Any]]) -> dict[str, Any]:
    async def named(name: str) -> tuple[str, Any]:
        with _blaming(name):
            return name, await pending[name]

    return dict(await asyncio.gather(*map(named, pending)))


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised by the reward {name} (--reward_funcs).")
        raise
