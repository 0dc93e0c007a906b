"""The records that are passed between the parts of a training step, and `derive_seed`."""

import hashlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainSerializer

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


@dataclass(frozen=True)
class Completion:
    """One sampled completion, or all the tokens of a multi-turn episode after its prompt."""

    ids: tuple[int, ...]  # as sampled, with the stop token
    logprobs: tuple[float, ...]  # the sampler's: at the sampling temperature, over the whole vocabulary
    finish_reason: FinishReason
    text: str  # for rewards and logs; never tokenized again
    policy_version: int  # the number of optimizer steps behind the weights that sampled it
    loss_mask: tuple[bool, ...] | None = None  # False for a token that the model didn't write; None if it wrote all
    trajectory: Trajectory | None = None  # then `text` is the model's last message
    routes: Routes | None = field(default=None, repr=False)  # with --router_replay
    # (first token, version) pairs, only if several versions sampled it. `policy_version` is then the oldest.
    policy_versions: tuple[tuple[int, int], ...] | None = None

    @property
    def length(self) -> int:
        """The number of tokens that the model generated."""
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
    old_logprobs: tuple[float, ...] | None = None
    ref_logprobs: tuple[float, ...] | None = None
    old_is_rollout: bool = False  # `old_logprobs` came from the sampler (--async_generate), not the trainer

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        return self.prompt.ids

    @property
    def ids(self) -> tuple[int, ...]:
        return self.completion.ids

    @property
    def loss_mask(self) -> tuple[bool, ...]:
        if self.filtered:
            return (False,) * len(self.ids)
        return self.completion.loss_mask or (True,) * len(self.ids)


def samples_of(groups: Iterable[ScoredGroup]) -> tuple[Sample, ...]:
    """Return a sample for each completion, with no advantage yet."""
    return tuple(
        Sample(scored.group.id, scored.group.prompt, completion, score, advantage=0.0)
        for scored in groups
        for completion, score in zip(scored.group.completions, scored.scores, strict=True)
    )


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


def derive_seed(*parts: int | str) -> int:
    """Return a 63-bit seed. The parts are hashed, so that similar inputs give unrelated random streams."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
