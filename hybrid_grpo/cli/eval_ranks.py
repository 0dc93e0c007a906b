"""What the ranks of `hybrid-grpo eval` do: sample and score each model in turn, and report its results."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import show
from hybrid_grpo.evaluate import sample_rows, score_rows
from hybrid_grpo.job.evaluation import EvalJob, load_sampler, load_weights
from hybrid_grpo.records import Metrics
from hybrid_grpo.reporting.metrics import RowResult, by_dataset, data_source_metrics, format_headline, mean_over_rows
from hybrid_grpo.reporting.terminal import redirect_stdout_to_stderr
from hybrid_grpo.rewards.base import RewardContext
from hybrid_grpo.rewards.manager import RewardManager


def evaluate(world: World, job: EvalJob, name_lines: bool) -> None:
    """Evaluate the job's models on this rank, with one sampler. With `name_lines`, each line names its model."""
    validation = job.validation
    context = RewardContext(job.settings.flat(), validation.prompts.columns, str(world.device))
    with redirect_stdout_to_stderr():
        with world.sync_errors():
            reward_manager = RewardManager(job.settings.rewards, context)
            _say(reward_manager.check(validation.prompts) if world.is_main else [])
            if validation.episodes and world.rank % job.settings.sampler.tp_size == 0:
                validation.episodes.start(reward_manager.environments)
        sampler = load_sampler(world, job)
    with ExitStack() as rewards:
        rewards.enter_context(reward_manager)
        with redirect_stdout_to_stderr(), world.sync_errors():
            if sampler.replica.is_leader:
                reward_manager.start()
        for index, model in enumerate(job.models):
            with redirect_stdout_to_stderr():
                if index:
                    load_weights(world, job, sampler, index)
                groups = sample_rows(world, sampler, validation)
                rows, reward_stats = score_rows(world, reward_manager, validation, groups)
            if world.is_main:
                _say(reward_stats.notices)
                _report(job, model.name, rows, reward_stats.metrics(), name_lines)
        with redirect_stdout_to_stderr():
            rewards.close()
            world.barrier()
            sampler.close()


def _report(job: EvalJob, name: str, rows: Sequence[RowResult], others: Metrics, name_lines: bool) -> None:
    """Print one JSON line per row and one with the totals, and also write them to --output_dir."""
    datasets, label = by_dataset(rows), {"model": name} if name_lines else {}
    totals = {"model": name, **others, **mean_over_rows(rows), **data_source_metrics(rows), "datasets": datasets}
    if job.folder:  # first, in case the reader of stdout has gone
        lines = [*(row.line(with_texts=True) for row in rows), totals]
        show(f"wrote {_write_new(job.folder.path, Path(name).absolute().name, lines)}")
    for line in [*(label | row.line(with_texts=job.settings.log_completions) for row in rows), totals]:
        print(json.dumps(line))
    sys.stdout.flush()
    _say("  ".join([*label.values(), dataset, format_headline(metrics)]) for dataset, metrics in datasets.items())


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
