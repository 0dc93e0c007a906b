"""When a run that has gone wrong gives up."""

from pydantic import Field

from hybrid_grpo.config.group import SettingsGroup


class HealthSettings(SettingsGroup):
    """Hangs and divergence"""

    watchdog_minutes: float = Field(
        30,
        ge=0,
        description="end the job, and name the stuck rank, when no rank makes progress for this long; 0: never",
    )
    ddp_timeout: int = Field(
        7200, ge=1, description="seconds that a collective on weights or gradients may take; a rollout may take longer"
    )
    max_skipped_steps: int = Field(
        3, ge=1, description="stop when this many steps in a row have a loss or a gradient that is not finite"
    )
