"""Evaluates a model straight from its files, with a sampler and no trainer. Every rank runs it."""

import json
import sys
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import Any

import torch

from hybrid_grpo.evaluation.job import EvalJob
from hybrid_grpo.evaluation.rows import sample_rows, score_rows
from hybrid_grpo.reporting.eval_metrics import RowResult, by_dataset, headline, overall
from hybrid_grpo.reporting.stdout import prints_to_stderr
from hybrid_grpo.rewards.reward import RewardContext
from hybrid_grpo.rewards.scorer import Scorer
from hybrid_grpo.rollout.engines import adopt_engine_stream, start_sampler
from hybrid_grpo.rollout.sampler import LocalSampler
from hybrid_grpo.runtime.records import Metrics
from hybrid_grpo.runtime.world import World


def evaluate(world: World, job: EvalJob) -> None:
    validation = job.validation
    context = RewardContext(job.settings.flat(), validation.prompts.columns, str(world.device))
    with prints_to_stderr():
        with world.agreeing():
            scorer = Scorer(job.settings.rewards, context)
            _say(scorer.check(validation.prompts) if world.is_main else [])
            if validation.episodes and world.rank % (job.settings.sampler.vllm_tensor_parallel_size or 1) == 0:
                validation.episodes.start()
        sampler = _loaded_sampler(world, job)
        with scorer:
            with world.agreeing():
                if sampler.replica.is_leader:
                    scorer.start()
            rows, tally = score_rows(world, scorer, validation, sample_rows(world, sampler, validation))
    if world.is_main:
        _say(tally.notices)
        _report(job, rows, tally.metrics())
    with prints_to_stderr():
        world.barrier()
        sampler.close()


def _loaded_sampler(world: World, job: EvalJob) -> LocalSampler:
    settings, dtype = job.settings.sampler, getattr(torch, str(job.settings.torch_dtype))
    lora, factors = job.adapter or (None, None)
    adopt_engine_stream(settings, world.device)
    sampler = start_sampler(job.source, dtype, world, settings, lora=lora)
    job.files.load_into(sampler.weights, world, settings.bucket_bytes)
    if factors and sampler.adapters:
        factors.load_into(sampler.adapters, world, settings.bucket_bytes)
    sampler.weights_changed(0)
    return sampler


def _report(job: EvalJob, rows: Sequence[RowResult], others: Metrics) -> None:
    """A line for each row, and then one for the whole."""
    datasets, name = by_dataset(rows), job.settings.adapters or job.settings.model
    whole = {"model": name, **others, **overall(rows), "datasets": datasets}
    if job.folder:  # first, in case the reader of stdout has gone
        lines = [*(row.line(with_texts=True) for row in rows), whole]
        _say([f"wrote {_write_new(job.folder.path, Path(name).absolute().name, lines)}"])
    for line in [*(row.line(with_texts=job.settings.log_completions) for row in rows), whole]:
        print(json.dumps(line))
    sys.stdout.flush()
    _say(f"{dataset}  {headline(metrics)}" for dataset, metrics in datasets.items())


def _write_new(folder: Path, name: str, lines: Sequence[dict[str, Any]]) -> Path:
    paths = (folder / f"eval-{name}-{number}.jsonl" for number in count(1))
    path = next(path for path in paths if not path.exists())
    with path.open("x", encoding="ascii") as file:
        file.writelines(json.dumps(line) + "\n" for line in lines)
    return path


def _say(texts: Iterable[str]) -> None:
    for text in texts:
        print(text, file=sys.stderr)
