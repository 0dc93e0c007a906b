"""How completions are scored."""

from typing import Literal, Self

from pydantic import Field, model_validator

from hybrid_grpo.config.group import SettingsGroup


class RewardSettings(SettingsGroup):
    """Rewards"""

    reward_funcs: tuple[str, ...] = Field((), description="built-in rewards, such as accuracy, and those of plugins")
    reward_model: tuple[str, ...] = Field((), description="sequence classifiers: Hugging Face model ids or folders")
    reward_weights: tuple[float, ...] | None = Field(
        None, description="one weight per function, then one per reward model; left out: 1 each"
    )
    external_plugins: tuple[str, ...] = Field((), description="Python files that define rewards")
    trust_remote_code: bool = Field(
        False, description="run the Python code that comes with a reward model or with the model's tokenizer"
    )

    reward_workers: int | None = Field(
        None, ge=1, description="processes per sampler for built-in and per-sample rewards; left out: up to 4"
    )
    reward_timeout: float = Field(
        30.0, gt=0, le=86400, description="seconds that a worker may spend on one score, which is then 0"
    )
    reward_retries: int = Field(1, ge=0, description="how often a reward that raises is called again")
    reward_on_error: Literal["stop", "zero", "skip"] = Field(
        "stop", description="if it still raises: save and stop, score 0, or leave that score out"
    )
    reward_max_failure_rate: float = Field(
        0.5, ge=0, le=1, description="save and stop if a larger share of a reward's scores keeps failing; 1 is off"
    )

    cosine_min_len_value_correct: float = Field(1.0, description="cosine for a right answer of no length")
    cosine_max_len_value_correct: float = Field(0.5, description="cosine for a right answer of --cosine_max_len")
    cosine_min_len_value_wrong: float = Field(-0.5, description="cosine for a wrong answer of no length")
    cosine_max_len_value_wrong: float = Field(0.0, description="cosine for a wrong answer of --cosine_max_len")
    cosine_max_len: int | None = Field(
        None, ge=1, description="tokens at which cosine stops changing; left out: --max_completion_length"
    )
    repetition_n_grams: int = Field(3, ge=1, description="words in each run that repetition compares")
    repetition_max_penalty: float = Field(-1.0, description="repetition for a text that only repeats itself")
    soft_max_length: int | None = Field(
        None, ge=1, description="tokens at which soft_overlong reaches -1; left out: --max_completion_length"
    )
    soft_cache_length: int | None = Field(
        None, ge=1, description="tokens over which soft_overlong falls from 0; left out: a fifth of --soft_max_length"
    )

    @property
    def names(self) -> tuple[str, ...]:
        return self.reward_funcs + self.reward_model

    def chosen(self, max_completion_length: int) -> dict[str, int]:
        """The lengths of the rewards in use, with those that were left out filled in."""
        lengths = {}
        if "cosine" in self.reward_funcs:
            lengths["cosine_max_len"] = self.cosine_max_len or max_completion_length
        if "soft_overlong" in self.reward_funcs:
            lengths["soft_max_length"] = longest = self.soft_max_length or max_completion_length
            lengths["soft_cache_length"] = self.soft_cache_length or max(longest // 5, 1)
        return lengths

    @model_validator(mode="after")
    def _each_reward_has_one_name_and_one_weight(self) -> Self:
        if not self.names:
            raise ValueError("--reward_funcs is required, unless --reward_model is given. Try --reward_funcs accuracy.")
        if repeated := [name for name in self.names if self.names.count(name) > 1]:
            flag = "reward_model" if repeated[0] in self.reward_model else "reward_funcs"
            raise ValueError(f"--{flag} has {repeated[0]} more than once. Name it once and use --reward_weights.")
        if self.reward_weights is not None and len(self.reward_weights) != len(self.names):
            models = f" and {len(self.reward_model)} --reward_model" if self.reward_model else ""
            raise ValueError(
                f"--reward_weights has {len(self.reward_weights)} values for {len(self.reward_funcs)} "
                f"--reward_funcs{models}. Give one weight for each, in that order."
            )
        return self
