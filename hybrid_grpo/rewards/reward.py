"""What the scorer and a reward of any kind hand each other."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Completion, Group, Prompt

type Batch = Sequence[tuple[Prompt, Completion]]
type FailureKind = Literal["timeouts", "crashes", "errors"]  # as the metrics that count them are named


class RewardError(UserError):
    """A reward failed during a run, which should save and stop."""


@dataclass(frozen=True)
class RewardContext:
    """What rewards need to know of the run."""

    flags: Mapping[str, Any] = field(default_factory=dict)  # every setting, flat
    columns: Collection[str] = ()  # functions get these in every batch, even one in which no row has them
    device: str = "cpu"  # of reward models
    given: Mapping[str, Any] = field(default_factory=dict)  # a script's own callables and Classifiers, by name
    trl_shapes: bool = False  # whether the completion of a chat prompt is a list of one turn
    hub_commits: Mapping[str, str] = field(default_factory=dict)  # by hub id; left out: the main branch


@dataclass(frozen=True)
class Classifier:
    """A reward model."""

    model: Any  # a hub id, a folder or a loaded model
    tokenizer: Any = None  # left out: the model's own


@dataclass(frozen=True)
class Failure:
    kind: FailureKind
    message: str  # names the reward and the row


@dataclass(frozen=True)
class Outcome:
    """What one reward made of one completion."""

    value: float | None = None
    failure: Failure | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)  # for the log of completions
    notice: str | None = None


class Reward(Protocol):
    @property
    def in_workers(self) -> bool: ...

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        """Raises UserError for prompts that can't be scored, and returns notices. Runs before training."""

    def load(self) -> None:
        """Gets ready to score, if it isn't yet."""

    def submit(self, groups: Sequence[Group]) -> Iterable[Outcome]:
        """Begins the work. Iterating waits for it, and gives one outcome per completion."""


def pairs(groups: Iterable[Group]) -> Batch:
    return [(group.prompt, completion) for group in groups for completion in group.completions]


def place(prompt: Prompt) -> str:
    return prompt.where or f"{prompt.dataset}, row {prompt.row + 1}"


def missing_column(reward: str, needed: str, prompt: Prompt, fix: str) -> UserError:
    return UserError(
        f"{place(prompt)}: the reward {reward} needs the column {needed}. "
        f"Columns found: {', '.join(prompt.columns)}. {fix}"
    )
