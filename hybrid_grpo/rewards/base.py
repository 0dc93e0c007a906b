"""The interface of a reward, the checks on what it returns, and the handling of its failures."""

import math
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from hybrid_grpo.errors import UserError
from hybrid_grpo.records import Completion, Group, Prompt
from hybrid_grpo.rewards.json_values import shortened, to_json_value

type Batch = Sequence[tuple[Prompt, Completion]]
type FailureKind = Literal["timeouts", "crashes", "errors"]  # also the names of the metrics that count them

_MAX_RETRY_DELAY = 30  # seconds
# Before FailureLimit stops a run. Fewer failures may be one bad row, or one call of a batch function.
_MIN_BATCHES, _MIN_SCORES = 3, 64


class RewardError(UserError):
    """A reward failed during a run, which should save and stop."""


@dataclass(frozen=True)
class RewardContext:
    """What the rewards need to know about the run."""

    flags: Mapping[str, Any] = field(default_factory=dict)  # every setting, by flag name
    columns: Collection[str] = ()  # functions get these in every batch, even one in which no row has them
    device: str = "cpu"  # of reward models
    given: Mapping[str, Any] = field(default_factory=dict)  # a script's own callables and Classifiers, by name
    trl_shapes: bool = False  # whether the completion of a chat prompt is a list of one turn
    hub_commits: Mapping[str, str] = field(default_factory=dict)  # by hub id; default: the main branch
    environments: Any = None  # a script's Environments: its tools and environment factories


@dataclass(frozen=True)
class Classifier:
    """A reward model."""

    model: Any  # a hub id, a folder or a loaded model
    tokenizer: Any = None  # default: the model's own


@dataclass(frozen=True)
class Failure:
    """A reward's failure to score a completion."""

    kind: FailureKind
    message: str  # names the reward and the row


@dataclass(frozen=True)
class RewardResult:
    """The result of one reward for one completion."""

    value: float | None = None
    failure: Failure | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    extras: Mapping[str, Any] = field(default_factory=dict)  # for the log of completions
    outputs: Mapping[str, Any] = field(default_factory=dict)  # what its dict held besides the score, as JSON values
    notice: str | None = None


class Reward(Protocol):
    @property
    def in_workers(self) -> bool: ...

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        """Check the prompts before training, and return notices. Raises UserError if a prompt can't be scored."""

    def load(self) -> None:
        """Load whatever scoring needs, unless that has been done."""

    def submit(self, groups: Sequence[Group]) -> Iterable[RewardResult]:
        """Start scoring. Iterating over the return value waits, and gives one result per completion."""


def list_completions(groups: Iterable[Group]) -> Batch:
    """Return a (prompt, completion) pair for each completion."""
    return [(group.prompt, completion) for group in groups for completion in group.completions]


def describe_row(prompt: Prompt) -> str:
    """Return where a prompt is, for a message. This includes its `row` in the logs, which counts from 0."""
    where = prompt.where or f"{prompt.dataset}, row {prompt.row}"
    return where if where.endswith(f", row {prompt.row}") else f"{where} (row {prompt.row})"


def missing_column(reward: str, needed: str, prompt: Prompt, fix: str) -> UserError:
    """Return the error for a row that lacks a column which a reward needs."""
    return UserError(
        f"{describe_row(prompt)}: the reward {reward} needs the column {needed}. "
        f"Columns found: {', '.join(prompt.columns)}. {fix}"
    )


def check_batch_result(name: str, result: Any, count: int) -> list[Any]:
    """Return a batch function's result as a list, and check that it has `count` values."""
    values = result.tolist() if hasattr(result, "tolist") else result  # arrays and tensors
    if not isinstance(values, list | tuple):
        raise RewardError(f"The reward {name} returned {result!r:.60}. Return a list with one number per completion.")
    if len(values) != count:
        raise RewardError(
            f"The reward {name} returned {len(values)} values for {count} completions. Return one for each."
        )
    return list(values)


def to_reward_result(name: str, result: Any, where: str) -> RewardResult:
    """Convert a reward's return value: a number, None, or verl's dict with a score and other values."""
    if not (isinstance(result, Mapping) and "score" in result):
        return RewardResult(_to_reward_value(name, result, where))
    others = {str(key): value for key, value in result.items() if key != "score"}
    return RewardResult(
        _to_reward_value(name, result["score"], where),
        metrics=finite_numbers({f"rewards/{name}/{key}/mean": value for key, value in others.items()}),
        outputs={key: shortened(to_json_value(value)) for key, value in others.items()},
    )


def finite_numbers(values: Mapping[str, Any]) -> dict[str, float]:
    """Return the entries whose values are finite numbers."""
    numbers = {key: _to_float(value) for key, value in values.items()}
    return {key: number for key, number in numbers.items() if number is not None and math.isfinite(number)}


def _to_reward_value(name: str, value: Any, where: str) -> float | None:
    """Return a reward's value as a float. None and NaN mean that the reward doesn't apply."""
    if value is None:
        return None
    number = _to_float(value)
    if number is None or math.isinf(number):
        raise RewardError(
            f"The reward {name} returned {value!r:.60} for a completion of {where}. "
            "Return a finite number, a dict that has one as its score, or None where the reward doesn't apply."
        )
    return None if math.isnan(number) else number


def _to_float(value: Any) -> float | None:
    try:
        return None if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):  # the last from a tensor of several numbers
        return None


def describe_exception(name: str, where: str, error: BaseException) -> Failure:
    """Describe an exception that a reward raised."""
    return Failure("errors", f"The reward {name} raised an exception on {where}:\n{own_traceback(error)}")


def own_traceback(error: BaseException) -> str:
    """Format a traceback from the plugin's first frame, or in full if it has no such frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") in (
        __package__,
        "hybrid_grpo.plugins",
        "concurrent.futures",
    ):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames or error.__traceback__)).rstrip()


def retry_delays(retries: int) -> Iterator[float]:
    """Return the seconds to wait before each retry: 0, 1, 3, 7 and so on."""
    return (min(2**attempt - 1, _MAX_RETRY_DELAY) for attempt in range(retries))


def call_with_retries[T](
    result: T,
    has_raised: Callable[[T], bool],
    again: Callable[[], T],
    delays: Iterable[float],
    sleep: Callable[[float], object] = time.sleep,
) -> T:
    """Call `again` after each of the delays, until a result is no failure."""
    for delay in delays:
        if not has_raised(result):
            break
        sleep(delay)
        result = again()
    return result


class FailureLimit:
    """Stops a run whose reward keeps failing, so that it doesn't train on zeros."""

    def __init__(self, name: str, rate: float) -> None:
        self._name, self._rate = name, rate
        self._batches = self._scores = self._failed = 0  # since the last batch within the limit

    def check(self, outcomes: Sequence[RewardResult]) -> None:
        failures = [outcome.failure for outcome in outcomes if outcome.failure]
        if len(failures) <= self._rate * len(outcomes):
            self._batches = self._scores = self._failed = 0
            return
        self._batches += 1
        self._scores += len(outcomes)
        self._failed += len(failures)
        if self._batches >= _MIN_BATCHES and self._scores >= _MIN_SCORES:
            raise RewardError(
                f"The reward {self._name} failed on {self._failed} of the last {self._scores} completions. Fix it, "
                f"or raise --reward_timeout or --reward_max_failure_rate. The latest failure:\n{failures[-1].message}"
            )
