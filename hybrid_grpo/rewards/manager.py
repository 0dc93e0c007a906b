"""Scores groups of completions with every reward of the run, and keeps statistics of the rewards."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Self

from hybrid_grpo.config.algorithm import SamplingSettings
from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.distributed import progress
from hybrid_grpo.plugins.loader import Plugins
from hybrid_grpo.records import Group, Metrics, Prompt, Score, ScoredGroup
from hybrid_grpo.rewards.base import FailureKind, FailureLimit, Reward, RewardContext, RewardError, RewardResult
from hybrid_grpo.rewards.builtin import BUILT_INS, unused_flag_notices, with_lengths
from hybrid_grpo.rewards.registry import RewardRegistry
from hybrid_grpo.rewards.workers import WorkerPool

_CONSTANT_STEPS = 10


@dataclass
class RewardStats:
    """Failure counts, logged metrics and warnings from a number of scored completions."""

    failures: Counter[str] = field(default_factory=Counter)  # by metric
    numbers: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by metric
    values: defaultdict[str, set[float | None]] = field(default_factory=lambda: defaultdict(set))  # by reward
    topics: dict[str, str] = field(default_factory=dict)  # the first notice on each

    @classmethod
    def merged(cls, all_reward_stats: Iterable["RewardStats"]) -> "RewardStats":
        total = cls()
        for reward_stats in all_reward_stats:
            total.failures.update(reward_stats.failures)
            for metric, numbers in reward_stats.numbers.items():
                total.numbers[metric] += numbers
            for name, values in reward_stats.values.items():
                total.values[name] |= values
            total.topics |= {topic: text for topic, text in reward_stats.topics.items() if topic not in total.topics}
        return total

    def add(self, name: str, outcomes: Sequence[RewardResult], kinds: Iterable[FailureKind]) -> None:
        self.failures.update({f"rewards/{name}/{kind}": 0 for kind in kinds})
        for outcome in outcomes:
            self.values[name].add(outcome.value)
            for metric, number in outcome.metrics.items():
                self.numbers[metric].append(number)
            if outcome.notice:
                self.topics.setdefault(outcome.notice, outcome.notice)
            if outcome.failure:
                metric = f"rewards/{name}/{outcome.failure.kind}"
                self.failures[metric] += 1
                result = "That score is left out" if outcome.value is None else "That scores 0"
                self.topics.setdefault(metric, f"{outcome.failure.message}\n{result}. {metric} counts such cases.")

    def metrics(self) -> Metrics:
        return {metric: sum(numbers) / len(numbers) for metric, numbers in self.numbers.items()} | self.failures

    @property
    def notices(self) -> list[str]:
        return list(self.topics.values())


class RewardWarnings:
    """Decides which warnings about rewards to show during a run, each only once."""

    def __init__(self) -> None:
        self._shown: set[str] = set()
        self._streaks: dict[str, tuple[set[float | None], int]] = {}  # a reward's last values, and for how many steps

    def notices(self, step: RewardStats) -> list[str]:
        """Return the warnings that are new in this step."""
        topics = step.topics | dict(self._find_constant_rewards(step))
        new = [text for topic, text in topics.items() if topic not in self._shown]
        self._shown.update(topics)
        return new

    def _find_constant_rewards(self, step: RewardStats) -> Iterable[tuple[str, str]]:
        for name, found in step.values.items():
            values = found - {None} or found
            before, steps = self._streaks.get(name, (values, 0))
            self._streaks[name] = values, (steps := steps + 1 if values == before else 1)
            if len(values) == 1 and steps == _CONSTANT_STEPS:
                yield (
                    name,
                    f"Warning: the reward {name} has been constant at {values.copy().pop()} for {steps} steps, so the "
                    "model learns nothing from it. Try it on some completions with `hybrid-grpo score`.",
                )


class PendingRewards:
    """Scores that the workers begin while other groups are still being sampled."""

    def __init__(self, rewards: Mapping[str, Reward]) -> None:
        self._rewards = {name: reward for name, reward in rewards.items() if reward.in_workers}
        self._started: dict[int, dict[str, Iterable[RewardResult]]] = {}  # by group and reward

    def add(self, group: Group) -> None:
        """Start scoring a group in the workers. Returns at once, and may be called from any thread."""
        self._started[group.id] = {name: reward.submit([group]) for name, reward in self._rewards.items()}

    def submit(self, name: str, groups: Sequence[Group]) -> Iterable[RewardResult]:
        """Return a reward's results like `Reward.submit`, reusing those that `add` has started."""
        started, reward = self._started, self._rewards[name]
        return chain(*(started[group.id][name] if group.id in started else reward.submit([group]) for group in groups))


class RewardManager:
    """Holds all the rewards of a run, and combines their values into one score per completion."""

    def __init__(self, settings: RewardSettings, context: RewardContext | None = None) -> None:
        """Import the plugins. Worker processes and reward models are not started until `start`."""
        context = context or RewardContext()
        longest = SamplingSettings.model_fields["max_completion_length"].default
        self._settings = settings = with_lengths(settings, context.flags.get("max_completion_length", longest))
        self._pool = WorkerPool(settings)
        self._plugins = Plugins.load(settings.external_plugins)
        registry = RewardRegistry(settings, context, self._plugins, self._pool)
        self._rewards = {name: registry.reward(name) for name in settings.names}
        self._weights = dict(zip(settings.names, settings.reward_weights or [1.0] * len(settings.names), strict=True))
        self._limits = {name: FailureLimit(name, settings.reward_max_failure_rate) for name in settings.names}
        self._reward_stats = RewardStats()

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        """Check the rewards against the data, and return notices. Raises UserError if a row lacks a needed column."""
        notices = unused_flag_notices(self._settings)
        if not any(reward.in_workers for reward in self._rewards.values()):
            given = self._settings.model_dump(include={"reward_timeout", "reward_workers"}, exclude_defaults=True)
            notices += [f"--{flag} is for built-in and per-sample rewards, and this run has none." for flag in given]
        replaced = [name for name in self._rewards if name in BUILT_INS and self._plugins.is_registered(name)]
        notices += [f"The reward {name} is a plugin's entry in orms, not the built-in." for name in replaced]
        return notices + [notice for reward in self._rewards.values() for notice in reward.check(prompts)]

    def start(self) -> None:
        """Start the workers and load the reward models. Otherwise the first `score` does this."""
        for reward in self._rewards.values():
            reward.load()

    def pending_rewards(self) -> PendingRewards:
        """Return an object that scores groups as they finish. Call `start` before adding a group."""
        return PendingRewards(self._rewards)

    def score(self, groups: Sequence[Group], pending_rewards: PendingRewards | None = None) -> list[ScoredGroup]:
        """Score each completion with every reward. Raises RewardError if the run should save and stop."""
        if not groups:
            return []
        self.start()
        # The workers get their share first, and are busy while this process does its own.
        workers = pending_rewards or self.pending_rewards()
        pending = {name: workers.submit(name, groups) for name, reward in self._rewards.items() if reward.in_workers}
        pending |= {name: reward.submit(groups) for name, reward in self._rewards.items() if not reward.in_workers}
        outcomes = {name: self._collect(name, pending[name]) for name in reversed(pending)}
        rows = zip(*(outcomes[name] for name in self._rewards), strict=True)
        scores = (self._combine(dict(zip(self._rewards, row, strict=True))) for row in rows)
        return [ScoredGroup(group, tuple(islice(scores, len(group.completions)))) for group in groups]

    def take_stats(self) -> RewardStats:
        """Return the statistics since the last call, and reset them."""
        reward_stats, self._reward_stats = self._reward_stats, RewardStats()
        return reward_stats

    def close(self) -> None:
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _collect(self, name: str, pending: Iterable[RewardResult]) -> list[RewardResult]:
        outcomes = [self._handle_failure(outcome) for outcome in pending]
        in_workers = self._rewards[name].in_workers
        self._reward_stats.add(name, outcomes, ("timeouts", "crashes", "errors") if in_workers else ("errors",))
        self._limits[name].check(outcomes)
        return outcomes

    def _handle_failure(self, outcome: RewardResult) -> RewardResult:
        """Give a failed result the value that --reward_on_error asks for, or raise RewardError."""
        progress.advance()
        if outcome.failure is None:
            return outcome
        action = self._settings.reward_on_error if outcome.failure.kind == "errors" else "zero"
        if action == "stop":
            raise RewardError(
                f"{outcome.failure.message}\nFix the reward, or continue with --reward_on_error zero or skip."
            )
        return replace(outcome, value=0.0 if action == "zero" else None)

    def _combine(self, outcomes: Mapping[str, RewardResult]) -> Score:
        rewards = {name: outcome.value for name, outcome in outcomes.items()}
        terms = [self._weights[name] * value for name, value in rewards.items() if value is not None]
        extras = {column: value for outcome in outcomes.values() for column, value in outcome.extras.items()}
        return Score(rewards, sum(terms) if terms else None, extras)
