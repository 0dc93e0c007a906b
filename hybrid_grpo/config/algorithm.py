"""The settings of batches, sampling, the loss, the optimizer and evaluation."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from hybrid_grpo.config.group import SettingsGroup

MIN_TEMPERATURE = 0.01  # vLLM raises any lower temperature to this
VLLM_QUEUE = 4096  # completions per call; large, since each call ends with the GPU waiting for its last few


def _check_interval(steps: float) -> float:
    if steps <= 0 or (steps >= 1 and steps != int(steps)):
        raise ValueError("give a whole number of steps, or a share of the run between 0 and 1")
    return steps if steps < 1 else int(steps)


Interval = Annotated[int | float, AfterValidator(_check_interval)]  # steps, or below 1 a share of the run
type Strategy = Literal["steps", "epoch", "no"]


class BatchSettings(SettingsGroup):
    """Batch sizes and run length"""

    num_generations: int = Field(8, ge=2, description="completions per prompt")
    per_device_train_batch_size: int = Field(
        1, ge=1, description="completions per process in each gradient accumulation step"
    )
    gradient_accumulation_steps: int = Field(1, ge=1, description="multiplies the batch size of an optimizer step")
    global_batch_size: int | None = Field(
        None,
        ge=1,
        description="completions per optimizer step (default: --per_device_train_batch_size x "
        "--gradient_accumulation_steps x processes)",
    )
    steps_per_generation: int | None = Field(
        None,
        ge=1,
        description="accumulation steps whose completions are generated together (default: those of one optimizer "
        "step)",
    )
    generation_batch_size: int | None = Field(
        None, ge=1, description="completions that are generated together; overrides --steps_per_generation"
    )
    num_iterations: int = Field(1, ge=1, description="number of times that each completion is trained on")
    async_generate: bool = Field(False, description="generate the next batch while the current batch trains")
    partial_rollouts: bool = Field(
        False,
        description="train as soon as enough groups have finished, and continue the unfinished completions under the "
        "new weights",
    )
    max_staleness: int = Field(
        4,
        ge=0,
        description="with --partial_rollouts, the most optimizer steps between sampling a token and training on it",
    )
    dynamic_sample: bool = Field(
        False, description="DAPO's dynamic sampling: replace each group whose rewards are all equal with a new group"
    )
    max_resample_times: int = Field(3, ge=1, description="maximum number of extra sampling rounds for --dynamic_sample")
    chord_sft_dataset: tuple[str, ...] = Field((), description="datasets of conversations for CHORD's SFT loss")
    chord_sft_per_device_train_batch_size: int | None = Field(
        None, ge=1, description="SFT rows per process in each gradient accumulation step"
    )
    chord_sft_global_batch_size: int | None = Field(
        None,
        ge=1,
        description="SFT rows per optimizer step (default: from --chord_sft_per_device_train_batch_size, else the "
        "number of prompts per step)",
    )
    num_train_epochs: float = Field(3.0, gt=0, description="number of passes over the prompts")
    max_steps: int | None = Field(
        None, ge=1, description="number of optimizer steps; overrides --num_train_epochs unless it is -1"
    )
    seed: int = Field(42, ge=0, description="random seed for the order of the prompts and for sampling")

    @field_validator("max_steps", mode="before")
    @classmethod
    def _minus_one_is_unset(cls, value: Any) -> Any:
        return None if value in (-1, "-1") else value


class SamplingSettings(SettingsGroup):
    """Sampling"""

    max_completion_length: int = Field(512, ge=1, description="maximum number of tokens in a completion")
    temperature: float = Field(0.9, ge=0.01, description="sampling temperature; the loss divides the logits by it too")
    top_p: float = Field(1.0, gt=0, le=1, description="nucleus sampling threshold; 1 turns it off")
    top_k: int = Field(-1, ge=-1, description="sample from the k most likely tokens; -1 or 0 turns it off")
    stop_words: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        (), description="a completion ends with the token that completes one of these strings, and keeps that token"
    )


class LossSettings(SettingsGroup):
    """Advantages and loss"""

    rlhf_type: Literal["grpo"] = Field("grpo", description="the RL algorithm")
    advantage_estimator: str = Field(
        "grpo", description="how advantages are computed, such as grpo, rloo or reinforce_plus_plus"
    )
    scale_rewards: Literal["group", "batch", "none", "gdpo"] | None = Field(
        None,
        description="which standard deviation the advantages are divided by (default: set by --advantage_estimator)",
    )
    gdpo_epsilon: float = Field(
        1e-8, gt=0, description="added to the standard deviations with --scale_rewards gdpo; TRL uses 1e-4"
    )
    loss_type: str = Field("grpo", description="the policy loss and its normalization, such as grpo, dapo or cispo")
    epsilon: float = Field(0.2, ge=0, description="the probability ratio is clipped below at 1 - epsilon")
    epsilon_high: float | None = Field(
        None,
        ge=0,
        description="the probability ratio is clipped above at 1 + this value (default: --epsilon; for cispo, a cap"
        " of 5)",
    )
    delta: float | None = Field(
        None, gt=0, description="upper limit on the probability ratio where the advantage is negative"
    )
    tau_pos: float = Field(1.0, gt=0, description="temperature of SAPO's soft gate for positive advantages")
    tau_neg: float = Field(1.05, gt=0, description="temperature of SAPO's soft gate for the other advantages")
    importance_sampling_level: Literal["token", "sequence", "sequence_token"] = Field(
        "token", description="compute one probability ratio per token, or one per completion (GSPO)"
    )
    rollout_importance_sampling_mode: str | None = Field(
        None,
        description="correct for the mismatch between the sampler's and the trainer's probabilities, such as "
        "token_truncate or sequence_mask, or none (default: token_truncate where vLLM runs an FP8 model on a GPU, "
        "else none)",
    )
    rollout_importance_sampling_threshold: float = Field(
        2.0, gt=0, description="largest importance weight of that correction"
    )
    rollout_importance_sampling_floor: float = Field(
        0.0, ge=0, description="smallest importance weight of that correction"
    )
    overlong_filter: bool = Field(False, description="exclude completions that reach the length limit from the loss")
    beta: float = Field(0.04, ge=0, description="weight of the KL penalty; with 0, no reference model is loaded")
    entropy_coef: float = Field(
        0.0, description="weight of the entropy bonus: the mean token entropy is subtracted from the loss"
    )
    kl_in_reward: bool | None = Field(
        None,
        description="subtract the KL penalty from the reward instead of adding it to the loss (default: set by "
        "--advantage_estimator)",
    )
    use_bias_correction_kl: bool = Field(
        False, description="multiply each token's KL term by its unclipped probability ratio, as TRL does"
    )
    chord_mu_peak: float = Field(0.9, ge=0, le=1, description="weight of CHORD's SFT loss at the end of its warm-up")
    chord_mu_valley: float = Field(0.05, ge=0, le=1, description="weight of CHORD's SFT loss at the end of its decay")
    chord_mu_warmup_steps: int = Field(0, ge=0, description="steps over which that weight rises from 0")
    chord_mu_decay_steps: int = Field(200, ge=0, description="steps of that weight's cosine decay")
    chord_enable_phi_function: bool = Field(
        False, description="weight each SFT token by p (1 - p), where p is its probability"
    )
    loss_backend: Literal["auto", "triton", "torch"] = Field(
        "auto",
        description="implementation of the fused loss; auto is triton on a GPU and torch on a CPU, where triton "
        "would run in its interpreter",
    )


class OptimizerSettings(SettingsGroup):
    """Optimizer"""

    learning_rate: float | None = Field(
        None, ge=0, description="peak learning rate (default: 1e-4 with LoRA, else 1e-5)"
    )
    lr_scheduler_type: Literal["cosine", "linear", "constant", "constant_with_warmup", "cosine_with_min_lr"] = Field(
        "cosine", description="learning rate schedule, as in the Hugging Face trainer"
    )
    min_lr: float | None = Field(None, ge=0, description="the learning rate at which cosine_with_min_lr ends")
    min_lr_rate: float | None = Field(None, ge=0, le=1, description="--min_lr as a fraction of --learning_rate")
    warmup_ratio: float = Field(0.0, ge=0, le=1, description="fraction of the steps used for warm-up")
    warmup_steps: int = Field(0, ge=0, description="number of warm-up steps; overrides --warmup_ratio unless it is 0")
    adam_beta1: float = Field(0.9, ge=0, lt=1, description="AdamW's beta1")
    adam_beta2: float = Field(0.95, ge=0, lt=1, description="AdamW's beta2")
    adam_epsilon: float = Field(1e-8, gt=0, description="AdamW's epsilon")
    weight_decay: float = Field(0.1, ge=0, description="AdamW's weight decay; not applied to biases and norms")
    max_grad_norm: float = Field(1.0, ge=0, description="gradients are clipped to this norm; 0 turns clipping off")

    @model_validator(mode="after")
    def _has_one_minimum(self) -> Self:
        if self.lr_scheduler_type == "cosine_with_min_lr" and (self.min_lr is None) == (self.min_lr_rate is None):
            raise ValueError("--lr_scheduler_type cosine_with_min_lr needs either --min_lr or --min_lr_rate. Give one.")
        return self


def check_temperature(temperature: float | None) -> float | None:
    """Validate a temperature that may also be 0, for greedy decoding."""
    if temperature and temperature < MIN_TEMPERATURE:
        raise ValueError(f"use 0 for greedy decoding, or at least {MIN_TEMPERATURE}")
    return temperature


class EvaluationSettings(SettingsGroup):
    """Evaluation"""

    val_dataset: tuple[str, ...] = Field((), description="datasets to evaluate on, in the same form as --dataset")
    split_dataset_ratio: float | None = Field(
        None,
        ge=0,
        lt=1,
        description="fraction of each --dataset to hold out if there is no --val_dataset (default: 0.01 with "
        "--eval_steps or --eval_on_start)",
    )
    num_generations_eval: int | None = Field(
        None,
        ge=1,
        description="completions per validation row, and the largest k of pass@k (default: --num_generations)",
    )
    eval_temperature: float | None = Field(
        None, ge=0, description="sampling temperature for evaluation; 0 is greedy (default: --temperature)"
    )
    eval_top_p: float | None = Field(
        None, gt=0, le=1, description="nucleus sampling threshold for evaluation (default: --top_p)"
    )
    eval_max_completion_length: int | None = Field(
        None, ge=1, description="maximum number of tokens in an evaluated completion (default: --max_completion_length)"
    )
    eval_pass_reward: str | None = Field(
        None,
        description="the reward that decides whether a completion passes, or REWARD/KEY for a key of its dict "
        "(default: accuracy if it is used, else the weighted sum)",
    )
    eval_pass_threshold: float = Field(1.0, description="a completion passes if that reward is at least this value")
    per_device_eval_batch_size: int | None = Field(
        None, ge=1, description="completions per rank that transformers generates at once; vLLM does its own batching"
    )

    _check_temperature = field_validator("eval_temperature")(check_temperature)

    def at_once(self, use_vllm: bool, default: int) -> int:
        """Return how many completions to give a sampler at a time.

        transformers holds them all in memory, while vLLM queues them.
        """
        return VLLM_QUEUE if use_vllm else self.per_device_eval_batch_size or default


class EvaluationSchedule(SettingsGroup):
    """Evaluation schedule"""

    eval_steps: Interval | None = Field(
        None,
        description="steps between evaluations, or below 1 a share of the run; the last step is always evaluated "
        "(default: --save_steps)",
    )
    eval_strategy: Strategy | None = Field(
        None, description="evaluate every --eval_steps, once an epoch, or not at all (default: as the checkpoints)"
    )
    eval_on_start: bool = Field(False, description="also evaluate before the first step")

    def is_due(self, step: int, last_step: int) -> bool:
        """Return whether to evaluate after this step. Step 0 is the start of the run."""
        return self.eval_on_start if step == 0 else step % (self.eval_steps or last_step) == 0 or step == last_step
