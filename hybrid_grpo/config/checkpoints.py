"""When a run saves, what it keeps, and where it carries on from."""

from pydantic import Field

from hybrid_grpo.config.group import SettingsGroup


class CheckpointSettings(SettingsGroup):
    """Checkpoints"""

    save_minutes: float | None = Field(None, gt=0, description="also save when the last save is this long ago")
    save_total_limit: int | None = Field(
        None, ge=1, description="checkpoints to keep: the newest, and the best by evaluation; left out: all"
    )
    save_state_limit: int | None = Field(
        None, ge=0, description="checkpoints that keep what a resume needs; older ones keep their weights alone"
    )
    resume_from_checkpoint: str | None = Field(
        None, min_length=1, description="a checkpoint's folder, or auto: the newest in --output_dir, if there is one"
    )
