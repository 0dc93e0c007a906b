"""What a run writes."""

from pydantic import Field

from hybrid_grpo.config.group import SettingsGroup


class OutputSettings(SettingsGroup):
    """Output"""

    output_dir: str | None = Field(None, min_length=1, description="the run's folder; left out: output/<model name>")
    logging_steps: int = Field(5, ge=1, description="steps between lines of logging.jsonl")
    save_steps: int = Field(500, ge=1, description="steps between checkpoints; the last step is always saved")
    log_completions: bool = Field(False, description="write completions.jsonl")
