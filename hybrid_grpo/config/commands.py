"""The settings of the `convert`, `doctor`, `eval` and `rollout` commands."""

from typing import Literal

from pydantic import AliasChoices, Field, SecretStr, field_validator

from hybrid_grpo.config.algorithm import BatchSettings, EvaluationSettings, SamplingSettings, greedy_or_usable
from hybrid_grpo.config.engines import KEY_VARIABLE, LOOPBACK, USUAL_PORT, CompatibilitySettings, SamplerSettings
from hybrid_grpo.config.flags import OtherSettings
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.config.inputs import DataSettings, EpisodeSettings, RewardSettings


class ConvertSettings(SettingsGroup):
    """Conversion"""

    src: str = Field(min_length=1, description="a Hugging Face model or id, a LoRA adapter, or a Megatron checkpoint")
    dst: str = Field(min_length=1, description="the folder to make")
    to: Literal["hf", "megatron"] = Field("hf", description="safetensors, or Megatron's torch_dist format")
    merge_lora: bool = Field(False, description="add the adapter in SRC to its base model")
    torch_dtype: Literal["bfloat16", "float16", "float32"] | None = Field(
        None, description="the output's dtype; left out: each tensor keeps its own"
    )
    model: str | None = Field(
        None, min_length=1, description="a Megatron checkpoint's config and tokenizer, or the base model of a merge"
    )


CHECK_SECONDS = 300.0
LONG_CHECK_SECONDS = 1200.0  # for a check that compiles a model, or writes or reads gigabytes of weights


class DoctorSettings(SettingsGroup):
    """Checks"""

    output_dir: str = Field(".", min_length=1, description="a folder on the disk that runs will write to")
    model: str | None = Field(
        None,
        min_length=1,
        description="try this model's shape, and the layout that --config gives or plans; left out: a tiny Qwen2",
    )
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="float32 is compared more tightly; left out: bfloat16, or float32 with --model on a CPU"
    )
    tuner_type: Literal["lora", "full"] | None = Field(
        None,
        validation_alias=AliasChoices("tuner_type", "train_type"),
        description="which weights the trial run trains; left out: lora, or full for the tiny model in float32",
    )
    vllm_enforce_eager: bool = Field(False, description="skip vLLM's compilation and CUDA graphs")
    check_timeout: float | None = Field(
        None,
        gt=0,
        le=86400,
        description=f"seconds after which a check counts as hung; left out: {CHECK_SECONDS:g}, and "
        f"{LONG_CHECK_SECONDS:g} for each check of the trial run",
    )
    recipe: OtherSettings = Field(default_factory=OtherSettings)


class EvalSampling(SamplingSettings):
    """Sampling for evaluation"""

    temperature: float = Field(SamplingSettings.model_fields["temperature"].default, ge=0, description="0 is greedy")
    num_generations: int = Field(
        BatchSettings.model_fields["num_generations"].default, ge=1, description="completions per row; 1 if greedy"
    )
    seed: int = Field(BatchSettings.model_fields["seed"].default, ge=0, description="decides every sample")

    _usable = field_validator("temperature")(greedy_or_usable)


class EvalSettings(SettingsGroup):
    """Model and output"""

    model: str = Field(min_length=1, description="a Hugging Face model id, a checkpoint, or a LoRA adapter's folder")
    adapters: str | None = Field(None, min_length=1, description="a LoRA adapter's folder, to put on --model")
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="left out: bfloat16 on a GPU, float32 on a CPU"
    )
    log_completions: bool = Field(False, description="put the prompt and its completions in each row's line")
    output_dir: str | None = Field(None, min_length=1, description="also write the lines to a new file in this folder")
    data: DataSettings
    evaluation: EvaluationSettings
    rewards: RewardSettings
    sampling: EvalSampling
    sampler: SamplerSettings
    compatibility: CompatibilitySettings
    episodes: EpisodeSettings


class RolloutSettings(SettingsGroup):
    """Server"""

    model: str = Field(min_length=1, description="a Hugging Face model id, or a folder")
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="the trainer's; left out: bfloat16 on a GPU, float32 on a CPU"
    )
    host: str = Field(LOOPBACK, min_length=1, description="the address to listen on; any but loopback needs a key")
    port: int = Field(USUAL_PORT, ge=0, le=65535, description="0 takes a free one")
    api_key: SecretStr | None = Field(
        None, exclude=True, description=f"guards every route but /health; left out: {KEY_VARIABLE}, which `ps` hides"
    )
    vllm_max_lora_rank: int = Field(128, ge=0, description="the highest --lora_rank that it has room for; 0 for none")
    dry_run: bool = Field(False, description="check the model and its split, print the settings as JSON, and stop")
    sampler: SamplerSettings
    compatibility: CompatibilitySettings
