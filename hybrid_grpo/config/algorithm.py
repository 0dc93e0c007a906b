"""The settings of batches, sampling, the loss, the optimizer and evaluation."""

from typing import Any, Literal

from pydantic import Field, field_validator

from hybrid_grpo.config.group import SettingsGroup


class BatchSettings(SettingsGroup):
    """Batches"""

    num_generations: int = Field(8, ge=2, description="completions per prompt")
    per_device_train_batch_size: int = Field(1, ge=1, description="completions per process and accumulation step")
    gradient_accumulation_steps: int = Field(1, ge=1, description="multiplies the batch of a step")
    global_batch_size: int | None = Field(
        None, ge=1, description="completions per step; left out: the two flags above times the processes"
    )
    steps_per_generation: int | None = Field(
        None, ge=1, description="accumulation steps that are sampled at once; left out: those of one optimizer step"
    )
    generation_batch_size: int | None = Field(
        None, ge=1, description="completions that are sampled at once; overrides --steps_per_generation"
    )
    num_iterations: int = Field(1, ge=1, description="times that each completion is trained on")
    async_generate: bool = Field(False, description="sample the next batch while this one trains")
    dynamic_sample: bool = Field(False, description="replace groups whose rewards are all equal with new ones")
    max_resample_times: int = Field(3, ge=1, description="most extra rounds of sampling for --dynamic_sample")
    chord_sft_dataset: tuple[str, ...] = Field((), description="conversations for CHORD's supervised term")
    chord_sft_per_device_train_batch_size: int | None = Field(
        None, ge=1, description="supervised rows per process and accumulation step"
    )
    chord_sft_global_batch_size: int | None = Field(
        None, ge=1, description="supervised rows per step; left out: from the flag above, else as many as prompts"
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
    """Advantages and loss"""

    rlhf_type: Literal["grpo"] = Field("grpo", description="the algorithm")
    advantage_estimator: str = Field("grpo", description="the baseline, such as grpo, rloo or reinforce_plus_plus")
    scale_rewards: Literal["group", "batch", "none", "gdpo"] | None = Field(
        None, description="which standard deviation divides the advantages; left out: the estimator's choice"
    )
    gdpo_epsilon: float = Field(1e-8, gt=0, description="added to gdpo's standard deviations; TRL's is 1e-4")
    loss_type: str = Field("grpo", description="the token loss and its normaliser, such as grpo, dapo or cispo")
    epsilon: float = Field(0.2, ge=0, description="the ratio is clipped below at 1 - epsilon")
    epsilon_high: float | None = Field(
        None, ge=0, description="the ratio is clipped above at 1 + this; left out: --epsilon, or a cap of 5 for cispo"
    )
    delta: float | None = Field(None, gt=0, description="caps the ratio where the advantage is negative")
    tau_pos: float = Field(1.0, gt=0, description="steepness of sapo's gate where the advantage is positive")
    tau_neg: float = Field(1.05, gt=0, description="steepness of sapo's gate elsewhere")
    importance_sampling_level: Literal["token", "sequence", "sequence_token"] = Field(
        "token", description="a ratio per token, or one per completion (GSPO)"
    )
    rollout_importance_sampling_mode: str | None = Field(
        None, description="corrects for the sampler's probabilities, such as token_truncate or sequence_mask"
    )
    rollout_importance_sampling_threshold: float = Field(2.0, gt=0, description="the correction's largest weight")
    rollout_importance_sampling_floor: float = Field(0.0, ge=0, description="the correction's smallest weight")
    overlong_filter: bool = Field(False, description="completions that hit the length limit have no loss")
    beta: float = Field(0.04, ge=0, description="weight of the KL term; 0 builds no reference model")
    kl_in_reward: bool | None = Field(
        None, description="take the KL off the reward, and not in the loss; left out: the estimator's choice"
    )
    use_bias_correction_kl: bool = Field(False, description="TRL's KL term: times the token's ratio, with no limit")
    chord_mu_peak: float = Field(0.9, ge=0, le=1, description="the supervised term's share after the warm-up")
    chord_mu_valley: float = Field(0.05, ge=0, le=1, description="the supervised term's share after the decay")
    chord_mu_warmup_steps: int = Field(0, ge=0, description="steps in which that share rises from 0")
    chord_mu_decay_steps: int = Field(200, ge=0, description="steps in which that share falls along a cosine")
    chord_enable_phi_function: bool = Field(False, description="weight each supervised token by p (1 - p)")
    loss_backend: Literal["auto", "triton", "torch"] = Field(
        "auto", description="auto is triton on a GPU and torch on a CPU, where triton uses its interpreter"
    )


class OptimizerSettings(SettingsGroup):
    """Optimizer"""

    learning_rate: float | None = Field(
        None, ge=0, description="the schedule's peak; left out: 1e-4 with LoRA, else 1e-5"
    )
    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup"] = Field(
        "cosine", description="as in the Hugging Face trainer"
    )
    warmup_ratio: float = Field(0.0, ge=0, le=1, description="share of the steps that warm up")
    warmup_steps: int = Field(0, ge=0, description="steps that warm up; overrides --warmup_ratio unless 0")
    adam_beta1: float = Field(0.9, ge=0, lt=1, description="AdamW's first decay")
    adam_beta2: float = Field(0.95, ge=0, lt=1, description="AdamW's second decay")
    adam_epsilon: float = Field(1e-8, gt=0, description="AdamW's epsilon")
    weight_decay: float = Field(0.1, ge=0, description="not applied to biases and norms")
    max_grad_norm: float = Field(1.0, ge=0, description="gradients are clipped to this norm; 0 is off")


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
