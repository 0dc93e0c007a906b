"""How completions are scored."""

from typing import Self

from pydantic import Field, model_validator

from hybrid_grpo.config.group import SettingsGroup


class RewardSettings(SettingsGroup):
    """Rewards"""

    reward_funcs: tuple[str, ...] = Field(min_length=1, description="accuracy, format, or a plugin's functions")
    reward_weights: tuple[float, ...] | None = Field(None, description="one weight per function; left out: 1 each")
    external_plugins: tuple[str, ...] = Field((), description="Python files that define reward functions")

    @model_validator(mode="after")
    def _one_weight_per_function(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward_funcs):
            raise ValueError(
                f"--reward_weights has {len(self.reward_weights)} values for {len(self.reward_funcs)} "
                "--reward_funcs. Give one weight per function."
            )
        return self
