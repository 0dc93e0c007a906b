"""Reads a run's data, and turns it into tokens."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from math import ceil

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.config.algorithm import SamplingSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.data.demonstrations import Demonstrations, load_demonstrations
from hybrid_grpo.data.digests import digests
from hybrid_grpo.data.progress import progress
from hybrid_grpo.data.prompts import PromptMaker
from hybrid_grpo.data.sources import DatasetReader
from hybrid_grpo.data.spec import DatasetSpec
from hybrid_grpo.data.splits import Splits, load_splits
from hybrid_grpo.data.stored import Stored
from hybrid_grpo.job.checks import check_token_ids
from hybrid_grpo.job.records import InMemory, Validation
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.planning.defaults import prompt_limit
from hybrid_grpo.rollout.episodes.rules import Episodes
from hybrid_grpo.rollout.sampler import SamplingOptions
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Prompt


@dataclass(frozen=True)
class Inputs:
    tokenizer: PreTrainedTokenizerBase
    sampling: SamplingOptions
    limit: int  # on a prompt's tokens
    splits: Splits
    demonstrations: Demonstrations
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
        demonstrations = load_demonstrations(names, reader, maker.template, sampling.stop_ids, room)
        notices = (*reader.finish(), *splits.notices, *demonstrations.notices)
        found = digests((prompt.dataset, prompt.row, prompt.columns) for prompt in progress("checking", prompts))
        episodes = Episodes.of(settings.episodes, sampling.max_tokens, maker.template, tokenizer, source)
        found |= demonstrations.digests
        return cls(tokenizer, sampling, limit, splits, demonstrations, episodes, notices, found)

    def _matches(self, saved: Mapping[str, str]) -> bool:
        return all(saved.get(name, digest) == digest for name, digest in self.digests.items())

    @property
    def every_prompt(self) -> Stored[Prompt]:
        return self.splits.train + self.splits.validation

    @property
    def longest_prompt(self) -> int:
        """To plan for: a demonstration must fit where a prompt and its completion do."""
        longest = int(self.every_prompt.lengths.max())
        return max(longest, self.demonstrations.longest - (self.episodes or self.sampling).max_tokens)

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
