"""The settings of the `convert`, `doctor`, `eval` and `rollout` commands."""

from itertools import product
from typing import Annotated, Literal

from pydantic import AliasChoices, Field, SecretStr, field_validator

from hybrid_grpo.config.algorithm import BatchSettings, EvaluationSettings, SamplingSettings, check_temperature
from hybrid_grpo.config.engines import KEY_VARIABLE, LOOPBACK, USUAL_PORT, CompatibilitySettings, SamplerSettings
from hybrid_grpo.config.episodes import EpisodeSettings
from hybrid_grpo.config.flags import OtherSettings
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.config.inputs import DataSettings
from hybrid_grpo.config.rewards import RewardSettings

CHECK_SECONDS = 300.0
LONG_CHECK_SECONDS = 1200.0  # for a check that compiles a model, or writes or reads gigabytes of weights

type Name = Annotated[str, Field(min_length=1)]


class ConvertSettings(SettingsGroup):
    """Conversion"""

    src: str = Field(min_length=1, description="a Hugging Face model or id, a LoRA adapter, or a Megatron checkpoint")
    dst: str = Field(min_length=1, description="the folder to create")
    to: Literal["hf", "megatron"] = Field(
        "hf", description="output format: Hugging Face safetensors, or Megatron's torch_dist"
    )
    merge_lora: bool = Field(False, description="merge the adapter in SRC into its base model")
    torch_dtype: Literal["bfloat16", "float16", "float32"] | None = Field(
        None, description="dtype of the output (default: each tensor keeps its dtype)"
    )
    model: str | None = Field(
        None,
        min_length=1,
        description="the model that has the config and tokenizer for a Megatron checkpoint, or the base model for "
        "--merge_lora",
    )


class DoctorSettings(SettingsGroup):
    """Checks"""

    output_dir: str = Field(".", min_length=1, description="a folder on the disk that runs will write to")
    model: str | None = Field(
        None,
        min_length=1,
        description="test this model's architecture, in the layout that --config gives or plans (default: a tiny "
        "Qwen2)",
    )
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None,
        description="dtype of the trial run; float32 has tighter tolerances (default: bfloat16, or float32 with "
        "--model on a CPU)",
    )
    tuner_type: Literal["lora", "full"] | None = Field(
        None,
        validation_alias=AliasChoices("tuner_type", "train_type"),
        description="which weights the trial run trains (default: lora, or full for the tiny model in float32)",
    )
    vllm_enforce_eager: bool = Field(False, description="skip vLLM's compilation and CUDA graphs")
    check_timeout: float | None = Field(
        None,
        gt=0,
        le=86400,
        description=f"seconds after which a check counts as hung (default: {CHECK_SECONDS:g}, or "
        f"{LONG_CHECK_SECONDS:g} for the checks of the trial run)",
    )
    recipe: OtherSettings = Field(default_factory=OtherSettings)


class EvalSampling(SamplingSettings):
    """Sampling for evaluation"""

    temperature: float = Field(
        SamplingSettings.model_fields["temperature"].default, ge=0, description="sampling temperature; 0 is greedy"
    )
    num_generations: int = Field(
        BatchSettings.model_fields["num_generations"].default,
        ge=1,
        description="completions per row; greedy decoding uses 1",
    )
    seed: int = Field(BatchSettings.model_fields["seed"].default, ge=0, description="random seed for sampling")

    _check_temperature = field_validator("temperature")(check_temperature)


class EvalSettings(SettingsGroup):
    """The evaluation of one model. `EvalFlags` are the command's flags, which may name several."""

    model: str
    adapters: str | None = None
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="dtype of the weights (default: bfloat16 on a GPU, float32 on a CPU)"
    )
    quant_method: Literal["fp8"] | None = Field(
        None, description="store the model's projections in FP8, quantized by rows as they load"
    )
    log_completions: bool = Field(False, description="include the prompt and its completions in each row's output line")
    output_dir: str | None = Field(None, min_length=1, description="also write the output to a new file in this folder")
    data: DataSettings
    evaluation: EvaluationSettings
    rewards: RewardSettings
    sampling: EvalSampling
    sampler: SamplerSettings
    compatibility: CompatibilitySettings
    episodes: EpisodeSettings


class EvalFlags(EvalSettings):
    """Model and output"""

    model: tuple[Name, ...] = Field(  # type: ignore[assignment]
        min_length=1, description="Hugging Face model ids, checkpoints, or LoRA adapters' folders, to evaluate in turn"
    )
    adapters: tuple[Name, ...] | None = Field(  # type: ignore[assignment]
        None, min_length=1, description="folders of LoRA adapters, to apply to --model in turn"
    )

    def for_each_model(self) -> list[EvalSettings]:
        """Return the settings for each model, with each of the adapters."""
        shared = {name: getattr(self, name) for name in self.model_fields_set}
        pairs = product(self.model, self.adapters or [None])
        return [EvalSettings.model_validate(shared | {"model": model, "adapters": adapter}) for model, adapter in pairs]


class RolloutSettings(SettingsGroup):
    """Server"""

    model: str = Field(min_length=1, description="a Hugging Face model id, or a folder")
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="must match the trainer's dtype (default: bfloat16 on a GPU, float32 on a CPU)"
    )
    quant_method: Literal["fp8"] | None = Field(
        None, description="store the model's projections in FP8; must match the trainer's flag"
    )
    host: str = Field(
        LOOPBACK, min_length=1, description="the address to listen on; any address but loopback needs an API key"
    )
    port: int = Field(USUAL_PORT, ge=0, le=65535, description="the port to listen on; 0 picks a free port")
    api_key: SecretStr | None = Field(
        None,
        exclude=True,
        description=f"required on every route except /health (default: {KEY_VARIABLE}, which is safer because `ps` "
        "doesn't show it)",
    )
    vllm_max_lora_rank: int = Field(
        128, ge=0, description="the highest --lora_rank that a trainer may use; 0 turns LoRA off"
    )
    dry_run: bool = Field(False, description="check the model and its TP size, print the settings as JSON, and exit")
    sampler: SamplerSettings
    compatibility: CompatibilitySettings
