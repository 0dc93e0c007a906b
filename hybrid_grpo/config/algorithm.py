"""The settings that decide the update."""

from typing import Any, Literal

from pydantic import Field, field_validator

from hybrid_grpo.config.group import SettingsGroup


class BatchSettings(SettingsGroup):
    """Batches"""

    num_generations: int = Field(8, ge=2, description="completions per prompt")
    per_device_train_batch_size: int = Field(1, ge=1, description="completions per micro-batch")
    gradient_accumulation_steps: int = Field(1, ge=1, description="micro-batches per process in a step's batch")
    global_batch_size: int | None = Field(
        None, ge=1, description="completions per step; left out: the two flags above times the processes"
    )
    num_train_epochs: float = Field(3.0, gt=0, description="passes over the prompts")
    max_steps: int | None = Field(None, ge=1, description="optimizer steps; overrides --num_train_epochs unless -1")
    seed: int = Field(42, ge=0, description="decides the order of the prompts and every sample")

    @field_validator("max_steps", mode="before")
    @classmethod
    def _minus_one_is_unset(cls, value: Any) -> Any:
        return None if value in (-1, "-1") else value


class SamplingSettings(SettingsGroup):
    """Sampling"""

    max_completion_length: int = Field(512, ge=1, description="most tokens in a completion")
    temperature: float = Field(0.9, ge=0.01, description="also divides the logits in the loss")
    top_p: float = Field(1.0, gt=0, le=1, description="nucleus sampling; 1 is off")
    top_k: int = Field(-1, ge=-1, description="sample among the k likeliest tokens; -1 or 0 is off")


class LossSettings(SettingsGroup):
    """Loss"""

    rlhf_type: Literal["grpo"] = Field("grpo", description="the algorithm")
    loss_type: str = Field("grpo", description="the token loss and its normaliser")
    beta: float = Field(0.04, ge=0, description="weight of the KL term; 0 builds no reference model")
    epsilon: float = Field(0.2, ge=0, description="the ratio is clipped to 1 +- epsilon")
    loss_backend: Literal["auto", "triton", "torch"] = Field(
        "auto", description="auto is triton on a GPU and torch on a CPU, where triton uses its interpreter"
    )


class OptimizerSettings(SettingsGroup):
    """Optimizer"""

    learning_rate: float | None = Field(None, ge=0, description="the schedule's peak; left out: 1e-5")
    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup"] = Field(
        "cosine", description="as in the Hugging Face trainer"
    )
    warmup_ratio: float = Field(0.0, ge=0, le=1, description="share of the steps that warm up")
    adam_beta1: float = Field(0.9, ge=0, lt=1, description="AdamW's first decay")
    adam_beta2: float = Field(0.95, ge=0, lt=1, description="AdamW's second decay")
    adam_epsilon: float = Field(1e-8, gt=0, description="AdamW's epsilon")
    weight_decay: float = Field(0.1, ge=0, description="not applied to biases and norms")
    max_grad_norm: float = Field(1.0, ge=0, description="gradients are clipped to this norm; 0 is off")
