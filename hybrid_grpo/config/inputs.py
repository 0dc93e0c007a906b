"""The settings of the model, the data, the rewards and multi-turn episodes."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from hybrid_grpo.config.group import SettingsGroup


class ModelSettings(SettingsGroup):
    """Model"""

    model: str = Field(min_length=1, description="a Hugging Face model id, or a folder of safetensors")
    ref_model: str | None = Field(None, min_length=1, description="the KL term's reference; left out: --model")
    torch_dtype: Literal["bfloat16", "float32"] | None = Field(
        None, description="bfloat16 keeps float32 master weights; left out: bfloat16 on a GPU, float32 on a CPU"
    )
    tuner_type: Literal["lora", "full"] = Field(
        "lora", validation_alias=AliasChoices("tuner_type", "train_type"), description="which weights are trained"
    )
    lora_rank: int = Field(8, ge=1, description="the adapters' inner size")
    lora_alpha: float = Field(32.0, gt=0, description="an adapter's output is scaled by alpha / rank")
    lora_dropout: float = Field(0.0, ge=0, lt=1, description="share of an adapter's inputs dropped in training")
    target_modules: tuple[str, ...] = Field(
        ("all-linear",), min_length=1, description="the projections that get adapters: all-linear, or q_proj and so on"
    )


class RowSettings(SettingsGroup):
    """Rows"""

    columns: dict[str, Annotated[str, Field(min_length=1)]] = Field(
        {}, description='new names for columns or nested values, such as {"reward_model.ground_truth": "solution"}'
    )
    max_row_mb: float = Field(256, gt=0, le=2000, description="a larger row is an error")


class DataSettings(RowSettings):
    """Data"""

    dataset: tuple[str, ...] = Field(
        (), description="JSONL, JSON, CSV or Parquet files, folders or hub datasets, as name[:subset][@split][#rows]"
    )
    data_seed: int = Field(42, ge=0, description="decides the rows that #N draws, and those that are held out")
    dataset_num_proc: int = Field(1, ge=1, description="processes that download and unpack a Hugging Face dataset")
    prompt_column: str | None = Field(
        None, min_length=1, description="the one column that makes the prompt; left out: found by its name"
    )
    system: str | None = Field(None, description="system prompt for rows that have none: the text, or a .txt file")
    use_chat_template: bool = Field(True, description="false shows the model a prompt that is a string as it is")
    chat_template_kwargs: dict[str, Any] = Field(
        {}, description='variables for the chat template, such as {"enable_thinking": false}'
    )
    agent_template: Literal["hermes"] | None = Field(
        None, description="show the model a row's tools, and read its tool calls, in this format"
    )
    max_length: int | None = Field(
        None, ge=1, description="most tokens in a prompt; left out: the model's limit less the completion"
    )
    truncation_strategy: Literal["delete", "left"] = Field(
        "delete", description="a prompt over --max_length is dropped, or loses its start"
    )
    max_prompt_length: int | None = Field(None, ge=1, description="a longer prompt loses its start, as in TRL")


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
