"""Prompts go in, and scored groups come out on every rank."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain

from hybrid_grpo.colocation import Colocation
from hybrid_grpo.job import Job
from hybrid_grpo.reporting.reporter import Reporter
from hybrid_grpo.rewards.scorer import Scorer
from hybrid_grpo.rewards.tally import RewardWatch, Tally
from hybrid_grpo.rollout.groups import sample_groups
from hybrid_grpo.runtime.records import Metrics, Prompt, ScoredGroup
from hybrid_grpo.runtime.world import World


def start_scorer(world: World, job: Job) -> tuple[Scorer, list[str]]:
    """And its notices. It comes before the weights: its mistakes show sooner, and its models' memory is counted."""
    settings = job.settings
    with world.agreeing():
        context = replace(job.rewards, flags=settings.flat(), columns=job.columns, device=str(world.device))
        scorer = Scorer(settings.rewards, context)
        notices = scorer.check(job.every_prompt) if world.is_main else []
        if world.rank % (settings.sampler.vllm_tensor_parallel_size or 1) == 0:  # only a sampler's leader scores
            scorer.start()
    return scorer, notices


class Rollouts:
    def __init__(self, world: World, job: Job, colocation: Colocation, scorer: Scorer, reporter: Reporter) -> None:
        self._world, self._job, self._colocation = world, job, colocation
        self._scorer, self._reporter = scorer, reporter
        self._watch = RewardWatch()
        self._tallies: list[Tally] = []
        self._synced_bytes = 0

    def __call__(self, prompts: Sequence[tuple[int, Prompt]]) -> list[ScoredGroup]:
        """A reward that stops the run on one rank raises AgreedError on all."""
        job, timed = self._job, self._reporter.timed
        with timed("sync"):
            self._synced_bytes += self._colocation.sync()
        with timed("sample"), self._colocation.sampling() as sampler:
            groups = sample_groups(
                sampler,
                prompts,
                num_generations=job.settings.batch.num_generations,
                options=job.sampling,
                seed=job.settings.batch.seed,
                tokenizer=job.tokenizer,
            )
        with timed("reward"):
            with self._world.agreeing():
                scored = self._scorer.score(groups)
            shares, tallies = zip(*self._world.gather((scored, self._scorer.take_tally())), strict=True)
        self._tallies += tallies
        return list(chain(*shares))

    def report(self) -> Metrics:
        """Says what has gone wrong in the rewards since the last call, and returns the metrics of that time."""
        tally, synced_bytes = Tally.merged(self._tallies), self._synced_bytes
        self._tallies, self._synced_bytes = [], 0
        for notice in self._watch.notices(tally):
            self._reporter.say(notice)
        return tally.metrics() | {"sync/bytes": synced_bytes}
