"""Every setting of a run. A field's name is its flag, and each part of the trainer takes one group.

None means "chosen for you": planning fills it in before a run starts.
"""

from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, field_validator, model_validator


class SettingsGroup(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class ModelSettings(SettingsGroup):
    """Model"""

    model: str = Field(min_length=1, description="a Hugging Face model id, or a folder of safetensors")
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="bfloat16 keeps float32 master weights; left out: bfloat16 on a GPU, float32 on a CPU"
    )
    tuner_type: Literal["full"] = Field(
        "full", validation_alias=AliasChoices("tuner_type", "train_type"), description="which weights are trained"
    )
    lora_dropout: float = Field(0.0, ge=0, le=0, description="full fine-tuning has no adapters, so only 0 is taken")


class DataSettings(SettingsGroup):
    """Data"""

    dataset: tuple[str, ...] = Field(min_length=1, description="JSONL files or Hugging Face datasets (name[:subset])")
    system: str | None = Field(None, description="system prompt for rows that have none: the text, or a .txt file")
    max_length: int | None = Field(
        None, ge=1, description="longer prompts are dropped; left out: the model's limit less the completion"
    )


class RewardSettings(SettingsGroup):
    """Rewards"""

    reward_funcs: tuple[str, ...] = Field(min_length=1, description="accuracy, format, or a plugin's functions")
    reward_weights: tuple[float, ...] | None = Field(None, description="one weight per function; left out: 1 each")
    external_plugins: tuple[str, ...] = Field((), description="Python files that define reward functions")

    @model_validator(mode="after")
    def _one_weight_per_function(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward_funcs):
            raise ValueError(
                f"--reward_weights has {len(self.reward_weights)} values for {len(self.reward_funcs)} "
                "--reward_funcs. Give one weight per function."
            )
        return self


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


class SamplerSettings(SettingsGroup):
    """Sampler"""

    use_vllm: bool | None = Field(None, description="left out: vLLM on a GPU where it is installed, else transformers")
    vllm_mode: Literal["colocate"] = Field("colocate", description="vLLM runs in the trainer's processes")
    vllm_tensor_parallel_size: int | None = Field(None, ge=1, description="left out: the trainer's")
    vllm_gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="share of a GPU for vLLM's allocations; left out: the KV cache is sized for you"
    )
    vllm_max_model_len: int | None = Field(
        None, ge=2, description="most tokens in a prompt and its completion; left out: what the data needs"
    )
    vllm_enforce_eager: bool = Field(False, description="skip vLLM's compilation and CUDA graphs")
    sync_bucket_mb: float = Field(256.0, ge=0.001, description="MiB per rank for weights on their way between layouts")

    @property
    def bucket_bytes(self) -> int:
        return int(self.sync_bucket_mb * 2**20)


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


class ParallelSettings(SettingsGroup):
    """Trainer layout (data parallelism is what remains)"""

    tensor_model_parallel_size: int | None = Field(None, ge=1, description="ranks that split each layer; left out: 1")
    pipeline_model_parallel_size: int | None = Field(None, ge=1, description="stages of layers; left out: 1")
    sequence_parallel: bool | None = Field(None, description="split activations over the TP ranks; left out: false")
    gradient_checkpointing: bool = Field(True, description="recompute each layer's activations in the backward pass")


class OutputSettings(SettingsGroup):
    """Output"""

    output_dir: str | None = Field(None, min_length=1, description="the run's folder; left out: output/<model name>")
    logging_steps: int = Field(5, ge=1, description="steps between lines of logging.jsonl")
    save_steps: int = Field(500, ge=1, description="steps between checkpoints; the last step is always saved")
    log_completions: bool = Field(False, description="write completions.jsonl")


class Settings(SettingsGroup):
    model: ModelSettings
    data: DataSettings
    rewards: RewardSettings
    batch: BatchSettings
    sampling: SamplingSettings
    sampler: SamplerSettings
    loss: LossSettings
    optimizer: OptimizerSettings
    parallel: ParallelSettings
    output: OutputSettings

    def flat(self) -> dict[str, Any]:
        """Every setting under its flag's name, as JSON values."""
        return {name: value for group in self.model_dump(mode="json").values() for name, value in group.items()}

    def changed(self, **values: Any) -> "Settings":
        """A copy with some flags set anew."""
        return Settings.from_flat(self.flat() | values)

    @classmethod
    def groups(cls) -> dict[str, Any]:
        return {name: field.annotation for name, field in cls.model_fields.items()}

    @classmethod
    def from_flat(cls, values: dict[str, Any]) -> "Settings":
        groups = cls.groups()
        owners = {flag: name for name, group in groups.items() for flag in group.model_fields}
        nested: dict[str, dict[str, Any]] = {name: {} for name in groups}
        for flag, value in values.items():
            nested[owners[flag]][flag] = value
        return cls.model_validate(nested)
