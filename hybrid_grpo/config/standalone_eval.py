"""The settings of `hybrid-grpo eval`: those of a run that bear on evaluation, under the same names."""

from typing import Literal

from pydantic import Field, field_validator

from hybrid_grpo.config.algorithm import BatchSettings, SamplingSettings
from hybrid_grpo.config.compatibility import CompatibilitySettings
from hybrid_grpo.config.data import DataSettings
from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.config.episodes import EpisodeSettings
from hybrid_grpo.config.evaluation import EvaluationSettings, greedy_or_usable
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.config.rewards import RewardSettings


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
