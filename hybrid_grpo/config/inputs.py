"""The settings of the model and the data."""

from math import sqrt
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, Field

from hybrid_grpo.config.group import SettingsGroup


class ModelSettings(SettingsGroup):
    """Model"""

    model: str = Field(min_length=1, description="a Hugging Face model id, or a folder of safetensors")
    ref_model: str | None = Field(
        None, min_length=1, description="reference model for the KL penalty (default: --model)"
    )
    adapters: str | None = Field(
        None,
        min_length=1,
        description="folder of a PEFT LoRA adapter to start from; the run takes its rank, scale and target modules",
    )
    ref_adapters: str | None = Field(
        None,
        min_length=1,
        description="folder of a LoRA adapter for the reference model (default: none, also with --adapters)",
    )
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None,
        description="dtype of the weights; bfloat16 keeps float32 master weights (default: bfloat16 on a GPU, "
        "float32 on a CPU)",
    )
    quant_method: Literal["fp8"] | None = Field(
        None, description="with LoRA, store the frozen projections of --model in FP8, quantized by rows as they load"
    )
    tuner_type: Literal["lora", "full"] = Field(
        "lora",
        validation_alias=AliasChoices("tuner_type", "train_type"),
        description="train LoRA adapters, or all weights",
    )
    lora_rank: int = Field(8, ge=1, description="LoRA rank")
    lora_alpha: float = Field(32.0, gt=0, description="LoRA alpha: an adapter's output is scaled by alpha / rank")
    use_rslora: bool = Field(False, description="rank-stabilized LoRA: scale by alpha / sqrt(rank) instead")
    lora_dropout: float = Field(0.0, ge=0, lt=1, description="dropout probability for an adapter's inputs")
    target_modules: tuple[str, ...] = Field(
        ("all-linear",),
        min_length=1,
        description="the modules that get LoRA adapters: all-linear, or names such as q_proj",
    )

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / (sqrt(self.lora_rank) if self.use_rslora else self.lora_rank)


class RowSettings(SettingsGroup):
    """Columns and row size"""

    columns: dict[str, Annotated[str, Field(min_length=1)]] = Field(
        {}, description='rename columns or nested values, such as {"reward_model.ground_truth": "solution"}'
    )
    max_row_mb: float = Field(256, gt=0, le=2000, description="maximum size of a row in MB; a larger row is an error")


class DataSettings(RowSettings):
    """Data"""

    dataset: tuple[str, ...] = Field(
        (), description="JSONL, JSON, CSV or Parquet files, folders or hub datasets, as name[:subset][@split][#rows]"
    )
    data_seed: int = Field(
        42, ge=0, description="random seed for the rows that #N samples and the rows that are held out"
    )
    dataset_num_proc: int = Field(
        1, ge=1, description="number of processes that download and unpack a Hugging Face dataset"
    )
    prompt_column: str | None = Field(
        None, min_length=1, description="the column that holds the prompt (default: detected by its name)"
    )
    system: str | None = Field(None, description="system prompt for rows that have none: the text, or a .txt file")
    use_chat_template: bool = Field(
        True, description="apply the chat template; with false, a string prompt goes to the model unchanged"
    )
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description='variables for the chat template, such as {"enable_thinking": false}'
    )
    agent_template: Literal["hermes", "auto"] | None = Field(
        None,
        description="show a row's tools to the model and parse its calls: auto in the chat template's own format, or "
        "hermes (default: auto with --environment, else tools are not shown)",
    )
    max_length: int | None = Field(
        None,
        ge=1,
        description="maximum number of tokens in a prompt (default: the model's limit minus the completion length)",
    )
    truncation_strategy: Literal["delete", "left"] = Field(
        "delete",
        description="what happens to a prompt over --max_length: delete drops it, and left truncates its start",
    )
    max_prompt_length: int | None = Field(None, ge=1, description="truncate longer prompts from the left, as in TRL")
