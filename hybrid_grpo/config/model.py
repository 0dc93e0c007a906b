"""Which model is trained, and which of its weights."""

from typing import Literal

from pydantic import AliasChoices, Field

from hybrid_grpo.config.group import SettingsGroup


class ModelSettings(SettingsGroup):
    """Model"""

    model: str = Field(min_length=1, description="a Hugging Face model id, or a folder of safetensors")
    ref_model: str | None = Field(None, min_length=1, description="the KL term's reference; left out: --model")
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="bfloat16 keeps float32 master weights; left out: bfloat16 on a GPU, float32 on a CPU"
    )
    tuner_type: Literal["lora", "full"] = Field(
        "lora", validation_alias=AliasChoices("tuner_type", "train_type"), description="which weights are trained"
    )
    lora_rank: int = Field(8, ge=1, description="the adapters' inner size")
    lora_alpha: float = Field(32.0, gt=0, description="an adapter's output is scaled by alpha / rank")
    lora_dropout: float = Field(0.0, ge=0, lt=1, description="share of an adapter's inputs dropped in training")
    target_modules: tuple[str, ...] = Field(
        ("all-linear",), min_length=1, description="the projections that get adapters: all-linear, or q_proj and so on"
    )
