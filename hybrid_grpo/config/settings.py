"""Every setting of a run. A field's name is its flag, and each part of the trainer takes one group.

`Settings` holds the flags as the user typed them, with None for each value that is to be chosen automatically.
`planning.resolve` chooses those, and returns a `ResolvedSettings`.
"""

from typing import Any, Literal, Self

from pydantic import Field, field_validator

from hybrid_grpo.config.algorithm import (
    BatchSettings,
    EvaluationSchedule,
    EvaluationSettings,
    Interval,
    LossSettings,
    OptimizerSettings,
    SamplingSettings,
    Strategy,
)
from hybrid_grpo.config.engines import (
    CompatibilitySettings,
    HardwareSettings,
    MemorySettings,
    ParallelSettings,
    SamplerSettings,
    ServerSettings,
)
from hybrid_grpo.config.episodes import EpisodeSettings
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.config.inputs import DataSettings, ModelSettings
from hybrid_grpo.config.rewards import RewardSettings


class CheckpointSettings(SettingsGroup):
    """Checkpoints"""

    save_minutes: float | None = Field(
        None, gt=0, description="also save a checkpoint when this many minutes have passed since the last one"
    )
    save_total_limit: int | None = Field(
        None, ge=1, description="number of checkpoints to keep: the newest, and the best by evaluation (default: all)"
    )
    save_state_limit: int | None = Field(
        None,
        ge=0,
        description="number of recent checkpoints that keep the optimizer state needed to resume; older ones keep "
        "only their weights",
    )
    resume_from_checkpoint: str | None = Field(
        None,
        min_length=1,
        description="a checkpoint's folder, or auto for the newest checkpoint in --output_dir, if there is one",
    )


class OutputSettings(SettingsGroup):
    """Output and logging"""

    output_dir: str | None = Field(
        None, min_length=1, description="folder for the run's logs and checkpoints (default: output/<model name>)"
    )
    logging_steps: Interval = Field(
        5, description="steps between lines of logging.jsonl, or below 1 a share of the run"
    )
    logging_strategy: Strategy = Field(
        "steps", description="log every --logging_steps, once an epoch, or only the first and the last step"
    )
    save_steps: Interval = Field(
        500, description="steps between checkpoints, or below 1 a share of the run; the last step is always saved"
    )
    save_strategy: Strategy = Field(
        "steps", description="save every --save_steps, once an epoch, or only the last step"
    )
    log_completions: bool = Field(
        False, description="write the completions to the run's folder, and send some to the trackers"
    )
    report_to: tuple[Literal["tensorboard", "wandb", "swanlab", "trackio", "none"], ...] = Field(
        ("tensorboard",), description="experiment trackers that also receive the metrics"
    )
    run_name: str | None = Field(
        None, min_length=1, description="the run's name in the trackers (default: the name of its folder)"
    )
    push_to_hub: bool = Field(False, description="upload the trained model or adapter to the Hugging Face Hub")
    hub_model_id: str | None = Field(
        None, min_length=1, description="the repository for --push_to_hub (default: the name of the run's folder)"
    )
    hub_private_repo: bool | None = Field(
        None, description="whether a new repository is private (default: the setting of its owner)"
    )

    @field_validator("report_to")
    @classmethod
    def _none_stands_alone(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if "none" in names and set(names) != {"none"}:
            raise ValueError("give either none or trackers")
        return names

    @property
    def trackers(self) -> list[str]:
        return [name for name in dict.fromkeys(self.report_to) if name != "none"]


class HealthSettings(SettingsGroup):
    """Hangs and divergence"""

    watchdog_minutes: float = Field(
        30,
        ge=0,
        description="end the job and report the stuck rank if no rank makes progress for this many minutes; 0 turns"
        " the watchdog off",
    )
    ddp_timeout: int = Field(
        7200, ge=1, description="timeout in seconds for collectives on weights or gradients; a rollout may take longer"
    )
    max_skipped_steps: int = Field(
        3, ge=1, description="stop after this many consecutive steps with a NaN or infinite loss or gradient"
    )


class Settings(SettingsGroup):
    """The flags of `hybrid-grpo train`, as the user typed them."""

    model: ModelSettings
    data: DataSettings
    rewards: RewardSettings
    batch: BatchSettings
    sampling: SamplingSettings
    sampler: SamplerSettings
    server: ServerSettings
    loss: LossSettings
    optimizer: OptimizerSettings
    parallel: ParallelSettings
    memory: MemorySettings
    hardware: HardwareSettings
    output: OutputSettings
    checkpoints: CheckpointSettings
    health: HealthSettings
    evaluation: EvaluationSettings
    eval_schedule: EvaluationSchedule
    compatibility: CompatibilitySettings
    episodes: EpisodeSettings

    @property
    def completion_tokens(self) -> int:
        """The most tokens that can follow a prompt: one completion, or a whole episode."""
        return self.episodes.length(self.sampling.max_completion_length)

    @classmethod
    def groups(cls) -> dict[str, Any]:
        return {name: field.annotation for name, field in cls.model_fields.items()}

    @classmethod
    def from_flat(cls, values: dict[str, Any]) -> Self:
        """Build the settings from values by flag name, as in args.json."""
        groups = cls.groups()
        owners = {flag: name for name, group in groups.items() for flag in group.model_fields}
        nested: dict[str, dict[str, Any]] = {name: {} for name in groups}
        for flag, value in values.items():
            nested[owners[flag]][flag] = value
        return cls.model_validate(nested)
