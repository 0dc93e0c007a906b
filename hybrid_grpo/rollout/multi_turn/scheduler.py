"""Loads a multi-turn scheduler, and checks and copies what it returns."""

import json
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from transformers import PreTrainedTokenizerBase

from hybrid_grpo.config.episodes import EpisodeSettings
from hybrid_grpo.data.messages import Message
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.errors import UserError, did_you_mean
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.plugins import swift
from hybrid_grpo.plugins.environments import Environments
from hybrid_grpo.plugins.swift import MultiTurnScheduler
from hybrid_grpo.reporting.terminal import print_line
from hybrid_grpo.rewards.base import own_traceback
from hybrid_grpo.rewards.function import Signature
from hybrid_grpo.rollout.multi_turn.tool_scheduler import ToolScheduler


class SchedulerError(Exception):
    """A scheduler misused the API. The message continues the sentence "The scheduler <name> ..."."""


@dataclass
class MultiTurnContext:
    """What all episodes of a run share: the settings, the chat template and the user's scheduler.

    It can be pickled until the scheduler is built.
    """

    settings: EpisodeSettings
    max_tokens: int  # after the row's prompt
    template: ChatTemplate
    tokenizer: PreTrainedTokenizerBase
    vocab: int  # the model's vocabulary size
    prompt_room: int = 0  # the prompt length that the run has planned for
    environments: Environments | None = None  # set by `start`
    _warned: set[str] = field(default_factory=set)  # the kinds of warning that this process has shown
    shown_roles: set[str] = field(default_factory=set)  # the roles that the chat template is known to render

    @classmethod
    def of(
        cls,
        settings: EpisodeSettings,
        max_completion_length: int,
        template: ChatTemplate,
        tokenizer: PreTrainedTokenizerBase,
        source: ModelSource,
        prompt_room: int,
    ) -> "MultiTurnContext | None":
        """Build it from the run's settings. Returns None if the run has no episodes."""
        if settings.name is None:
            return None
        return cls(
            settings, settings.length(max_completion_length), template, tokenizer, source.spec.vocab, prompt_room
        )

    def start(self, environments: Environments | None) -> None:
        """Build the scheduler now, so that it fails early. Call on a replica's leader, after the plugins are loaded."""
        self.environments = environments
        _ = self.scheduler

    @cached_property
    def scheduler(self) -> Any:
        values = {"max_turns": self.settings.max_turns, "tokenizer": self.tokenizer, "template": self.template}
        if self.environments:
            return ToolScheduler(self.environments, self.warn_once, **values)
        name = str(self.settings.multi_turn_scheduler)
        cls = scheduler_class(name)
        try:
            scheduler = cls(**{key: values[key] for key in Signature.of(cls).taken(values)})
        except (Exception, SystemExit) as error:
            raise UserError(f"The scheduler {name} failed to build:\n{own_traceback(error)}") from error
        for key, value in values.items():  # a constructor may not have passed them on
            if vars(scheduler).get(key) is None:
                vars(scheduler)[key] = value
        return scheduler

    def warn_once(self, kind: str, text: str) -> None:
        """Print a warning about the scheduler, once per kind and process."""
        if kind not in self._warned:
            self._warned.add(kind)
            print_line(f"The {self.settings.subject} {text}")


def scheduler_class(name: str) -> type[MultiTurnScheduler]:
    """Look up a registered scheduler. Call this after the plugins are loaded."""
    if name not in swift.multi_turns:
        raise UserError(
            f"--multi_turn_scheduler {name}: no plugin has put that name in multi_turns."
            f"{did_you_mean(name, swift.multi_turns)} Give the file that does with --external_plugins."
        )
    found = swift.multi_turns[name]
    if not (isinstance(found, type) and issubclass(found, MultiTurnScheduler)):
        raise UserError(f"--multi_turn_scheduler {name} is {found!r:.60}. Register a subclass of MultiTurnScheduler.")
    return found


@dataclass(frozen=True)
class Tokens:
    """Token ids, with their log-probabilities and their loss mask."""

    ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()  # 0 where masked
    mask: tuple[bool, ...] = ()

    @classmethod
    def masked(cls, ids: Sequence[int]) -> "Tokens":
        """Build tokens that the model didn't sample, and that have no loss."""
        return cls(tuple(ids), (0.0,) * len(ids), (False,) * len(ids))

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.ids + other.ids, self.logprobs + other.logprobs, self.mask + other.mask)

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[part], self.logprobs[part], self.mask[part])


def as_json(value: Any) -> Any:
    """Return a copy made of JSON values, which can be sent to other ranks and saved in checkpoints.

    A lone surrogate, which a model can produce, becomes "?".
    """
    return json.loads(json.dumps(value, ensure_ascii=False, default=_to_json_value).encode(errors="replace"))


def messages_of(holder: Any) -> list[Message]:
    """Return a checked copy of `holder.messages`."""
    messages = getattr(holder, "messages", None)
    if not isinstance(messages, list | tuple) or not messages:
        raise SchedulerError(
            f"gave {holder!r:.60} in place of a request. Pass on the one that it got, with its messages."
        )
    found = as_json(messages)
    if found[-1] == {"role": "assistant", "content": None}:  # how ms-swift's loops ask for more of the last message
        found.pop()
    for message in found:
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise SchedulerError(f'added the message {message!r:.80}. Write it as {{"role": ..., "content": "text"}}.')
    return found


def checked_dict(value: Any, source: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise SchedulerError(f"gave {value!r:.60} as {source}. Give a dict.")
    return value or {}


def replacement_tokens(result: Mapping[str, Any], sampled: Tokens) -> Tokens | None:
    """Return the tokens with which a scheduler's `step` replaces the `sampled` turn, or None if it gave none."""
    ids, mask, logprobs = map(result.get, ("response_token_ids", "response_loss_mask", "rollout_logprobs"))
    if ids is None:
        if mask is not None:
            raise SchedulerError("gave response_loss_mask without response_token_ids. Give both.")
        return None
    ids = tuple(map(operator.index, ids))
    unchanged = common_prefix_length(ids, sampled.ids)
    mask = [position < unchanged for position in range(len(ids))] if mask is None else checked_mask(mask, ids)
    if logprobs is None or not len(logprobs):
        if any(mask[unchanged:]):
            raise SchedulerError(
                "put a loss on tokens that the model didn't sample. Mask them, or give rollout_logprobs."
            )
        logprobs = [value for value, kept in zip(sampled.logprobs, mask, strict=False) if kept]
    if len(logprobs) != sum(mask) or not all(map(math.isfinite, logprobs)):
        raise SchedulerError(
            f"gave {len(logprobs)} rollout_logprobs. Give a finite one for each of {sum(mask)} unmasked tokens."
        )
    values = map(float, logprobs)
    return Tokens(ids, tuple(next(values) if kept else 0.0 for kept in mask), tuple(mask))


def checked_mask(mask: Sequence[Any], ids: Sequence[int]) -> list[bool]:
    if len(mask) != len(ids) or any(value not in (0, 1) for value in mask):
        raise SchedulerError(
            f"gave the response_loss_mask {mask!r:.60} for {len(ids)} tokens. Give a 0 or a 1 for each."
        )
    return [bool(value) for value in mask]


def common_prefix_length(*sequences: Sequence[object]) -> int:
    """Return the length of the prefix that all the sequences share."""
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False)))


def _to_json_value(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
