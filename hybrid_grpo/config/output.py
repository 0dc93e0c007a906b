"""What a run writes."""

from typing import Literal

from pydantic import Field, field_validator

from hybrid_grpo.config.group import SettingsGroup


class OutputSettings(SettingsGroup):
    """Output"""

    output_dir: str | None = Field(None, min_length=1, description="the run's folder; left out: output/<model name>")
    logging_steps: int = Field(5, ge=1, description="steps between lines of logging.jsonl")
    save_steps: int = Field(500, ge=1, description="steps between checkpoints; the last step is always saved")
    log_completions: bool = Field(False, description="write the completions, and send the trackers some")
    report_to: tuple[Literal["tensorboard", "wandb", "none"], ...] = Field(
        ("tensorboard",), description="trackers that also get the metrics"
    )
    run_name: str | None = Field(None, min_length=1, description="the run's name in wandb; left out: its folder's")

    @field_validator("report_to")
    @classmethod
    def _none_stands_alone(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if "none" in names and set(names) != {"none"}:
            raise ValueError("give either none or trackers")
        return names

    @property
    def trackers(self) -> list[str]:
        return [name for name in dict.fromkeys(self.report_to) if name != "none"]
