"""Episodes of several turns."""

from typing import Literal

from pydantic import Field

from hybrid_grpo.config.group import SettingsGroup


class EpisodeSettings(SettingsGroup):
    """Episodes of several turns"""

    multi_turn_scheduler: str | None = Field(None, description="the plugin that answers the model between its turns")
    max_turns: int | None = Field(None, ge=1, description="most turns of the model in an episode")
    agent_template: Literal["hermes"] | None = Field(None, description="how tool calls are written")
