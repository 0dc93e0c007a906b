"""Where prompts come from."""

from pydantic import Field

from hybrid_grpo.config.group import SettingsGroup


class DataSettings(SettingsGroup):
    """Data"""

    dataset: tuple[str, ...] = Field((), description="JSONL files or Hugging Face datasets (name[:subset])")
    system: str | None = Field(None, description="system prompt for rows that have none: the text, or a .txt file")
    max_length: int | None = Field(
        None, ge=1, description="longer prompts are dropped; left out: the model's limit less the completion"
    )
