"""Runs one rollout for the training loop: syncs weights, generates groups and scores them."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain

from hybrid_grpo.distributed.background import in_background
from hybrid_grpo.distributed.world import World
from hybrid_grpo.engines import Engines
from hybrid_grpo.errors import UserError
from hybrid_grpo.job import Job
from hybrid_grpo.records import Group, Metrics, Prompt, ScoredGroup
from hybrid_grpo.reporting.logger import RunLogger
from hybrid_grpo.rewards.manager import PendingRewards, RewardManager, RewardStats, RewardWarnings
from hybrid_grpo.rollout.base import Sampler
from hybrid_grpo.rollout.generate import RolloutStats, rollout_metrics, sample_groups

type Share = tuple[
    list[Group], PendingRewards, RolloutStats
]  # one rank's groups, the scores that are under way, the cost


def start_reward_manager(world: World, job: Job) -> tuple[RewardManager, list[str]]:
    """And its notices. It comes before the weights: its mistakes show sooner, and its models' memory is counted."""
    settings = job.settings
    with world.sync_errors():
        context = replace(job.rewards, flags=settings.flat(), columns=job.columns, device=str(world.device))
        reward_manager = RewardManager(settings.rewards, context)
        notices = reward_manager.check(job.every_prompt) if world.is_main else []
        if world.rank % settings.sampler.replica_ranks == 0:  # only a sampler's leader scores
            reward_manager.start()
            if job.episodes:
                job.episodes.start()
    return reward_manager, notices


class RolloutManager:
    """All ranks make the same calls."""

    def __init__(
        self, world: World, job: Job, engines: Engines, reward_manager: RewardManager, logger: RunLogger
    ) -> None:
        self._world, self._job, self._engines = world, job, engines
        self._reward_manager, self._logger = reward_manager, logger
        self._watch = RewardWarnings()
        self._all_reward_stats: list[RewardStats] = []
        self._replica_stats: list[Sequence[RolloutStats]] = []
        self._synced_bytes = 0
        self._ahead: Future[Share] | None = None

    def begin(self, prompts: Sequence[tuple[int, Prompt]], ahead: bool = False) -> Callable[[], list[ScoredGroup]]:
        """Samples with the current weights, and returns the call that scores the groups. Make that call once.

        With `ahead`, a sampler that has devices of its own is still at work when this returns.
        """
        self._wait()
        with self._logger.timed("sync"):
            self._synced_bytes += self._engines.sync()
        with self._logger.timed("sample"), self._engines.sampling() as sampler:
            if ahead and self._engines.overlaps:
                self._ahead = in_background(partial(self._sample, sampler, prompts))
                return partial(self._collect, self._ahead)
            with self._world.sync_errors():
                return partial(self._score, self._sample(sampler, prompts))

    def sampling(self) -> AbstractContextManager[Sampler]:
        """The sampler for other work, with the current weights."""
        self._wait()
        return self._engines.sampling()

    def report(self) -> Metrics:
        """Says what has gone wrong in the rewards since the last call, and returns the metrics of that time."""
        reward_stats, replica_stats, synced_bytes = (
            RewardStats.merged(self._all_reward_stats),
            self._replica_stats,
            self._synced_bytes,
        )
        self._all_reward_stats, self._replica_stats, self._synced_bytes = [], [], 0
        for notice in self._watch.notices(reward_stats):
            self._logger.warn(notice)
        return reward_stats.metrics() | rollout_metrics(replica_stats) | {"sync/bytes": synced_bytes}

    def _wait(self) -> None:
        """Until no rank has a request in flight, so that the weights may change. A UserError waits for `_collect`."""
        if self._ahead is not None:
            with self._logger.timed("sample"):
                if (error := self._ahead.exception()) and not isinstance(error, UserError):
                    raise error  # it has left requests in flight, and a sync would complain only of those
                self._world.barrier()
            self._ahead = None

    def _collect(self, share: Future[Share]) -> list[ScoredGroup]:
        self._wait()
        with self._world.sync_errors():
            mine = share.result()
        return self._score(mine)

    def _sample(self, sampler: Sampler, prompts: Sequence[tuple[int, Prompt]]) -> Share:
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
        return groups, pending_rewards, stats

    def _score(self, share: Share) -> list[ScoredGroup]:
        """On the main thread, where a plugin's function may use signals and the GPU."""
        groups, pending_rewards, stats = share
        with self._logger.timed("reward"):
            with self._world.sync_errors():
                scored = self._reward_manager.score(groups, pending_rewards)
            shares, all_reward_stats, replica_stats = zip(
                *self._world.gather((scored, self._reward_manager.take_stats(), stats)), strict=True
            )
        self._all_reward_stats += all_reward_stats
        self._replica_stats.append(replica_stats)
        return sorted(chain(*shares), key=lambda each: each.group.id)
