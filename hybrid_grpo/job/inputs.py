"""Reads and checks the inputs of `train` and `eval`: the tokenizer, the data and the rewards."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import cached_property, partial

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.config.algorithm import SamplingSettings
from hybrid_grpo.config.commands import EvalSettings
from hybrid_grpo.config.resolved import ResolvedEvalSettings, ResolvedEvaluation, ResolvedSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.data.dataset import PromptMaker, Splits, digests, load_splits
from hybrid_grpo.data.load import DatasetReader, DatasetSpec, Table, Tables
from hybrid_grpo.data.rows import progress
from hybrid_grpo.data.sft import SFTDataset, load_sft_dataset
from hybrid_grpo.data.store import StoredPrompts
from hybrid_grpo.distributed.node import started_by_launcher
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.errors import UserError, collect_notices, notify
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.planning.defaults import longest_completion, prompt_limit
from hybrid_grpo.records import Prompt
from hybrid_grpo.rewards.base import RewardContext
from hybrid_grpo.rewards.manager import RewardManager
from hybrid_grpo.rollout.base import SamplingOptions
from hybrid_grpo.rollout.multi_turn.scheduler import MultiTurnContext, scheduler_class
from hybrid_grpo.rollout.text import turn_end_id

MEDIA = ("image", "video", "audio")  # the columns that ms-swift and TRL give to a processor, also in the plural
# A resumed run must have the rows that its checkpoint had. These are the notices, by the reader's option.
OLDER_READING = {
    "typed_folders": "As in the checkpoint's run, `datasets` reads the folders, and guesses their columns' types.",
    "keeps_line_endings": "As in the checkpoint's run, each line ending inside a CSV cell is read as \\n.",
}


@dataclass(frozen=True)
class InMemory:
    """The inputs that a Python caller has already loaded."""

    train: Table | None = None
    validation: Tables | None = None
    tokenizer: PreTrainedTokenizerBase | None = None  # replaces the model's own
    rewards: RewardContext = field(default_factory=RewardContext)  # the run fills in its flags, columns and device


@dataclass(frozen=True)
class Validation:
    """The rows of an evaluation, and how they are sampled and judged."""

    prompts: StoredPrompts[Prompt]
    settings: ResolvedEvaluation
    sampling: SamplingOptions
    seed: int
    at_once: int  # completions that a sampler is given at a time
    tokenizer: PreTrainedTokenizerBase
    episodes: MultiTurnContext | None


@dataclass(frozen=True)
class Inputs:
    """A job's tokenizer and its tokenized, checked data."""

    tokenizer: PreTrainedTokenizerBase
    sampling: SamplingOptions
    prompt_limit: int  # in tokens
    splits: Splits
    sft_examples: SFTDataset
    episodes: MultiTurnContext | None

    @property
    def every_prompt(self) -> StoredPrompts[Prompt]:
        return self.splits.train + self.splits.validation

    @property
    def train_rows(self) -> int:
        return len(self.splits.train)

    @property
    def validation_rows(self) -> int:
        return len(self.splits.validation)

    @property
    def longest_prompt(self) -> int:
        """The prompt length to plan for. An SFT example must fit in the space of a prompt and its completion."""
        longest = self.episodes.prompt_room if self.episodes else int(self.every_prompt.lengths.max())
        return max(longest, self.sft_examples.longest - (self.episodes or self.sampling).max_tokens)

    @property
    def mean_prompt(self) -> int:
        return round(float(self.every_prompt.lengths.mean()))

    @cached_property
    def digests(self) -> dict[str, str]:
        """A hash of each dataset's rows, with which a resumed run detects changed data."""
        prompts = progress("checking", self.every_prompt)
        return digests((prompt.dataset, prompt.row, prompt.columns) for prompt in prompts) | {
            **self.sft_examples.digests
        }

    def validation(self, settings: ResolvedSettings | ResolvedEvalSettings, seed: int, batch_size: int) -> Validation:
        """Build the job's evaluation. `batch_size` is the default of --per_device_eval_batch_size."""
        evaluation = ResolvedEvaluation.of(settings.evaluation)
        sampling = replace(
            self.sampling,
            temperature=evaluation.eval_temperature,
            top_p=evaluation.eval_top_p or self.sampling.top_p,
            max_tokens=evaluation.eval_max_completion_length or self.sampling.max_tokens,
        )
        at_once = evaluation.at_once(settings.sampler.use_vllm, batch_size)
        return Validation(self.splits.validation, evaluation, sampling, seed, at_once, self.tokenizer, self.episodes)


def load_inputs(
    settings: Settings | EvalSettings,
    source: ModelSource,
    given: InMemory,
    *,
    started: datetime | None = None,
    saved_digests: Mapping[str, str] | None = None,
) -> Inputs:
    """Load the tokenizer, and read, tokenize and split the data.

    `started` is the date that chat templates show. `saved_digests` come from the checkpoint that a run resumes.
    """
    read = partial(_read_inputs, settings, source, given, started)
    if saved_digests:
        for options in _reader_options(settings):
            try:
                with collect_notices() as notices:
                    inputs = read(DatasetReader(settings.data, **options))
            except UserError:
                continue
            if all(saved_digests.get(name, digest) == digest for name, digest in inputs.digests.items()):
                for notice in [*notices, *(OLDER_READING[name] for name in options)]:
                    notify(notice)
                return inputs
    return read(DatasetReader(settings.data))


def check_gpus(local_ranks: int) -> None:
    """Check that each local rank can have a GPU. A launcher's ranks may each see only one, and are checked later."""
    if 0 < (gpus := gpu_count()) < local_ranks and not started_by_launcher():
        raise UserError(
            f"This node would run {local_ranks} processes on {gpus} visible GPUs. "
            f"Set NPROC_PER_NODE to {gpus}, or widen CUDA_VISIBLE_DEVICES."
        )


def check_rewards(
    settings: Settings | EvalSettings, prompts: StoredPrompts[Prompt], context: RewardContext, *, dry_run: bool
) -> None:
    """Load the rewards and the multi-turn scheduler, and check the rewards against the data.

    Only a dry run gets their notices here. In a real run the ranks load the rewards again, and show the notices then.
    """
    if gpu_count() and settings.rewards.plugin_files and not dry_run:
        return  # a plugin may load a model on import, which would take GPU memory in this process
    context = replace(context, flags=settings.flat(), columns=prompts.columns)
    with RewardManager(settings.rewards, context) as reward_manager:
        notices = reward_manager.check(prompts)
    if name := settings.episodes.multi_turn_scheduler:
        scheduler_class(name)
    if dry_run:
        for notice in notices:
            notify(notice)


def _read_inputs(
    settings: Settings | EvalSettings,
    source: ModelSource,
    given: InMemory,
    started: datetime | None,
    reader: DatasetReader,
) -> Inputs:
    tokenizer = given.tokenizer
    if tokenizer is None:
        tokenizer = source.load_tokenizer(settings.rewards.trust_remote_code)
    sampling = _sampling_options(settings.sampling, _stop_ids(source, tokenizer))
    positions = source.config.max_position_embeddings
    completion, flag = longest_completion(settings)
    limit = prompt_limit(positions, settings.sampler, completion, settings.data.max_length, flag)
    maker = PromptMaker(settings.data, tokenizer, limit, started, has_environment=bool(settings.episodes.environment))
    splits = load_splits(maker, reader, settings.evaluation, given.train, given.validation)
    if isinstance(settings, EvalSettings):  # `eval` uses only the held-out part of --dataset
        splits = replace(splits, train=splits.train[:0])
    _check_token_ids(splits.train + splits.validation, source)
    _check_media(splits.train + splits.validation, source)
    sft_examples = load_sft_dataset(
        _sft_datasets(settings), reader, maker.template, sampling.stop_ids, limit + completion
    )
    reader.finish()
    longest = int((splits.train + splits.validation).lengths.max())
    room = settings.episodes.prompt_room(longest, limit, settings.data.max_length)
    episodes = MultiTurnContext.of(settings.episodes, sampling.max_tokens, maker.template, tokenizer, source, room)
    return Inputs(tokenizer, sampling, limit, splits, sft_examples, episodes)


def _check_token_ids(prompts: StoredPrompts[Prompt], source: ModelSource) -> None:
    vocab = source.spec.vocab
    if prompt := next(iter(prompts.select(prompts.top_ids >= vocab)), None):
        raise UserError(
            f"--model: the tokenizer gives id {max(prompt.ids)} for {prompt.where}, but the "
            f"model has {vocab} embeddings. Use the model's own tokenizer, or resize its embeddings."
        )


def _check_media(prompts: StoredPrompts[Prompt], source: ModelSource) -> None:
    """Refuse a row with an image for a model that could see it. For a text model, such a column may mean anything."""
    for column in sorted(name for name in prompts.columns if name.lower().removesuffix("s") in MEDIA):
        if prompt := next((each for each in prompts if each.columns.get(column)), None):
            problem = f"{prompt.where} has a value in the column {column}, but the model is given only text."
            if source.spec.is_multimodal:
                fix = f"""If the prompts don't need it, rename it: --columns '{{"{column}": "unused"}}'."""
                raise UserError(f"{problem} Images, video and audio are not supported. {fix}")
            notify(problem)


def _sft_datasets(settings: Settings | EvalSettings) -> tuple[str, ...]:
    return settings.batch.chord_sft_dataset if isinstance(settings, Settings) else ()


def _reader_options(settings: Settings | EvalSettings) -> list[dict[str, bool]]:
    """Return the options of today's reader, and then those of the older readers that a checkpoint may have used."""
    names = (*settings.data.dataset, *settings.evaluation.val_dataset, *_sft_datasets(settings))
    options: list[dict[str, bool]] = [{}, {"keeps_line_endings": False}]
    if any(os.path.isdir(DatasetSpec.parse("--dataset", name).name) for name in names):  # noqa: PTH112
        options += [{"typed_folders": True}, {"typed_folders": True, "keeps_line_endings": False}]
    return options


def _stop_ids(source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Return the model's end tokens, and the token that ends a turn in its chat template. A base model omits that."""
    listed, turn_end = source.stop_ids(tokenizer), turn_end_id(tokenizer)
    if turn_end is None or turn_end in listed:
        return listed
    notify(
        f"Completions also end at {tokenizer.decode([turn_end])}, which ends a turn in the chat template. The model's "
        "generation_config.json doesn't list it, so add it there before you serve the model."
    )
    return (*listed, turn_end)


def _sampling_options(settings: SamplingSettings, stop_ids: tuple[int, ...]) -> SamplingOptions:
    return SamplingOptions(
        max_tokens=settings.max_completion_length,
        temperature=settings.temperature,
        top_p=settings.top_p,
        top_k=max(settings.top_k, 0),
        stop_ids=stop_ids,
        stop_words=settings.stop_words,
    )
