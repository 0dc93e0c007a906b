"""The settings of the rewards."""

from typing import Literal, Self

from pydantic import Field, model_validator

from hybrid_grpo.config.group import SettingsGroup


def split_file(name: str) -> tuple[str, str] | None:
    """Return the two parts of a name of the form FILE.py:NAME, or None for a plain name."""
    file, _, attribute = name.rpartition(":")
    return (file, attribute) if file.endswith(".py") else None


class RewardSettings(SettingsGroup):
    """Rewards"""

    reward_funcs: tuple[str, ...] = Field(
        (),
        description="reward functions: built-in ones such as accuracy, those from --external_plugins, or FILE.py:NAME",
    )
    reward_model: tuple[str, ...] = Field(
        (), description="reward models (sequence classifiers), as Hugging Face model ids or folders"
    )
    reward_weights: tuple[float, ...] | None = Field(
        None, description="one weight per reward function, then one per reward model (default: 1 each)"
    )
    external_plugins: tuple[str, ...] = Field(
        (), description="Python files that define rewards or multi-turn schedulers"
    )
    reward_completions: Literal["auto", "text", "chat"] = Field(
        "auto",
        description="what batch functions get as completions: strings, lists of chat turns as in TRL, or with auto "
        "strings unless a function fails on them",
    )
    trust_remote_code: bool = Field(
        False, description="run the Python code that comes with a reward model or with the model's tokenizer"
    )

    reward_workers: int | None = Field(
        None, ge=1, description="worker processes per sampler for built-in and per-sample rewards (default: up to 4)"
    )
    reward_timeout: float = Field(
        30.0, gt=0, le=86400, description="seconds that a worker may spend on one completion, which then scores 0"
    )
    reward_memory_gb: float = Field(
        4.0,
        ge=0,
        description="GiB by which a worker and its child processes may grow after start-up. A completion that needs "
        "more scores 0; 0 turns the limit off",
    )
    reward_concurrency: int | None = Field(
        None,
        ge=1,
        le=256,
        description="completions per sampler that async per-sample rewards score at once (default: 16, or "
        "--reward_workers if that is more)",
    )
    reward_async_retries: int | None = Field(
        None,
        ge=0,
        description="number of retries, with back-off, when an async per-sample reward raises an exception "
        "(default: 5, unless --reward_retries is changed)",
    )
    reward_retries: int = Field(1, ge=0, description="number of retries when a reward raises an exception")
    reward_on_error: Literal["stop", "zero", "skip"] = Field(
        "stop",
        description="what happens if a reward still raises after the retries: save and stop, score 0, or skip that "
        "score",
    )
    reward_max_failure_rate: float = Field(
        0.5,
        ge=0,
        le=1,
        description="save and stop if more than this fraction of a reward's scores keeps failing; 1 turns the check"
        " off",
    )

    cosine_min_len_value_correct: float = Field(1.0, description="cosine reward for a correct answer of length 0")
    cosine_max_len_value_correct: float = Field(
        0.5, description="cosine reward for a correct answer of length --cosine_max_len"
    )
    cosine_min_len_value_wrong: float = Field(-0.5, description="cosine reward for a wrong answer of length 0")
    cosine_max_len_value_wrong: float = Field(
        0.0, description="cosine reward for a wrong answer of length --cosine_max_len"
    )
    cosine_max_len: int | None = Field(
        None,
        ge=1,
        description="length in tokens at which the cosine reward stops changing (default: --max_completion_length)",
    )
    repetition_n_grams: int = Field(3, ge=1, description="n-gram size, in words, for the repetition reward")
    repetition_max_penalty: float = Field(-1.0, description="repetition reward for a text that only repeats itself")
    soft_max_length: int | None = Field(
        None,
        ge=1,
        description="length in tokens at which the soft_overlong reward reaches -1 (default: --max_completion_length)",
    )
    soft_cache_length: int | None = Field(
        None,
        ge=1,
        description="number of tokens over which soft_overlong falls from 0 to -1 (default: a fifth of "
        "--soft_max_length)",
    )

    @property
    def names(self) -> tuple[str, ...]:
        return self.reward_funcs + self.reward_model

    @property
    def plugin_files(self) -> tuple[str, ...]:
        """The files of --external_plugins, and those of rewards that are named as FILE.py:NAME."""
        named = (parts[0] for parts in map(split_file, self.reward_funcs) if parts)
        return (*self.external_plugins, *named)

    @property
    def async_retries(self) -> int:
        if self.reward_async_retries is not None:
            return self.reward_async_retries
        return self.reward_retries if "reward_retries" in self.non_default_flags() else 5

    def weights(self, count: int) -> list[float]:
        """Return the weights of `count` rewards. Those of environments come after the named ones, and are 1."""
        given = self.reward_weights or ()
        return [*given, *[1.0] * (count - len(given))]

    def chosen(self, max_completion_length: int) -> dict[str, int]:
        """Return the length flags of the built-in rewards in use, with their defaults filled in."""
        lengths = {}
        if "cosine" in self.reward_funcs:
            lengths["cosine_max_len"] = self.cosine_max_len or max_completion_length
        if "soft_overlong" in self.reward_funcs:
            lengths["soft_max_length"] = longest = self.soft_max_length or max_completion_length
            lengths["soft_cache_length"] = self.soft_cache_length or max(longest // 5, 1)
        return lengths

    @model_validator(mode="after")
    def _each_reward_has_one_name_and_one_weight(self) -> Self:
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
