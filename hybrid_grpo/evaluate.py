"""Evaluation on held-out rows, during training and for `hybrid-grpo eval`."""

import json
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import batched, count
from math import ceil
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from hybrid_grpo.distributed import progress
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import show
from hybrid_grpo.job import Job
from hybrid_grpo.job.evaluation import EvalJob
from hybrid_grpo.job.inputs import Validation
from hybrid_grpo.records import Group, Metrics, derive_seed
from hybrid_grpo.reporting.logger import RunLogger
from hybrid_grpo.reporting.metrics import RowResult, by_dataset, format_headline, mean_over_rows
from hybrid_grpo.reporting.terminal import redirect_stdout_to_stderr
from hybrid_grpo.rewards.base import RewardContext
from hybrid_grpo.rewards.manager import RewardManager, RewardStats
from hybrid_grpo.rollout.base import LocalSampler, Sampler, adopt_engine_stream, start_sampler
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
        results = [RowResult.of(scored, validation.settings) for scored in reward_manager.score(groups)]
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


def evaluate(world: World, job: EvalJob) -> None:
    """Run `hybrid-grpo eval` on this rank."""
    validation = job.validation
    context = RewardContext(job.settings.flat(), validation.prompts.columns, str(world.device))
    with redirect_stdout_to_stderr():
        with world.sync_errors():
            reward_manager = RewardManager(job.settings.rewards, context)
            _say(reward_manager.check(validation.prompts) if world.is_main else [])
            if validation.episodes and world.rank % job.settings.sampler.tp_size == 0:
                validation.episodes.start()
        sampler = _load_sampler(world, job)
        with reward_manager:
            with world.sync_errors():
                if sampler.replica.is_leader:
                    reward_manager.start()
            rows, reward_stats = score_rows(world, reward_manager, validation, sample_rows(world, sampler, validation))
    if world.is_main:
        _say(reward_stats.notices)
        _report(job, rows, reward_stats.metrics())
    with redirect_stdout_to_stderr():
        world.barrier()
        sampler.close()


def _load_sampler(world: World, job: EvalJob) -> LocalSampler:
    settings, dtype = job.settings.sampler, getattr(torch, job.settings.torch_dtype)
    lora, factors = job.adapter or (None, None)
    adopt_engine_stream(settings, world.device)
    sampler = start_sampler(job.source, dtype, world, settings, lora=lora)
    job.files.load_into(sampler.weights, world, settings.bucket_bytes)
    if factors and sampler.adapters:
        factors.load_into(sampler.adapters, world, settings.bucket_bytes)
    sampler.weights_changed(0)
    return sampler


def _report(job: EvalJob, rows: Sequence[RowResult], others: Metrics) -> None:
    """Print one JSON line per row and one with the totals, and also write them to --output_dir."""
    datasets, name = by_dataset(rows), job.settings.adapters or job.settings.model
    totals = {"model": name, **others, **mean_over_rows(rows), "datasets": datasets}
    if job.folder:  # first, in case the reader of stdout has gone
        lines = [*(row.line(with_texts=True) for row in rows), totals]
        _say([f"wrote {_write_new(job.folder.path, Path(name).absolute().name, lines)}"])
    for line in [*(row.line(with_texts=job.settings.log_completions) for row in rows), totals]:
        print(json.dumps(line))
    sys.stdout.flush()
    _say(f"{dataset}  {format_headline(metrics)}" for dataset, metrics in datasets.items())


def _write_new(folder: Path, name: str, lines: Sequence[dict[str, Any]]) -> Path:
    """Write the lines to a file with an unused name, and return its path."""
    paths = (folder / f"eval-{name}-{number}.jsonl" for number in count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("x", encoding="ascii") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    return path


def _say(texts: Iterable[str]) -> None:
    for text in texts:
        show(text)
