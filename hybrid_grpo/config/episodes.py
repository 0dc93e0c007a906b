"""The settings of multi-turn episodes."""

from typing import Literal, Self

from pydantic import Field, model_validator

from hybrid_grpo.config.group import SettingsGroup

USUAL_TURNS = 4  # the number of turns to plan for without --max_turns
OPENING_TOKENS = 4096  # the room for an environment's tool schemas and first observation, without --max_length


class EpisodeSettings(SettingsGroup):
    """Multi-turn episodes"""

    multi_turn_scheduler: str | None = Field(
        None,
        min_length=1,
        description="the scheduler that replies to the model between its turns: a name in a plugin's multi_turns",
    )
    environment: str | None = Field(
        None,
        min_length=1,
        description="a class in --external_plugins with a reset method, whose other public methods are the model's "
        "tools, as in TRL",
    )
    max_turns: int | None = Field(
        None, ge=1, description="maximum number of model turns in an episode (default: no limit)"
    )
    completion_length_limit_scope: Literal["per_round", "total"] = Field(
        "per_round", description="whether --max_completion_length limits each turn or the whole episode"
    )
    max_episode_length: int | None = Field(
        None,
        ge=1,
        description="maximum number of tokens after the prompt, including tool and user text (default: "
        f"--max_completion_length for each of --max_turns (or {USUAL_TURNS}) turns and each reply, up to"
        " half of the model's context length)",
    )
    tool_timeout: float = Field(
        60.0, gt=0, le=1e6, description="seconds that tools or a scheduler may take after a turn; then the episode ends"
    )

    @property
    def name(self) -> str | None:
        """The name of the scheduler or the environment. None if the run has no episodes."""
        return self.multi_turn_scheduler or self.environment

    @property
    def subject(self) -> str:
        """How a message names the scheduler or the environment, such as "scheduler calculator"."""
        return f"{'environment' if self.environment else 'scheduler'} {self.name}"

    @property
    def length_flag(self) -> str:
        """The name of the flag that limits the tokens after a prompt."""
        has_own = self.name and self.max_episode_length
        return "max_episode_length" if has_own else "max_completion_length"

    def length(self, max_completion_length: int) -> int:
        """Return the maximum number of tokens after a prompt. The settings must be resolved."""
        return (self.max_episode_length if self.name else None) or max_completion_length

    def written_length(self, max_completion_length: int) -> int:
        """Return the maximum number of tokens that the model itself can generate in an episode."""
        length = self.length(max_completion_length)
        return min(length, self.max_turns * max_completion_length) if self.max_turns else length

    def described(self, max_completion_length: int) -> list[tuple[str, str]]:
        """Return the (label, text) lines for the start-up summary."""
        turns = f"{self.max_turns} turns and " if self.max_turns else ""
        limits = f"at most {turns}{self.length(max_completion_length):,} tokens; tools get {self.tool_timeout:g} s"
        if self.environment:
            limits += "; each prompt gains the tools and the first observation when its episode starts"
        return [("episodes", f"{self.name}, {limits}")] if self.name else []

    def prompt_room(self, longest_row: int, limit: int, max_length: int | None) -> int:
        """Return the prompt length to plan for, which includes what an environment adds when an episode starts."""
        return min(limit, max_length or longest_row + OPENING_TOKENS) if self.environment else longest_row

    @model_validator(mode="after")
    def _has_one_kind_of_episode(self) -> Self:
        if self.multi_turn_scheduler and self.environment:
            raise ValueError("--multi_turn_scheduler and --environment both reply to the model. Give one of them.")
        return self
