"""Defaults and rules that span several groups of settings."""

from hybrid_grpo.config.evaluation import EvaluationSettings
from hybrid_grpo.config.model import ModelSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.runtime.errors import UserError

HELD_OUT_SHARE = 0.01


def choose_evaluation(settings: Settings, has_rows: bool) -> tuple[Settings, list[str]]:
    """`has_rows` tells of validation rows that are in memory. Returns notices too."""
    evaluation, schedule = settings.evaluation, settings.eval_schedule
    ratio, notices = evaluation.split_dataset_ratio, []
    if evaluation.val_dataset or has_rows:
        if ratio:
            notices.append("--split_dataset_ratio has no effect with --val_dataset: no row is held out.")
        ratio = 0
    elif schedule.eval_steps or schedule.eval_on_start:
        if ratio == 0:
            raise UserError("--split_dataset_ratio 0 leaves no rows to evaluate on. Raise it, or give --val_dataset.")
        ratio = ratio or HELD_OUT_SHARE
    elif not ratio:
        fields = EvaluationSettings.model_fields.items()
        given = [name for name, field in fields if getattr(evaluation, name) != field.default]
        idle = [name for name in given if name != "split_dataset_ratio"]
        return settings, [f"--{name} has no effect without --val_dataset or --eval_steps." for name in idle]
    chosen = evaluation.chosen(settings.batch.num_generations, settings.sampling.temperature, settings.rewards.names)
    steps = schedule.eval_steps or settings.output.save_steps
    settings = settings.changed(**chosen, split_dataset_ratio=ratio, eval_steps=steps)
    return settings, notices + settings.evaluation.check_sampler(bool(settings.sampler.use_vllm))


def idle_lora_flags(model: ModelSettings) -> list[str]:
    """Returns notices."""
    given = model.model_dump(exclude_defaults=True) if model.tuner_type == "full" else {}
    idle = [name for name in given if name.startswith(("lora_", "target_modules"))]
    return [f"--{name} has no effect with --tuner_type full." for name in idle]
