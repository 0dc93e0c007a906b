"""Evaluation on held-out rows, during training. `hybrid-grpo eval` samples and scores in the same way."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import batched
from math import ceil

from tqdm import tqdm

from hybrid_grpo.distributed import progress, stop
from hybrid_grpo.distributed.world import World
from hybrid_grpo.job import Job
from hybrid_grpo.job.inputs import Validation
from hybrid_grpo.records import Group, derive_seed
from hybrid_grpo.reporting.logger import RunLogger
from hybrid_grpo.reporting.metrics import RowResult, mean_over_rows
from hybrid_grpo.rewards.manager import RewardManager, RewardStats
from hybrid_grpo.rollout.base import Sampler
from hybrid_grpo.rollout.generate import sample_groups


def sample_rows(world: World, sampler: Sampler, validation: Validation) -> list[Group]:
    """Sample this rank's part of the validation rows.

    A row's seeds depend only on the row, so every evaluation uses the same random numbers.
    """
    generations = validation.settings.num_generations_eval
    prompts = [(derive_seed(prompt.row, *prompt.ids), prompt) for prompt in validation.prompts]
    groups = []
    hidden = None if world.is_main else True  # with None, tqdm shows the bar only on a terminal
    with tqdm(total=len(prompts), desc="eval", unit="row", disable=hidden, leave=False) as bar:
        for part in batched(prompts, ceil(validation.at_once / generations) * sampler.replica.count):
            with world.sync_errors():
                groups += sample_groups(
                    sampler,
                    part,
                    num_generations=generations,
                    options=validation.sampling,
                    seed=derive_seed(validation.seed, "evaluation"),
                    tokenizer=validation.tokenizer,
                    episodes=validation.episodes,
                )
            bar.update(len(part))
    return groups


def score_rows(
    world: World, reward_manager: RewardManager, validation: Validation, groups: list[Group]
) -> tuple[list[RowResult], RewardStats]:
    """Score this rank's groups, and return the results of all ranks in the order of the prompts."""
    with world.sync_errors():
        scored = stop.run_interruptibly(lambda: reward_manager.score(groups))
        results = [RowResult.of(group, validation.settings) for group in scored]
    shares, all_reward_stats = zip(*world.gather((results, reward_manager.take_stats())), strict=True)
    rows = {(row.dataset, row.row): row for share in shares for row in share}
    return [rows[prompt.dataset, prompt.row] for prompt in validation.prompts], RewardStats.merged(all_reward_stats)


@dataclass(frozen=True)
class Evaluator:
    """Runs the evaluations of a training run."""

    world: World
    job: Job
    sampling: Callable[[], AbstractContextManager[Sampler]]  # gives the sampler, with the current weights
    reward_manager: RewardManager
    logger: RunLogger

    def run_if_due(self, step: int) -> float | None:
        """Evaluate if the schedule says so, and return the mean reward on every rank. `step` is 0 at the start."""
        is_due = self.job.validation and self.job.settings.eval_schedule.is_due(step, self.job.steps)
        return self.run(step) if is_due else None

    def run(self, step: int) -> float | None:
        """Evaluate now, and return the mean reward on every rank. The job must have validation rows."""
        validation = self.job.validation
        assert validation
        start = time.perf_counter()
        with progress.phase("evaluate", step):
            with self.sampling() as sampler:
                groups = sample_rows(self.world, sampler, validation)
            rows, reward_stats = score_rows(self.world, self.reward_manager, validation, groups)
        for notice in reward_stats.notices:
            self.logger.say(notice)
        self.logger.log_evaluation(step, rows, reward_stats.metrics() | {"time": time.perf_counter() - start})
        return mean_over_rows(rows).get("reward")
