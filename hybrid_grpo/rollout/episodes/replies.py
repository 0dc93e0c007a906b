"""Checks what a scheduler hands back, and copies it out of the scheduler's reach."""

import json
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import asdict, is_dataclass
from typing import Any

from hybrid_grpo.data.conversation import Message
from hybrid_grpo.rollout.episodes.tokens import Tokens, common_length


class Misuse(Exception):
    """A scheduler broke the rules. The message carries on from its name."""


def as_json(value: Any) -> Any:
    """It is sent to other ranks and saved in checkpoints. Half a surrogate pair, which a model can spell, becomes ?."""
    return json.loads(json.dumps(value, ensure_ascii=False, default=_plain).encode(errors="replace"))


def messages_of(holder: Any) -> list[Message]:
    messages = getattr(holder, "messages", None)
    if not isinstance(messages, list | tuple) or not messages:
        raise Misuse(f"gave {holder!r:.60} in place of a request. Pass on the one that it got, with its messages.")
    found = as_json(messages)
    if found[-1] == {"role": "assistant", "content": None}:  # how ms-swift's loops ask for more of the last message
        found.pop()
    for message in found:
        if not (isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))):
            raise Misuse(f'added the message {message!r:.80}. Write it as {{"role": ..., "content": "text"}}.')
    return found


def dict_of(value: Any, source: str) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise Misuse(f"gave {value!r:.60} as {source}. Give a dict.")
    return value or {}


def replacement_in(result: Mapping[str, Any], sampled: Tokens) -> Tokens | None:
    """The tokens that a `step` puts in the place of those that were sampled in its turn."""
    ids, mask, logprobs = map(result.get, ("response_token_ids", "response_loss_mask", "rollout_logprobs"))
    if ids is None:
        if mask is not None:
            raise Misuse("gave response_loss_mask without response_token_ids. Give both.")
        return None
    ids = tuple(map(operator.index, ids))
    agreeing = common_length(ids, sampled.ids)
    mask = [place < agreeing for place in range(len(ids))] if mask is None else checked_mask(mask, ids)
    if logprobs is None or not len(logprobs):
        if any(mask[agreeing:]):
            raise Misuse("put a loss on tokens that the model didn't sample. Mask them, or give rollout_logprobs.")
        logprobs = [value for value, kept in zip(sampled.logprobs, mask, strict=False) if kept]
    if len(logprobs) != sum(mask) or not all(map(math.isfinite, logprobs)):
        raise Misuse(
            f"gave {len(logprobs)} rollout_logprobs. Give a finite one for each of {sum(mask)} unmasked tokens."
        )
    values = map(float, logprobs)
    return Tokens(ids, tuple(next(values) if kept else 0.0 for kept in mask), tuple(mask))


def checked_mask(mask: Sequence[Any], ids: Sequence[int]) -> list[bool]:
    if len(mask) != len(ids) or any(value not in (0, 1) for value in mask):
        raise Misuse(f"gave the response_loss_mask {mask!r:.60} for {len(ids)} tokens. Give a 0 or a 1 for each.")
    return [bool(value) for value in mask]


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)
