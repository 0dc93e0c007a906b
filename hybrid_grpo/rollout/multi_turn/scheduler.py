"""Loads a multi-turn scheduler, and checks and copies what it returns."""

import json
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from hybrid_grpo.config.inputs import EpisodeSettings
from hybrid_grpo.data.messages import Message
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.data.tools import TAGS
from hybrid_grpo.errors import UserError, did_you_mean
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.plugins import swift
from hybrid_grpo.plugins.swift import MultiTurnScheduler
from hybrid_grpo.rewards.base import own_traceback
from hybrid_grpo.rewards.function import Signature


def common_length(*sequences: Sequence[object]) -> int:
    """Of the start that they all share."""
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False)))


@dataclass(frozen=True)
class Tokens:
    ids: tuple[int, ...] = ()
    logprobs: tuple[float, ...] = ()  # 0 where masked
    mask: tuple[bool, ...] = ()

    @classmethod
    def given(cls, ids: Sequence[int]) -> "Tokens":
        """Those that the model didn't write."""
        return cls(tuple(ids), (0.0,) * len(ids), (False,) * len(ids))

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.ids + other.ids, self.logprobs + other.logprobs, self.mask + other.mask)

    def __getitem__(self, part: slice) -> "Tokens":
        return Tokens(self.ids[part], self.logprobs[part], self.mask[part])


class SchedulerError(Exception):
    """A scheduler broke the rules. The message carries on from its name."""


def as_json(value: Any) -> Any:
    """It is sent to other ranks and saved in checkpoints. Half a surrogate pair, which a model can spell, becomes ?."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=_plain).encode(errors="replace"))


def messages_of(holder: Any) -> list[Message]:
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


def dict_of(value: Any, source: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise SchedulerError(f"gave {value!r:.60} as {source}. Give a dict.")
    return value or {}


def replacement_in(result: Mapping[str, Any], sampled: Tokens) -> Tokens | None:
    """The tokens that a `step` puts in the place of those that were sampled in its turn."""
    ids, mask, logprobs = map(result.get, ("response_token_ids", "response_loss_mask", "rollout_logprobs"))
    if ids is None:
        if mask is not None:
            raise SchedulerError("gave response_loss_mask without response_token_ids. Give both.")
        return None
    ids = tuple(map(operator.index, ids))
    unchanged = common_length(ids, sampled.ids)
    mask = [place < unchanged for place in range(len(ids))] if mask is None else checked_mask(mask, ids)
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


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def scheduler_class(name: str) -> type[MultiTurnScheduler]:
    """Call it once the plugins are loaded."""
    if name not in swift.multi_turns:
        raise UserError(
            f"--multi_turn_scheduler {name}: no plugin has put that name in multi_turns."
            f"{did_you_mean(name, swift.multi_turns)} Give the file that does with --external_plugins."
        )
    found = swift.multi_turns[name]
    if not (isinstance(found, type) and issubclass(found, MultiTurnScheduler)):
        raise UserError(f"--multi_turn_scheduler {name} is {found!r:.60}. Register a subclass of MultiTurnScheduler.")
    return found


@dataclass
class Episodes:
    """Picklable until it is started."""

    settings: EpisodeSettings
    max_tokens: int  # after the row's prompt
    template: ChatTemplate
    tokenizer: PreTrainedTokenizerBase
    vocab: int  # the model's
    said: set[str] = field(default_factory=set)  # the kinds of notice that this process has shown
    shown_roles: set[str] = field(default_factory=set)  # those that the template is known not to skip

    @classmethod
    def of(
        cls,
        settings: EpisodeSettings,
        max_completion_length: int,
        template: ChatTemplate,
        tokenizer: PreTrainedTokenizerBase,
        source: ModelSource,
    ) -> "Episodes | None":
        if settings.multi_turn_scheduler is None:
            return None
        return cls(
            settings, settings.length(max_completion_length), template, tokenizer, source.architecture.dims.vocab
        )

    def start(self) -> None:
        """On a replica's leader, once the plugins are loaded: does now what the first episode would."""
        _ = self.scheduler

    @cached_property
    def scheduler(self) -> Any:
        name = str(self.settings.multi_turn_scheduler)
        cls = scheduler_class(name)
        values = {"max_turns": self.settings.max_turns, "tokenizer": self.tokenizer, "template": self.template}
        try:
            scheduler = cls(**{key: values[key] for key in Signature.of(cls).taken(values)})
        except (Exception, SystemExit) as error:
            raise UserError(f"The scheduler {name} failed to build:\n{own_traceback(error)}") from error
        for key, value in values.items():  # a constructor may not have passed them on
            if vars(scheduler).get(key) is None:
                vars(scheduler)[key] = value
        return scheduler

    def say_once(self, kind: str, text: str) -> None:
        """From whichever rank finds it out."""
        if kind not in self.said:
            self.said.add(kind)
            tqdm.write(f"The scheduler {self.settings.multi_turn_scheduler} {text}", file=sys.stderr)

    def text(self, ids: Sequence[int]) -> str:
        """Without special tokens, unless they mark a tool call."""
        shown = [token for token in ids if token not in self._hidden]
        return str(self.tokenizer.decode(shown, clean_up_tokenization_spaces=False))

    @cached_property
    def _hidden(self) -> set[int]:
        added = self.tokenizer.added_tokens_decoder.items()
        return {number for number, token in added if token.special and token.content not in TAGS}
