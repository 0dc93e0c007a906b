"""The settings of the model, the data, the rewards and multi-turn episodes."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from hybrid_grpo.config.group import SettingsGroup

USUAL_TURNS = 4  # the number of turns to plan for without --max_turns


class ModelSettings(SettingsGroup):
    """Model"""

    model: str = Field(min_length=1, description="a Hugging Face model id, or a folder of safetensors")
    ref_model: str | None = Field(
        None, min_length=1, description="reference model for the KL penalty (default: --model)"
    )
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None,
        description="dtype of the weights; bfloat16 keeps float32 master weights (default: bfloat16 on a GPU, "
        "float32 on a CPU)",
    )
    tuner_type: Literal["lora", "full"] = Field(
        "lora",
        validation_alias=AliasChoices("tuner_type", "train_type"),
        description="train LoRA adapters, or all weights",
    )
    lora_rank: int = Field(8, ge=1, description="LoRA rank")
    lora_alpha: float = Field(32.0, gt=0, description="LoRA alpha: an adapter's output is scaled by alpha / rank")
    lora_dropout: float = Field(0.0, ge=0, lt=1, description="dropout probability for an adapter's inputs")
    target_modules: tuple[str, ...] = Field(
        ("all-linear",),
        min_length=1,
        description="the modules that get LoRA adapters: all-linear, or names such as q_proj",
    )


class RowSettings(SettingsGroup):
    """Columns and row size"""

    columns: dict[str, Annotated[str, Field(min_length=1)]] = Field(
        {}, description='rename columns or nested values, such as {"reward_model.ground_truth": "solution"}'
    )
    max_row_mb: float = Field(256, gt=0, le=2000, description="maximum size of a row in MB; a larger row is an error")


class DataSettings(RowSettings):
    """Data"""

    dataset: tuple[str, ...] = Field(
        (), description="JSONL, JSON, CSV or Parquet files, folders or hub datasets, as name[:subset][@split][#rows]"
    )
    data_seed: int = Field(
        42, ge=0, description="random seed for the rows that #N samples and the rows that are held out"
    )
    dataset_num_proc: int = Field(
        1, ge=1, description="number of processes that download and unpack a Hugging Face dataset"
    )
    prompt_column: str | None = Field(
        None, min_length=1, description="the column that holds the prompt (default: detected by its name)"
    )
    system: str | None = Field(None, description="system prompt for rows that have none: the text, or a .txt file")
    use_chat_template: bool = Field(
        True, description="apply the chat template; with false, a string prompt goes to the model unchanged"
    )
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description='variables for the chat template, such as {"enable_thinking": false}'
    )
    agent_template: Literal["hermes"] | None = Field(
        None, description="the format in which the model sees a row's tools and writes tool calls"
    )
    max_length: int | None = Field(
        None,
        ge=1,
        description="maximum number of tokens in a prompt (default: the model's limit minus the completion length)",
    )
    truncation_strategy: Literal["delete", "left"] = Field(
        "delete",
        description="what happens to a prompt over --max_length: delete drops it, and left truncates its start",
    )
    max_prompt_length: int | None = Field(None, ge=1, description="truncate longer prompts from the left, as in TRL")


class RewardSettings(SettingsGroup):
    """Rewards"""

    reward_funcs: tuple[str, ...] = Field(
        (), description="reward functions: built-in ones such as accuracy, and those from --external_plugins"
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
    trust_remote_code: bool = Field(
        False, description="run the Python code that comes with a reward model or with the model's tokenizer"
    )

    reward_workers: int | None = Field(
        None, ge=1, description="worker processes per sampler for built-in and per-sample rewards (default: up to 4)"
    )
    reward_timeout: float = Field(
        30.0, gt=0, le=86400, description="seconds that a worker may spend on one completion, which then scores 0"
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


class EpisodeSettings(SettingsGroup):
    """Multi-turn episodes"""

    multi_turn_scheduler: str | None = Field(
        None,
        min_length=1,
        description="the scheduler that replies to the model between its turns: a name in a plugin's multi_turns",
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
        60.0, gt=0, le=1e6, description="seconds that the scheduler may take after a turn before the episode is ended"
    )

    @property
    def length_flag(self) -> str:
        """The name of the flag that limits the tokens after a prompt."""
        has_own = self.multi_turn_scheduler and self.max_episode_length
        return "max_episode_length" if has_own else "max_completion_length"

    def length(self, max_completion_length: int) -> int:
        """Return the maximum number of tokens after a prompt. The settings must be resolved."""
        return (self.max_episode_length if self.multi_turn_scheduler else None) or max_completion_length

    def written_length(self, max_completion_length: int) -> int:
        """Return the maximum number of tokens that the model itself can generate in an episode."""
        length = self.length(max_completion_length)
        return min(length, self.max_turns * max_completion_length) if self.max_turns else length

    def described(self, max_completion_length: int) -> list[tuple[str, str]]:
        """Return the (label, text) lines for the start-up summary."""
        turns = f"{self.max_turns} turns and " if self.max_turns else ""
        limits = f"at most {turns}{self.length(max_completion_length):,} tokens; tools get {self.tool_timeout:g} s"
        return [("episodes", f"{self.multi_turn_scheduler}, {limits}")] if self.multi_turn_scheduler else []
