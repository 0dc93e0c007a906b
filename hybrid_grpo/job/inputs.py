"""A job's inputs: its model, tokenizer, data and rewards, read and checked before any weights load."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from math import ceil
from typing import Any

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.checkpoint.format import RunRecord
from hybrid_grpo.checkpoint.resume import Changes, ResumePoint, claim_folder
from hybrid_grpo.config.algorithm import EvaluationSettings, SamplingSettings
from hybrid_grpo.config.inputs import RewardSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.data.dataset import PromptMaker, Splits, digests, load_splits
from hybrid_grpo.data.load import DatasetReader, DatasetSpec, Table, Tables
from hybrid_grpo.data.rows import progress
from hybrid_grpo.data.sft import SFTDataset, load_sft_dataset
from hybrid_grpo.data.store import StoredPrompts
from hybrid_grpo.distributed.node import started_by_launcher
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.planning.defaults import prompt_limit
from hybrid_grpo.records import Prompt, SFTExample
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.resharding.initial_weights import InitialWeights
from hybrid_grpo.rewards.base import RewardContext
from hybrid_grpo.rewards.manager import RewardManager
from hybrid_grpo.rollout.base import SamplingOptions
from hybrid_grpo.rollout.multi_turn.scheduler import Episodes, scheduler_class


@dataclass(frozen=True)
class InMemory:
    """What a Python caller has loaded already."""

    train: Table | None = None
    validation: Tables | None = None
    tokenizer: PreTrainedTokenizerBase | None = None  # in place of the model's own
    rewards: RewardContext = field(default_factory=RewardContext)  # the run fills in its flags, columns and device


@dataclass(frozen=True)
class Validation:
    """The rows of an evaluation, and how they are sampled and judged."""

    prompts: StoredPrompts[Prompt]
    settings: EvaluationSettings  # with everything chosen
    sampling: SamplingOptions
    seed: int
    at_once: int  # completions that a sampler is given at a time
    tokenizer: PreTrainedTokenizerBase
    episodes: Episodes | None


@dataclass(frozen=True)
class CheckedJob:
    """All that a dry run finds out."""

    settings: Settings  # with everything chosen
    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    prompts: StoredPrompts[Prompt]
    sft_examples: StoredPrompts[SFTExample]  # CHORD's
    validation: Validation | None
    sampling: SamplingOptions
    episodes: Episodes | None
    steps: int
    folder: RunFolder
    reference: ModelSource | None  # --ref_model
    start: ResumePoint
    record: RunRecord  # for its checkpoints, with the progress that it starts from
    changes: Changes  # since the checkpoint that it starts from
    summary: str

    @property
    def every_prompt(self) -> StoredPrompts[Prompt]:
        return self.prompts + self.validation.prompts if self.validation else self.prompts

    @property
    def columns(self) -> set[str]:
        return self.every_prompt.columns


@dataclass(frozen=True)
class Job(CheckedJob):
    """Picklable: a launcher prepares it once for all its ranks."""

    initial_weights: InitialWeights
    rewards: RewardContext  # as it was given, and with the hub commits

    def claim_folder(self) -> None:
        claim_folder(self.folder, self.start, self.record.args, self.changes)


def check_gpus(local_ranks: int) -> None:
    """Ranks that a launcher started may each see only their own GPU, and are checked when they meet."""
    if 0 < (gpus := gpu_count()) < local_ranks and not started_by_launcher():
        raise UserError(
            f"This node would run {local_ranks} processes on {gpus} visible GPUs. "
            f"Set NPROC_PER_NODE to {gpus}, or widen CUDA_VISIBLE_DEVICES."
        )


def check_token_ids(prompts: StoredPrompts[Prompt], source: ModelSource) -> None:
    vocab = source.architecture.dims.vocab
    if prompt := next(iter(prompts.select(prompts.top_ids >= vocab)), None):
        raise UserError(
            f"--model: the tokenizer gives id {max(prompt.ids)} for {prompt.where}, but the "
            f"model has {vocab} embeddings. Use the model's own tokenizer, or resize its embeddings."
        )


def check_rewards(
    settings: RewardSettings,
    flags: Mapping[str, Any],
    prompts: StoredPrompts[Prompt],
    given: RewardContext | None = None,
    *,
    dry_run: bool,
) -> list[str]:
    """Returns notices only to a dry run: otherwise each rank loads the rewards again, and they are shown then."""
    if gpu_count() and settings.external_plugins and not dry_run:  # a plugin may load a model, and take a GPU here
        return []
    with RewardManager(
        settings, replace(given or RewardContext(), flags=flags, columns=prompts.columns)
    ) as reward_manager:
        notices = reward_manager.check(prompts)
    if name := flags.get("multi_turn_scheduler"):
        scheduler_class(name)
    return notices if dry_run else []


@dataclass(frozen=True)
class Inputs:
    tokenizer: PreTrainedTokenizerBase
    sampling: SamplingOptions
    limit: int  # on a prompt's tokens
    splits: Splits
    sft_examples: SFTDataset
    episodes: Episodes | None
    notices: tuple[str, ...]
    digests: dict[str, str]

    @classmethod
    def load(
        cls, settings: Settings, source: ModelSource, given: InMemory, started: datetime, saved: Mapping[str, str]
    ) -> "Inputs":
        """`saved` has the digests of the checkpoint that the run starts from."""
        read = partial(cls._read, settings, source, given, started)
        if not _has_saved_folder(settings, saved):
            return read(DatasetReader(settings.data))
        # Version 0.1.0 left a folder's JSON and CSV files to `datasets`. A run of its goes on with the same rows.
        with suppress(UserError):
            if (inputs := read(DatasetReader(settings.data)))._matches(saved):
                return inputs
        with suppress(UserError):
            if (inputs := read(DatasetReader(settings.data, typed_folders=True)))._matches(saved):
                notice = "As in the checkpoint's run, `datasets` reads the folders, and guesses their columns' types."
                return replace(inputs, notices=(*inputs.notices, notice))
        return read(DatasetReader(settings.data))

    @classmethod
    def _read(
        cls, settings: Settings, source: ModelSource, given: InMemory, started: datetime, reader: DatasetReader
    ) -> "Inputs":
        tokenizer = given.tokenizer
        if tokenizer is None:
            tokenizer = source.load_tokenizer(settings.rewards.trust_remote_code)
        sampling = sampling_options(settings.sampling, source.stop_ids(tokenizer))
        positions = source.config.max_position_embeddings
        completion, flag = settings.completion_tokens, settings.episodes.length_flag
        limit = prompt_limit(positions, settings.sampler, completion, settings.data.max_length, flag)
        maker = PromptMaker(settings.data, tokenizer, limit, started)
        splits = load_splits(maker, reader, settings.evaluation, given.train, given.validation)
        check_token_ids(prompts := splits.train + splits.validation, source)
        names, room = settings.batch.chord_sft_dataset, limit + completion
        sft_examples = load_sft_dataset(names, reader, maker.template, sampling.stop_ids, room)
        notices = (*reader.finish(), *splits.notices, *sft_examples.notices)
        found = digests((prompt.dataset, prompt.row, prompt.columns) for prompt in progress("checking", prompts))
        episodes = Episodes.of(settings.episodes, sampling.max_tokens, maker.template, tokenizer, source)
        found |= sft_examples.digests
        return cls(tokenizer, sampling, limit, splits, sft_examples, episodes, notices, found)

    def _matches(self, saved: Mapping[str, str]) -> bool:
        return all(saved.get(name, digest) == digest for name, digest in self.digests.items())

    @property
    def every_prompt(self) -> StoredPrompts[Prompt]:
        return self.splits.train + self.splits.validation

    @property
    def longest_prompt(self) -> int:
        """To plan for: a demonstration must fit where a prompt and its completion do."""
        longest = int(self.every_prompt.lengths.max())
        return max(longest, self.sft_examples.longest - (self.episodes or self.sampling).max_tokens)

    def validation(self, settings: Settings, ranks: int) -> Validation | None:
        if not self.splits.validation:
            return None
        evaluation = settings.evaluation
        in_training = ceil((settings.batch.global_batch_size or 1) / ranks)  # planned to fit
        at_once = evaluation.at_once(bool(settings.sampler.use_vllm), in_training)
        sampling = replace(self.sampling, temperature=evaluation.eval_temperature or 0)
        rows, seed = self.splits.validation, settings.batch.seed
        return Validation(rows, evaluation, sampling, seed, at_once, self.tokenizer, self.episodes)


def _has_saved_folder(settings: Settings, saved: Mapping[str, str]) -> bool:
    names = (*settings.data.dataset, *settings.evaluation.val_dataset, *settings.batch.chord_sft_dataset)
    return bool(saved) and any(os.path.isdir(DatasetSpec.parse("--dataset", name).name) for name in names)  # noqa: PTH112


def sampling_options(settings: SamplingSettings, stop_ids: tuple[int, ...]) -> SamplingOptions:
    return SamplingOptions(
        max_tokens=settings.max_completion_length,
        temperature=settings.temperature,
        top_p=settings.top_p,
        top_k=max(settings.top_k, 0),
        stop_ids=stop_ids,
    )
