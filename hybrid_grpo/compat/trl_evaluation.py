"""`GRPOTrainer.evaluate` outside the training. It samples with transformers, since vLLM starts once in a process."""

from contextlib import closing
from dataclasses import replace
from typing import Any

from hybrid_grpo.config.commands import EvalSettings
from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.config.flags import flags_of, validated
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.launch import once_per_node
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError, collect_notices, notify, show
from hybrid_grpo.evaluate import sample_rows, score_rows
from hybrid_grpo.job import InMemory
from hybrid_grpo.job.evaluation import load_sampler, prepare
from hybrid_grpo.records import Metrics
from hybrid_grpo.reporting.metrics import by_dataset, data_source_metrics, flatten_by_dataset, mean_over_rows
from hybrid_grpo.rewards.manager import RewardManager


def evaluate(world: World, settings: Settings, given: InMemory, model: str, adapter: str | None) -> Metrics:
    """Evaluate a model's files as the training would, and return the metrics on every rank."""
    if settings.sampler.use_vllm and world.is_main:
        notify(
            "evaluate() samples with transformers, and each rank holds the whole model. `hybrid-grpo eval` has vLLM."
        )
    asked = _eval_settings(settings, model, adapter)
    job = once_per_node(world, lambda: prepare(asked, world.size, world.local_size, given))
    validation = job.validation
    context = replace(
        given.rewards, flags=settings.flat(), columns=validation.prompts.columns, device=str(world.device)
    )
    with world.sync_errors(), collect_notices():
        reward_manager = RewardManager(job.settings.rewards, context)
    with reward_manager, closing(load_sampler(world, job)) as sampler:
        with world.sync_errors():
            reward_manager.start()
            if validation.episodes:
                validation.episodes.start(reward_manager.environments)
        rows, reward_stats = score_rows(world, reward_manager, validation, sample_rows(world, sampler, validation))
    for notice in reward_stats.notices if world.is_main else ():
        show(notice)
    metrics = reward_stats.metrics() | mean_over_rows(rows) | data_source_metrics(rows)
    return metrics | flatten_by_dataset(by_dataset(rows))


def _eval_settings(settings: Settings, model: str, adapter: str | None) -> EvalSettings:
    """Return the settings of `hybrid-grpo eval` that match the training's, but for the sampler."""
    names = {flag.name: flag.name for flag in flags_of(EvalSettings)}
    shared = names.keys() - {*SamplerSettings.model_fields, "output_dir", "adapters"}
    flags = {name: value for name, value in settings.flat().items() if name in shared and value is not None}
    return validated(EvalSettings, flags | {"model": model, "adapters": adapter, "use_vllm": False}, names)


def on_eval_rows(settings: Settings, given: InMemory, rows: Any, is_own: bool) -> tuple[Settings, InMemory]:
    """Return the settings and inputs for an evaluation of `rows`. With `is_own`, GRPOConfig's rows count too."""
    if not is_own:
        settings = settings.changed(val_dataset=())
    if rows is not None or settings.evaluation.val_dataset:
        return settings.changed(dataset=(), split_dataset_ratio=0), replace(given, train=None, validation=rows)
    if not settings.evaluation.split_dataset_ratio:
        raise UserError("There are no rows to evaluate on. Give eval_dataset to GRPOTrainer, or to evaluate().")
    return settings, given
