"""Scores groups of completions with every reward of the run."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Self

from hybrid_grpo.config.algorithm import SamplingSettings
from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.rewards.built_ins import BUILT_INS, idle_flags, with_lengths
from hybrid_grpo.rewards.catalog import Catalog
from hybrid_grpo.rewards.failures import FailureLimit
from hybrid_grpo.rewards.plugins import Plugins
from hybrid_grpo.rewards.pool import Pool
from hybrid_grpo.rewards.reward import Outcome, Reward, RewardContext, RewardError
from hybrid_grpo.rewards.tally import Tally
from hybrid_grpo.runtime import progress
from hybrid_grpo.runtime.records import Group, Prompt, Score, ScoredGroup


class HeadStart:
    """Scores that the workers begin while other groups are still being sampled."""

    def __init__(self, rewards: Mapping[str, Reward]) -> None:
        self._rewards = {name: reward for name, reward in rewards.items() if reward.in_workers}
        self._begun: dict[int, dict[str, Iterable[Outcome]]] = {}  # by group and reward

    def add(self, group: Group) -> None:
        """Returns at once, and may be called from any thread."""
        self._begun[group.id] = {name: reward.submit([group]) for name, reward in self._rewards.items()}

    def submit(self, name: str, groups: Sequence[Group]) -> Iterable[Outcome]:
        """As a reward's own, without doing again what has been begun."""
        begun, reward = self._begun, self._rewards[name]
        return chain(*(begun[group.id][name] if group.id in begun else reward.submit([group]) for group in groups))


class Scorer:
    def __init__(self, settings: RewardSettings, context: RewardContext | None = None) -> None:
        """Imports the plugins. Workers and the weights of reward models wait for start()."""
        context = context or RewardContext()
        longest = SamplingSettings.model_fields["max_completion_length"].default
        self._settings = settings = with_lengths(settings, context.flags.get("max_completion_length", longest))
        self._pool = Pool(settings)
        self._plugins = Plugins.load(settings.external_plugins)
        catalog = Catalog(settings, context, self._plugins, self._pool)
        self._rewards = {name: catalog.reward(name) for name in settings.names}
        self._weights = dict(zip(settings.names, settings.reward_weights or [1.0] * len(settings.names), strict=True))
        self._limits = {name: FailureLimit(name, settings.reward_max_failure_rate) for name in settings.names}
        self._tally = Tally()

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        """Raises UserError if a row lacks a column that a reward needs, and returns notices for the user."""
        notices = idle_flags(self._settings)
        if not any(reward.in_workers for reward in self._rewards.values()):
            given = self._settings.model_dump(include={"reward_timeout", "reward_workers"}, exclude_defaults=True)
            notices += [f"--{flag} is for built-in and per-sample rewards, and this run has none." for flag in given]
        replaced = [name for name in self._rewards if name in BUILT_INS and self._plugins.is_registered(name)]
        notices += [f"The reward {name} is a plugin's entry in orms, not the built-in." for name in replaced]
        return notices + [notice for reward in self._rewards.values() for notice in reward.check(prompts)]

    def start(self) -> None:
        """Does now what the first score() would."""
        for reward in self._rewards.values():
            reward.load()

    def head_start(self) -> HeadStart:
        """Call start() before a group is added."""
        return HeadStart(self._rewards)

    def score(self, groups: Sequence[Group], head_start: HeadStart | None = None) -> list[ScoredGroup]:
        """Raises RewardError where the run should save and stop."""
        if not groups:
            return []
        self.start()
        # The workers get their share first, and are busy while this process does its own.
        workers = head_start or self.head_start()
        pending = {name: workers.submit(name, groups) for name, reward in self._rewards.items() if reward.in_workers}
        pending |= {name: reward.submit(groups) for name, reward in self._rewards.items() if not reward.in_workers}
        outcomes = {name: self._collect(name, pending[name]) for name in reversed(pending)}
        rows = zip(*(outcomes[name] for name in self._rewards), strict=True)
        scores = (self._combine(dict(zip(self._rewards, row, strict=True))) for row in rows)
        return [ScoredGroup(group, tuple(islice(scores, len(group.completions)))) for group in groups]

    def take_tally(self) -> Tally:
        """Of all that was scored since the last call."""
        tally, self._tally = self._tally, Tally()
        return tally

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _collect(self, name: str, pending: Iterable[Outcome]) -> list[Outcome]:
        outcomes = [self._decided(outcome) for outcome in pending]
        in_workers = self._rewards[name].in_workers
        self._tally.add(name, outcomes, ("timeouts", "crashes", "errors") if in_workers else ("errors",))
        self._limits[name].check(outcomes)
        return outcomes

    def _decided(self, outcome: Outcome) -> Outcome:
        progress.advance()
        if outcome.failure is None:
            return outcome
        action = self._settings.reward_on_error if outcome.failure.kind == "errors" else "zero"
        if action == "stop":
            raise RewardError(f"{outcome.failure.message}\nMend it, or go on with --reward_on_error zero or skip.")
        return replace(outcome, value=0.0 if action == "zero" else None)

    def _combine(self, outcomes: Mapping[str, Outcome]) -> Score:
        rewards = {name: outcome.value for name, outcome in outcomes.items()}
        terms = [self._weights[name] * value for name, value in rewards.items() if value is not None]
        extras = {column: value for outcome in outcomes.values() for column, value in outcome.extras.items()}
        return Score(rewards, sum(terms) if terms else None, extras)
