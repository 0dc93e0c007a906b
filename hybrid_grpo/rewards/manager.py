"""Scores groups of completions with every reward of the run, and keeps statistics of the rewards."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, islice
from typing import Self

from hybrid_grpo.config.algorithm import SamplingSettings
from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.distributed import progress
from hybrid_grpo.errors import UserError, did_you_mean
from hybrid_grpo.plugins.environments import Environments, release_environments
from hybrid_grpo.plugins.loader import Plugins
from hybrid_grpo.records import Group, Prompt, Score, ScoredGroup
from hybrid_grpo.rewards.base import FailureLimit, Reward, RewardContext, RewardError, RewardResult
from hybrid_grpo.rewards.builtin import BUILT_INS, unused_flag_notices, with_lengths
from hybrid_grpo.rewards.logged import output_fields, row_fields
from hybrid_grpo.rewards.registry import RewardRegistry
from hybrid_grpo.rewards.stats import RewardStats, RewardWarnings
from hybrid_grpo.rewards.workers import WorkerPool

__all__ = ["PendingRewards", "RewardManager", "RewardStats", "RewardWarnings"]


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
        self.environments = context.environments or Environments.named(context.flags.get("environment"), self._plugins)
        for name, reward in self.environments.rewards().items() if self.environments else ():
            if self._rewards.setdefault(name, reward) is not reward:
                raise UserError(f"{name} is both a reward and an environment with get_reward. Rename one of them.")
        if not self._rewards:
            raise UserError(
                "--reward_funcs is required, unless --reward_model is given or an environment has get_reward. "
                "Try --reward_funcs accuracy."
            )
        wanted = context.flags.get("eval_pass_reward")
        if wanted and not {wanted, wanted.rpartition("/")[0]} & self._rewards.keys():
            raise UserError(
                f"--eval_pass_reward {wanted} is none of the rewards.{did_you_mean(wanted, list(self._rewards))} "
                f"Use one of: {', '.join(self._rewards)}, or REWARD/KEY for a key of a reward's dict."
            )
        self._weights = dict(zip(self._rewards, settings.weights(len(self._rewards)), strict=True))
        self._limits = {name: FailureLimit(name, settings.reward_max_failure_rate) for name in self._rewards}
        self._reward_stats = RewardStats()
        self._flags = context.flags

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        """Check the rewards against the data, and return notices. Raises UserError if a row lacks a needed column."""
        if self.environments:
            self.environments.check(prompts)
        notices = unused_flag_notices(self._settings)
        if not any(reward.in_workers for reward in self._rewards.values()):
            given = self._settings.model_dump(
                include={"reward_timeout", "reward_workers", "reward_memory_gb"}, exclude_defaults=True
            )
            notices += [f"--{flag} is for built-in and per-sample rewards, and this run has none." for flag in given]
        if not self._pool.has_async_rewards:
            given = self._settings.model_dump(
                include={"reward_concurrency", "reward_async_retries"}, exclude_defaults=True
            )
            notices += [f"--{flag} is for async functions of one completion, and this run has none." for flag in given]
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
        release_environments(groups)
        rows = zip(*(outcomes[name] for name in self._rewards), strict=True)
        results = (dict(zip(self._rewards, row, strict=True)) for row in rows)
        return [self._combine(group, islice(results, len(group.completions))) for group in groups]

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
        outcomes = [self._check_pass_key(name, self._handle_failure(outcome)) for outcome in pending]
        in_workers = self._rewards[name].in_workers
        self._reward_stats.add(name, outcomes, ("timeouts", "crashes", "errors") if in_workers else ("errors",))
        if self._weights[name] or not any(self._weights.values()):  # a weight of 0 is for a reward that is only logged
            self._reward_stats.scored += sum(outcome.value is not None for outcome in outcomes)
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

    def _check_pass_key(self, name: str, outcome: RewardResult) -> RewardResult:
        """Add a notice to a result that lacks the key which --eval_pass_reward REWARD/KEY names."""
        wanted = self._flags.get("eval_pass_reward") or ""
        reward, _, key = wanted.rpartition("/")
        if reward != name or wanted in self._rewards or outcome.failure or outcome.value is None:
            return outcome
        keys = ["score", *(each for each, value in outcome.outputs.items() if isinstance(value, int | float))]
        notice = (
            f"Warning: --eval_pass_reward {wanted} leaves out the completions for which {name} returns no number "
            f"under {key}. One has only: {', '.join(keys)}."
        )
        return outcome if key in keys else replace(outcome, notice=outcome.notice or notice)

    def _combine(self, group: Group, results: Iterable[Mapping[str, RewardResult]]) -> ScoredGroup:
        """Build a group's scores from each completion's results by reward."""
        parsed_gold = any(name in BUILT_INS and BUILT_INS[name].reads_gold for name in self._rewards)
        shared = row_fields(
            group.prompt, parsed_gold=parsed_gold, with_columns=bool(self._flags.get("log_completions"))
        )
        scores = []
        for outcomes in results:
            rewards = {name: outcome.value for name, outcome in outcomes.items()}
            terms = [self._weights[name] * value for name, value in rewards.items() if value is not None]
            scores.append(Score(rewards, sum(terms) if terms else None, shared | output_fields(outcomes)))
        return ScoredGroup(group, tuple(scores))
