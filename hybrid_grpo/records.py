"""The records that are passed between the parts of a training step, and `derive_seed`."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, PlainSerializer

from hybrid_grpo.arrays import Array, Remote, TypeCode

# Expert ids of shape [tokens, layers, experts per token], in the narrowest unsigned type that fits. Base64 in JSON.
type Routes = Annotated[
    bytes,
    BeforeValidator(lambda value: b64decode(value) if isinstance(value, str) else value),
    PlainSerializer(lambda routes: b64encode(routes).decode(), when_used="json"),
]


def merge_routes(earlier: Routes | None, latest: Routes | None, ids: Sequence[int], kept: int) -> Routes | None:
    """Return the MoE routes for the `ids` of an episode's latest turn, keeping the earlier routes of the first `kept`.

    A later turn may recompute those tokens and route them differently, but the earlier routes produced the samples.
    """
    if earlier is None or latest is None:
        return latest
    edge = kept * len(latest) // len(ids)
    return earlier[:edge] + latest[edge:]


type FinishReason = Literal["stop", "length"]
type Metrics = dict[str, float]


@dataclass(frozen=True)
class Prompt:
    """One dataset row, rendered and tokenized."""

    dataset: str  # as the user named it
    row: int  # from 0
    messages: tuple[Mapping[str, Any], ...]  # what the chat template rendered
    columns: Mapping[str, Any]  # the whole row, for rewards
    text: str
    ids: tuple[int, ...]
    where: str = ""  # for messages about the row, such as "train.jsonl, line 3"


@dataclass(frozen=True)
class Trajectory:
    """The messages and metadata of a multi-turn episode."""

    messages: tuple[Mapping[str, Any], ...]  # the whole conversation
    spans: tuple[tuple[int, int], ...]  # where each of the model's messages starts and ends in the completion
    infos: Mapping[str, Any]  # the scheduler's rollout_infos as JSON values, with num_turns and perhaps timed_out
    tool_use: Any = field(default=None, compare=False, repr=False)  # a ToolUse, only on the rank that sampled it

    @property
    def logged(self) -> dict[str, Any]:
        return {"messages": self.messages, "rollout_infos": self.infos}


class PromptKey(NamedTuple):
    """Equal for completions that can share one copy of their prompt in a packed sequence."""

    tokens: int
    digest: bytes


class Summary(NamedTuple):
    """What every rank knows about a completion's tokens."""

    prompt: PromptKey
    routed_prompt: PromptKey | None  # with --router_replay: the start of the prompt that is shared, with its routes
    loss_tokens: int
    input_tokens: int  # the completion's tokens that the model must read: those before the last that has a loss
    logprob_sum: float  # the sampler's, over the tokens that have a loss


# The sampler's log-probabilities are float64, because a scheduler may give its own, and the log keeps them as given.
_TYPECODES: dict[str, TypeCode] = {"ids": "i", "logprobs": "d", "loss_mask": "B"}


@dataclass(frozen=True)
class Completion:
    """One sampled completion, or all the tokens of a multi-turn episode after its prompt.

    Its per-token values become an `Array` each. Once it has a holder, they are `Remote` on the other ranks.
    """

    ids: Sequence[int]  # as sampled, with the stop token
    logprobs: Sequence[float]  # the sampler's: at the sampling temperature, over the whole vocabulary
    finish_reason: FinishReason
    text: str  # for rewards and logs; never tokenized again
    policy_version: int  # the number of optimizer steps behind the weights that sampled it
    loss_mask: Sequence[bool] | None = None  # False for a token that the model didn't write; None if it wrote all
    trajectory: Trajectory | None = None  # then `text` is the model's last message
    routes: Routes | None = field(default=None, repr=False)  # with --router_replay
    # (first token, version) pairs, only if several versions sampled it. `policy_version` is then the oldest.
    policy_versions: tuple[tuple[int, int], ...] | None = None
    # Both are set after scoring: see distributed/holders.py.
    holder: int | None = field(default=None, compare=False)
    summary: Summary | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        for name, typecode in _TYPECODES.items():
            if not isinstance(values := getattr(self, name), Array | Remote | None):
                object.__setattr__(self, name, Array.of(typecode, values))

    @property
    def length(self) -> int:
        """The number of tokens that the model generated."""
        if self.summary:
            return self.summary.loss_tokens
        return len(self.ids) if self.loss_mask is None else sum(self.loss_mask)


@dataclass(frozen=True)
class Group:
    """The completions of one prompt."""

    id: int  # unique in the run
    prompt: Prompt
    completions: tuple[Completion, ...]


@dataclass(frozen=True)
class Score:
    """The rewards of one completion."""

    rewards: Mapping[str, float | None]  # by the name that the user typed; None where a function didn't apply
    total: float | None  # the weighted sum; None where no function applied
    extras: Mapping[str, Any] = field(default_factory=dict)  # what rewards logged with log_extra, as JSON values


@dataclass(frozen=True)
class ScoredGroup:
    group: Group
    scores: tuple[Score, ...]  # one per completion


@dataclass(frozen=True)
class Sample:
    """One completion, ready to be trained on."""

    group: int
    prompt: Prompt
    completion: Completion
    score: Score
    advantage: float
    steps: tuple[int, ...] = ()  # the optimizer steps that train on it
    # It counts in the batch, but no token has a loss. Set by --overlong_filter, and by `mask_zero_advantage`.
    filtered: bool = False
    # One per token that has a loss. An `old_logprobs` of None means on-policy: the training pass gives them.
    old_logprobs: Sequence[float] | None = None
    ref_logprobs: Sequence[float] | None = None
    old_is_rollout: bool = False  # `old_logprobs` came from the sampler, not from the trainer

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        return self.prompt.ids

    @property
    def ids(self) -> Sequence[int]:
        return self.completion.ids

    @property
    def loss_mask(self) -> Sequence[bool]:
        if self.filtered:
            return Array("B", bytes(len(self.ids)))
        return self.completion.loss_mask or Array("B", b"\1" * len(self.ids))

    @property
    def loss_tokens(self) -> int:
        """The number of tokens that have a loss."""
        return 0 if self.filtered else self.completion.length


def samples_of(groups: Iterable[ScoredGroup]) -> tuple[Sample, ...]:
    """Return a sample for each completion, with no advantage yet."""
    return tuple(
        Sample(scored.group.id, scored.group.prompt, completion, score, advantage=0.0)
        for scored in groups
        for completion, score in zip(scored.group.completions, scored.scores, strict=True)
    )


def groups_of(samples: Sequence[Sample]) -> list[ScoredGroup]:
    """Return the groups that `samples_of` made these samples from."""
    groups = []
    for group_id, members in groupby(samples, lambda sample: sample.group):
        group = list(members)
        completions, scores = tuple(each.completion for each in group), tuple(each.score for each in group)
        groups.append(ScoredGroup(Group(group_id, group[0].prompt, completions), scores))
    return groups


@dataclass(frozen=True)
class Batch:
    """The samples of one optimizer step, and the metrics of their rewards."""

    samples: tuple[Sample, ...]
    metrics: Metrics

    @property
    def steps(self) -> tuple[int, ...]:
        return self.samples[0].steps


@dataclass(frozen=True)
class SFTExample:
    """An expert's conversation, for CHORD's supervised term."""

    prompt_ids: tuple[int, ...]  # the tokens before the first assistant token; never empty
    ids: tuple[int, ...]  # the rest
    loss_mask: tuple[bool, ...]  # one per token of `ids`: True in the assistant's turns, their stop tokens included

    @property
    def loss_tokens(self) -> int:
        return sum(self.loss_mask)


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed. The parts are hashed, so that similar inputs give unrelated random streams."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
