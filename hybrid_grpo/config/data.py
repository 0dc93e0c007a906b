"""Where prompts come from."""

from typing import Annotated, Any, Literal

from pydantic import Field

from hybrid_grpo.config.group import SettingsGroup


class RowSettings(SettingsGroup):
    """Rows"""

    columns: dict[str, Annotated[str, Field(min_length=1)]] = Field(
        {}, description='new names for columns or nested values, such as {"reward_model.ground_truth": "solution"}'
    )
    max_row_mb: float = Field(256, gt=0, le=2000, description="a larger row is an error")


class DataSettings(RowSettings):
    """Data"""

    dataset: tuple[str, ...] = Field(
        (), description="JSONL, JSON, CSV or Parquet files, folders or hub datasets, as name[:subset][@split][#rows]"
    )
    data_seed: int = Field(42, ge=0, description="decides the rows that #N draws, and those that are held out")
    dataset_num_proc: int = Field(1, ge=1, description="processes that download and unpack a Hugging Face dataset")
    prompt_column: str | None = Field(
        None, min_length=1, description="the one column that makes the prompt; left out: found by its name"
    )
    system: str | None = Field(None, description="system prompt for rows that have none: the text, or a .txt file")
    use_chat_template: bool = Field(True, description="false shows the model a prompt that is a string as it is")
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description='variables for the chat template, such as {"enable_thinking": false}'
    )
    agent_template: Literal["hermes"] | None = Field(
        None, description="show the model a row's tools, and read its tool calls, in this format"
    )
    max_length: int | None = Field(
        None, ge=1, description="most tokens in a prompt; left out: the model's limit less the completion"
    )
    truncation_strategy: Literal["delete", "left"] = Field(
        "delete", description="a prompt over --max_length is dropped, or loses its start"
    )
    max_prompt_length: int | None = Field(None, ge=1, description="a longer prompt loses its start, as in TRL")
