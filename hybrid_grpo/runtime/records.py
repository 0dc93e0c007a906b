"""What the parts hand each other during a step, in the order in which it comes to be."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

type FinishReason = Literal["stop", "length"]
type Metrics = dict[str, float]


@dataclass(frozen=True)
class Prompt:
    dataset: str  # as the user named it
    row: int  # from 0
    messages: tuple[Mapping[str, Any], ...]  # what the chat template rendered
    columns: Mapping[str, Any]  # the whole row, for rewards
    text: str
    ids: tuple[int, ...]
    where: str = ""  # for messages about the row, such as "train.jsonl, line 3"


@dataclass(frozen=True)
class Completion:
    ids: tuple[int, ...]  # as sampled, with the stop token
    logprobs: tuple[float, ...]  # the sampler's: at the sampling temperature, over the whole vocabulary
    finish_reason: FinishReason
    text: str  # for rewards and logs; never tokenized again
    policy_version: int  # optimizer steps that the sampler's weights had had


@dataclass(frozen=True)
class Group:
    """The completions of one prompt."""

    id: int  # unique in the run
    prompt: Prompt
    completions: tuple[Completion, ...]


@dataclass(frozen=True)
class Score:
    rewards: Mapping[str, float | None]  # by the name that the user typed; None where a function didn't apply
    total: float | None  # the weighted sum; None where no function applied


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
