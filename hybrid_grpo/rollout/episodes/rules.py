"""What all the episodes of a run have in common."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tqdm import tqdm
from transformers import PreTrainedTokenizerBase

from hybrid_grpo.config.episodes import EpisodeSettings
from hybrid_grpo.data import hermes
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.rewards import swift
from hybrid_grpo.rewards.failures import own_traceback
from hybrid_grpo.rewards.signature import Signature
from hybrid_grpo.rewards.swift_turns import MultiTurnScheduler
from hybrid_grpo.runtime.errors import UserError, did_you_mean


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
        return {number for number, token in added if token.special and token.content not in hermes.TAGS}
