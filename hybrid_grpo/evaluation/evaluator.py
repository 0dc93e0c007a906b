"""The evaluations of a training run."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from hybrid_grpo.evaluation.rows import sample_rows, score_rows
from hybrid_grpo.job import Job
from hybrid_grpo.reporting.eval_metrics import overall
from hybrid_grpo.reporting.reporter import Reporter
from hybrid_grpo.rewards.scorer import Scorer
from hybrid_grpo.rollout.sampler import Sampler
from hybrid_grpo.runtime import progress
from hybrid_grpo.runtime.world import World


@dataclass(frozen=True)
class Evaluator:
    world: World
    job: Job
    sampling: Callable[[], AbstractContextManager[Sampler]]  # gives the sampler, with the current weights
    scorer: Scorer
    reporter: Reporter

    def run_if_due(self, step: int) -> float | None:
        """`step` counts the steps done, so 0 before the first. Returns the mean reward, the same on every rank."""
        validation = self.job.validation
        if validation is None or not self.job.settings.eval_schedule.is_due(step, self.job.steps):
            return None
        start = time.perf_counter()
        with progress.phase("evaluate", step):
            with self.sampling() as sampler:
                groups = sample_rows(self.world, sampler, validation)
            rows, tally = score_rows(self.world, self.scorer, validation, groups)
        for notice in tally.notices:
            self.reporter.say(notice)
        self.reporter.log_evaluation(step, rows, tally.metrics() | {"time": time.perf_counter() - start})
        return overall(rows).get("reward")
