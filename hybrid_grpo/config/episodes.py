"""Episodes of several turns."""

from typing import Literal

from pydantic import Field

from hybrid_grpo.config.algorithm import SamplingSettings
from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.config.group import SettingsGroup
from hybrid_grpo.runtime.errors import UserError

USUAL_TURNS = 4  # to plan for, where --max_turns sets no limit


class EpisodeSettings(SettingsGroup):
    """Episodes of several turns"""

    multi_turn_scheduler: str | None = Field(
        None, min_length=1, description="the entry of a plugin's multi_turns that answers the model between its turns"
    )
    max_turns: int | None = Field(None, ge=1, description="most turns of the model in an episode; left out: no limit")
    completion_length_limit_scope: Literal["per_round", "total"] = Field(
        "per_round", description="--max_completion_length limits each turn, or the whole episode"
    )
    max_episode_length: int | None = Field(
        None,
        ge=1,
        description="most tokens after the prompt, tool and user text included; left out: --max_completion_length "
        f"for each of --max_turns (or {USUAL_TURNS}) turns and each reply, up to half of the model's positions",
    )
    tool_timeout: float = Field(
        60.0, gt=0, le=1e6, description="seconds that a scheduler may take after a turn; then that episode ends"
    )

    def chosen(self, sampling: SamplingSettings, sampler: SamplerSettings, positions: int) -> dict[str, int]:
        """`positions` are the model's."""
        if self.multi_turn_scheduler is None:
            return {}
        if self.completion_length_limit_scope == "total":
            if self.max_episode_length:
                raise UserError(
                    "With --completion_length_limit_scope total, --max_completion_length is the episode's limit. "
                    "Leave out --max_episode_length."
                )
            return {}
        turn, half = sampling.max_completion_length, (sampler.vllm_max_model_len or positions) // 2
        roomy = (2 * (self.max_turns or USUAL_TURNS) - 1) * turn
        return {"max_episode_length": self.max_episode_length or max(min(roomy, half), turn)}

    @property
    def length_flag(self) -> str:
        """The flag that limits all that follows a prompt."""
        has_own = self.multi_turn_scheduler and self.max_episode_length
        return "max_episode_length" if has_own else "max_completion_length"

    def length(self, max_completion_length: int) -> int:
        """That limit, once it is chosen."""
        return (self.max_episode_length if self.multi_turn_scheduler else None) or max_completion_length

    def written_length(self, max_completion_length: int) -> int:
        """The most that the model itself can write."""
        length = self.length(max_completion_length)
        return min(length, self.max_turns * max_completion_length) if self.max_turns else length

    def described(self, max_completion_length: int) -> list[tuple[str, str]]:
        """For the start-up summary."""
        turns = f"{self.max_turns} turns and " if self.max_turns else ""
        limits = f"at most {turns}{self.length(max_completion_length):,} tokens; tools get {self.tool_timeout:g} s"
        return [("episodes", f"{self.multi_turn_scheduler}, {limits}")] if self.multi_turn_scheduler else []

    @property
    def notices(self) -> list[str]:
        idle = [] if self.multi_turn_scheduler else self.model_dump(exclude_defaults=True)
        return [f"--{name} has no effect without --multi_turn_scheduler." for name in idle]
