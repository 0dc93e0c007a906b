"""Prompts go in, and scored groups come out on every rank."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import chain

from hybrid_grpo.engines import Engines
from hybrid_grpo.job import Job
from hybrid_grpo.reporting.reporter import Reporter
from hybrid_grpo.rewards.scorer import HeadStart, Scorer
from hybrid_grpo.rewards.tally import RewardWatch, Tally
from hybrid_grpo.rollout.effort import Effort, effort_metrics
from hybrid_grpo.rollout.groups import sample_groups
from hybrid_grpo.rollout.sampler import Sampler
from hybrid_grpo.runtime.background import in_background
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Group, Metrics, Prompt, ScoredGroup
from hybrid_grpo.runtime.world import World

type Share = tuple[list[Group], HeadStart, Effort]  # one rank's groups, the scores that are under way, the cost


def start_scorer(world: World, job: Job) -> tuple[Scorer, list[str]]:
    """And its notices. It comes before the weights: its mistakes show sooner, and its models' memory is counted."""
    settings = job.settings
    with world.agreeing():
        context = replace(job.rewards, flags=settings.flat(), columns=job.columns, device=str(world.device))
        scorer = Scorer(settings.rewards, context)
        notices = scorer.check(job.every_prompt) if world.is_main else []
        if world.rank % settings.sampler.replica_ranks == 0:  # only a sampler's leader scores
            scorer.start()
            if job.episodes:
                job.episodes.start()
    return scorer, notices


class Rollouts:
    """All ranks make the same calls. A reward or a sampler that stops the run on one rank raises AgreedError on all."""

    def __init__(self, world: World, job: Job, engines: Engines, scorer: Scorer, reporter: Reporter) -> None:
        self._world, self._job, self._engines = world, job, engines
        self._scorer, self._reporter = scorer, reporter
        self._watch = RewardWatch()
        self._tallies: list[Tally] = []
        self._efforts: list[Sequence[Effort]] = []
        self._synced_bytes = 0
        self._ahead: Future[Share] | None = None

    def begin(self, prompts: Sequence[tuple[int, Prompt]], ahead: bool = False) -> Callable[[], list[ScoredGroup]]:
        """Samples with the current weights, and returns the call that scores the groups. Make that call once.

        With `ahead`, a sampler that has devices of its own is still at work when this returns.
        """
        self._wait()
        with self._reporter.timed("sync"):
            self._synced_bytes += self._engines.sync()
        with self._reporter.timed("sample"), self._engines.sampling() as sampler:
            if ahead and self._engines.overlaps:
                self._ahead = in_background(partial(self._sample, sampler, prompts))
                return partial(self._collect, self._ahead)
            with self._world.agreeing():
                return partial(self._score, self._sample(sampler, prompts))

    def sampling(self) -> AbstractContextManager[Sampler]:
        """The sampler for other work, with the current weights."""
        self._wait()
        return self._engines.sampling()

    def report(self) -> Metrics:
        """Says what has gone wrong in the rewards since the last call, and returns the metrics of that time."""
        tally, efforts, synced_bytes = Tally.merged(self._tallies), self._efforts, self._synced_bytes
        self._tallies, self._efforts, self._synced_bytes = [], [], 0
        for notice in self._watch.notices(tally):
            self._reporter.warn(notice)
        return tally.metrics() | effort_metrics(efforts) | {"sync/bytes": synced_bytes}

    def _wait(self) -> None:
        """Until no rank has a request in flight, so that the weights may change. A UserError waits for `_collect`."""
        if self._ahead is not None:
            with self._reporter.timed("sample"):
                if (error := self._ahead.exception()) and not isinstance(error, UserError):
                    raise error  # it has left requests in flight, and a sync would complain only of those
                self._world.barrier()
            self._ahead = None

    def _collect(self, share: Future[Share]) -> list[ScoredGroup]:
        self._wait()
        with self._world.agreeing():
            mine = share.result()
        return self._score(mine)

    def _sample(self, sampler: Sampler, prompts: Sequence[tuple[int, Prompt]]) -> Share:
        job, head_start, effort = self._job, self._scorer.head_start(), Effort()
        groups = sample_groups(
            sampler,
            prompts,
            num_generations=job.settings.batch.num_generations,
            options=job.sampling,
            seed=job.settings.batch.seed,
            tokenizer=job.tokenizer,
            episodes=job.episodes,
            on_group=head_start.add,
            effort=effort,
        )
        return groups, head_start, effort

    def _score(self, share: Share) -> list[ScoredGroup]:
        """On the main thread, where a plugin's function may use signals and the GPU."""
        groups, head_start, effort = share
        with self._reporter.timed("reward"):
            with self._world.agreeing():
                scored = self._scorer.score(groups, head_start)
            shares, tallies, efforts = zip(
                *self._world.gather((scored, self._scorer.take_tally(), effort)), strict=True
            )
        self._tallies += tallies
        self._efforts.append(efforts)
        return sorted(chain(*shares), key=lambda each: each.group.id)
