"""Runs rollouts for the training loop: syncs the weights, generates groups of completions, and scores them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from hybrid_grpo.algorithm.validate import max_carried_age
from hybrid_grpo.distributed import stop
from hybrid_grpo.distributed.background import in_background
from hybrid_grpo.distributed.holders import distribute_groups
from hybrid_grpo.distributed.world import World
from hybrid_grpo.engines import Engines
from hybrid_grpo.errors import UserError, notify
from hybrid_grpo.job import Job
from hybrid_grpo.records import Group, Metrics, Prompt, ScoredGroup
from hybrid_grpo.reporting.logger import RunLogger
from hybrid_grpo.rewards.manager import PendingRewards, RewardManager, RewardStats, RewardWarnings
from hybrid_grpo.rollout.base import Sampler
from hybrid_grpo.rollout.carried import CarriedGroups
from hybrid_grpo.rollout.driver import SamplingContext
from hybrid_grpo.rollout.generate import sample_groups
from hybrid_grpo.rollout.partial import PartialRollout, PartialRolloutLimits
from hybrid_grpo.rollout.stats import RolloutStats, rollout_metrics


@dataclass(frozen=True)
class LocalRollout:
    """One rank's part of a rollout. Only the first rank of each sampler replica has groups."""

    groups: list[Group]
    pending_rewards: PendingRewards  # those that the reward workers began as each group finished
    stats: RolloutStats


def start_reward_manager(world: World, job: Job) -> RewardManager:
    """Build the reward manager and check it on the data.

    Call this before any weights load: a mistake then shows sooner, and vLLM sees the reward models' memory as taken.
    """
    settings = job.settings
    with world.sync_errors():
        context = replace(job.rewards, flags=settings.flat(), columns=job.columns, device=str(world.device))
        reward_manager = RewardManager(settings.rewards, context)
        if world.is_main:
            for notice in reward_manager.check(job.every_prompt):
                notify(notice)
        if world.rank % settings.sampler.replica_ranks == 0:  # only the first rank of a sampler replica scores
            reward_manager.start()
            if job.episodes:
                job.episodes.start(reward_manager.environments)
    return reward_manager


class RolloutManager:
    """All ranks make the same calls. A user's error in one rank's reward or sampler raises CollectiveError on all."""

    def __init__(
        self,
        world: World,
        job: Job,
        engines: Engines,
        reward_manager: RewardManager,
        logger: RunLogger,
        carried: CarriedGroups,
    ) -> None:
        self._world, self._job, self._engines = world, job, engines
        self._reward_manager, self._logger, self._carried = reward_manager, logger, carried
        self._reward_warnings = RewardWarnings()
        self._in_flight: Future[LocalRollout] | None = None
        # Since the last `take_metrics`:
        self._reward_stats: list[RewardStats] = []
        self._rollout_stats: list[Sequence[RolloutStats]] = []  # for each rollout, every rank's
        self._synced_bytes = 0

    def sync_weights(self) -> None:
        """Give the sampler the policy's current weights.

        This may leave the trainer offloaded until the next `generate` or `generate_async` ends.
        """
        self._reward_warnings.stop_if_unscored()  # here, between updates, the run can still be saved
        self._wait_until_idle()
        with self._logger.timed("sync"):
            self._synced_bytes += self._engines.sync_weights()

    def generate(self, prompts: Sequence[tuple[int, Prompt]]) -> LocalRollout:
        """Sample a group for each (group id, prompt) pair, and return this rank's groups.

        With --partial_rollouts, only one generation's number of groups is finished and returned.
        """
        with self._logger.timed("sample"), self._engines.sampling() as sampler, self._world.sync_errors():
            if self._job.settings.batch.partial_rollouts:
                return self._sample_partially(sampler, prompts)
            return self._sample(sampler, prompts)

    def score(self, rollout: LocalRollout) -> list[ScoredGroup]:
        """Score this rank's groups, and return all ranks' groups in the order of their ids.

        A group's tokens and texts are only on its holder.
        Call this on the main thread, where a reward function may use signals and the GPU.
        """
        with self._logger.timed("reward"):
            with self._world.sync_errors():
                scored = stop.run_interruptibly(
                    lambda: self._reward_manager.score(rollout.groups, rollout.pending_rewards)
                )
            by_rank = self._world.gather((self._reward_manager.take_stats(), rollout.stats))
            groups = distribute_groups(self._world, scored)
        reward_stats, rollout_stats = zip(*by_rank, strict=True)
        self._reward_stats += reward_stats
        self._rollout_stats.append(rollout_stats)
        return groups

    def generate_async(self, prompts: Sequence[tuple[int, Prompt]]) -> Callable[[], list[ScoredGroup]]:
        """Start a rollout, and return a function that waits for it and scores it. Call that function once.

        A server samples while the policy trains. A colocated sampler can't, so it has finished when this returns.
        """
        if not self._engines.samples_during_training:
            return partial(self._score_prefetched, self.generate(prompts))
        with self._logger.timed("sample"), self._engines.sampling() as sampler:
            self._in_flight = in_background(partial(self._sample_prefetched, sampler, prompts))
        return partial(self._wait_and_score, self._in_flight)

    def sampling(self) -> AbstractContextManager[Sampler]:
        """Return the sampler with the current weights, for an evaluation."""
        self._wait_until_idle()
        return self._engines.sampling()

    def take_metrics(self) -> Metrics:
        """Return the metrics of the rollouts since the last call, and warn of any trouble with their rewards."""
        reward_stats = RewardStats.merged(self._reward_stats)
        for warning in self._reward_warnings.notices(reward_stats):
            self._logger.warn(warning)
        metrics = reward_stats.metrics() | rollout_metrics(self._rollout_stats) | {"sync/bytes": self._synced_bytes}
        self._reward_stats, self._rollout_stats, self._synced_bytes = [], [], 0
        return metrics

    def _sample(self, sampler: Sampler, prompts: Sequence[tuple[int, Prompt]]) -> LocalRollout:
        job, pending_rewards, stats = self._job, self._reward_manager.pending_rewards(), RolloutStats()
        groups = sample_groups(
            sampler,
            prompts,
            num_generations=job.settings.batch.num_generations,
            options=job.sampling,
            seed=job.settings.batch.seed,
            tokenizer=job.tokenizer,
            episodes=job.episodes,
            on_group=pending_rewards.add,
            stats=stats,
        )
        return LocalRollout(groups, pending_rewards, stats)

    def _sample_partially(self, sampler: Sampler, prompts: Sequence[tuple[int, Prompt]]) -> LocalRollout:
        job, pending_rewards, stats = (
            self._job,
            self._reward_manager.pending_rewards(),
            RolloutStats(recomputed_tokens=0),
        )
        batch = job.settings.batch
        groups = batch.generation_batch_size // batch.num_generations
        limits = PartialRolloutLimits(groups, batch.num_generations, max_carried_age(batch, self._world.size))
        context = SamplingContext(job.sampling, batch.seed, job.tokenizer, sampler.policy_version)
        rollout = PartialRollout(
            sampler, self._world, dict(prompts), self._carried, limits, context, pending_rewards.add, stats
        )
        return LocalRollout(rollout.run(), pending_rewards, stats)

    def _wait_until_idle(self) -> None:
        """Wait until no rank has a request in flight. `_wait_and_score` raises a UserError or a stop."""
        if self._in_flight is not None:
            with self._logger.timed("sample"):
                if (error := self._in_flight.exception()) and not isinstance(error, UserError | stop.Interrupted):
                    raise error  # otherwise the next sync would fail on its unfinished requests, and hide this error
                self._world.barrier()
            self._in_flight = None

    def _wait_and_score(self, future: Future[LocalRollout]) -> list[ScoredGroup]:
        self._wait_until_idle()
        with self._world.sync_errors():
            rollout = future.result()
        return self._score_prefetched(rollout)

    def _sample_prefetched(self, sampler: Sampler, prompts: Sequence[tuple[int, Prompt]]) -> LocalRollout:
        with stop.after_grace(stop.ASYNC_GRACE_SECONDS):
            return self._sample(sampler, prompts)

    def _score_prefetched(self, rollout: LocalRollout) -> list[ScoredGroup]:
        with stop.after_grace(stop.ASYNC_GRACE_SECONDS):
            return self.score(rollout)
