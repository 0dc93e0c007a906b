"""What `hybrid-grpo convert` reads and writes."""

from typing import Literal

from pydantic import Field

from hybrid_grpo.config.group import SettingsGroup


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
