"""How a model is measured on prompts that it doesn't train on."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, field_validator

from hybrid_grpo.config.engines import VLLM_MAX_TEMPERATURE
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.runtime.errors import UserError, did_you_mean

LEAST_TEMPERATURE = 0.01  # vLLM raises a lower one to this
VLLM_QUEUE = 4096  # long, since each ends with the GPU waiting for its last few completions


def greedy_or_usable(temperature: float | None) -> float | None:
    if temperature and temperature < LEAST_TEMPERATURE:
        raise ValueError(f"use 0 for greedy decoding, or at least {LEAST_TEMPERATURE}")
    return temperature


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

    _usable = field_validator("eval_temperature")(greedy_or_usable)

    def chosen(self, num_generations: int, temperature: float, rewards: Sequence[str]) -> dict[str, Any]:
        """What was left out of the flags that sample and judge a row, from the flags that they follow."""
        if self.eval_temperature is not None:
            temperature = self.eval_temperature
        if not temperature and (self.num_generations_eval or 1) > 1:
            raise UserError(
                f"--num_generations_eval {self.num_generations_eval} would repeat one greedy completion. "
                "Leave it out, or raise --eval_temperature."
            )
        if (name := self.eval_pass_reward) is not None and name not in rewards:
            raise UserError(
                f"--eval_pass_reward {name} is none of the rewards.{did_you_mean(name, rewards)} "
                f"Use one of: {', '.join(rewards)}."
            )
        return {
            "num_generations_eval": self.num_generations_eval or (num_generations if temperature else 1),
            "eval_temperature": temperature,
            "eval_pass_reward": name or ("accuracy" if "accuracy" in rewards else None),
        }

    def check_sampler(self, use_vllm: bool) -> list[str]:
        """Returns notices."""
        if use_vllm and (self.eval_temperature or 0) > VLLM_MAX_TEMPERATURE:
            raise UserError(
                f"--eval_temperature: vLLM takes at most {VLLM_MAX_TEMPERATURE}. Lower it, or pass --use_vllm false."
            )
        if use_vllm and self.per_device_eval_batch_size:
            return ["--per_device_eval_batch_size has no effect: vLLM samples as many at once as its cache holds."]
        return []

    def at_once(self, use_vllm: bool, default: int) -> int:
        """Completions to give a sampler at a time. transformers holds them all in memory, while vLLM queues them."""
        return VLLM_QUEUE if use_vllm else self.per_device_eval_batch_size or default


class EvaluationSchedule(SettingsGroup):
    """When a run evaluates"""

    eval_steps: int | None = Field(
        None, ge=1, description="steps between evaluations, and the last step has one; left out: --save_steps"
    )
    eval_on_start: bool = Field(False, description="also evaluate before the first step")

    def is_due(self, step: int, last_step: int) -> bool:
        return self.eval_on_start if step == 0 else step % (self.eval_steps or last_step) == 0 or step == last_step
