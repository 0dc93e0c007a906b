"""How a model is measured on prompts that it doesn't train on."""

from pydantic import Field, field_validator

from hybrid_grpo.config.group import SettingsGroup

LEAST_TEMPERATURE = 0.01  # vLLM raises a lower one to this


class EvaluationSettings(SettingsGroup):
    """Evaluation"""

    val_dataset: tuple[str, ...] = Field((), description="prompts to evaluate on, named as for --dataset")
    split_dataset_ratio: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="share of each --dataset held out, if there is no --val_dataset; left out: 0.01 when asked to "
        "evaluate",
    )
    num_generations_eval: int | None = Field(
        None, ge=1, description="completions per row, and the largest k of pass@k; left out: --num_generations"
    )
    eval_temperature: float | None = Field(None, ge=0, description="0 is greedy; left out: --temperature")
    eval_pass_reward: str | None = Field(
        None, description="the reward that decides a pass; left out: accuracy if it is used, else the weighted sum"
    )
    eval_pass_threshold: float = Field(1.0, description="a completion passes with at least this much of that reward")
    per_device_eval_batch_size: int | None = Field(
        None, ge=1, description="completions that transformers samples at once on a rank; vLLM does its own batching"
    )

    @field_validator("eval_temperature")
    @classmethod
    def _greedy_or_usable(cls, value: float | None) -> float | None:
        if value and value < LEAST_TEMPERATURE:
            raise ValueError(f"use 0 for greedy decoding, or at least {LEAST_TEMPERATURE}")
        return value


class EvaluationSchedule(SettingsGroup):
    """When a run evaluates"""

    eval_steps: int | None = Field(
        None, ge=1, description="steps between evaluations, and the last step has one; left out: --save_steps"
    )
    eval_on_start: bool = Field(False, description="also evaluate before the first step")
