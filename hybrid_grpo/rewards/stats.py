"""Statistics of a run's rewards, and the warnings about rewards that teach nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from hybrid_grpo.errors import CollectiveError
from hybrid_grpo.records import Metrics
from hybrid_grpo.rewards.base import FailureKind, RewardResult

_MAX_IDLE_STEPS = 10  # for which a reward may be constant before a warning, and a run may be unscored before it stops
_TRY_IT = "Try it on some completions with `hybrid-grpo score`."


@dataclass
class RewardStats:
    """Failure counts, logged metrics and warnings from a number of scored completions."""

    failures: Counter[str] = field(default_factory=Counter)  # by metric
    numbers: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by metric
    values: defaultdict[str, set[float | None]] = field(default_factory=lambda: defaultdict(set))  # by reward
    topics: dict[str, str] = field(default_factory=dict)  # the first notice on each
    scored: int = 0  # values from the rewards that are trained on

    @classmethod
    def merged(cls, all_reward_stats: Iterable["RewardStats"]) -> "RewardStats":
        total = cls()
        for reward_stats in all_reward_stats:
            total.scored += reward_stats.scored
            total.failures.update(reward_stats.failures)
            for metric, numbers in reward_stats.numbers.items():
                total.numbers[metric] += numbers
            for name, values in reward_stats.values.items():
                total.values[name] |= values
            total.topics |= {topic: text for topic, text in reward_stats.topics.items() if topic not in total.topics}
        return total

    def add(self, name: str, outcomes: Sequence[RewardResult], kinds: Iterable[FailureKind]) -> None:
        self.failures.update({f"rewards/{name}/{kind}": 0 for kind in kinds})
        for outcome in outcomes:
            self.values[name].add(outcome.value)
            for metric, number in outcome.metrics.items():
                self.numbers[metric].append(number)
            if outcome.notice:
                self.topics.setdefault(outcome.notice, outcome.notice)
            if outcome.failure:
                metric = f"rewards/{name}/{outcome.failure.kind}"
                self.failures[metric] += 1
                result = "That score is left out" if outcome.value is None else "That scores 0"
                self.topics.setdefault(metric, f"{outcome.failure.message}\n{result}. {metric} counts such cases.")

    def metrics(self) -> Metrics:
        return {metric: sum(numbers) / len(numbers) for metric, numbers in self.numbers.items()} | self.failures

    @property
    def notices(self) -> list[str]:
        return list(self.topics.values())


class RewardWarnings:
    """Decides which warnings about rewards to show during a run, and when a run without scores must stop."""

    def __init__(self) -> None:
        self._shown: set[str] = set()
        self._streaks: dict[str, tuple[set[float | None], int]] = {}  # a reward's last values, and for how many steps
        self._unscored_steps = 0  # in a row
        self._unscored_by = ""  # the rewards at fault

    def notices(self, step: RewardStats) -> list[str]:
        """Record a step, and return its warnings. Each kind of failure is shown once, and each constant stretch."""
        new = [text for topic, text in step.topics.items() if topic not in self._shown]
        self._shown.update(step.topics)
        # A step that scores nothing new trains on the last generation.
        is_unscored = not step.scored if step.values else self._unscored_steps > 0
        self._unscored_steps = self._unscored_steps + 1 if is_unscored else 0
        if self._unscored_steps == 1:
            self._unscored_by = ", ".join(name for name, values in step.values.items() if values == {None})
            new.append(
                "Warning: no completion of this step has a score, so the model learns nothing from it. Each got None "
                f"or NaN from {self._unscored_by}. After {_MAX_IDLE_STEPS} such steps in a row the run "
                "saves and stops."
            )
        return [*new, *self._find_constant_rewards(step)]

    def stop_if_unscored(self) -> None:
        """Raise CollectiveError if nothing has been scored for too long. All ranks call this, between two updates."""
        if self._unscored_steps >= _MAX_IDLE_STEPS:
            raise CollectiveError(
                f"No completion has had a score for {self._unscored_steps} steps in a row: each got None or NaN from "
                f"{self._unscored_by}. Fix the reward, and resume with --resume_from_checkpoint auto. {_TRY_IT}"
            )

    def _find_constant_rewards(self, step: RewardStats) -> Iterator[str]:
        for name, found in step.values.items():
            values = found - {None} or found
            before, steps = self._streaks.get(name, (values, 0))
            self._streaks[name] = values, (steps := steps + 1 if values == before else 1)
            if len(values) == 1 and steps == _MAX_IDLE_STEPS:
                (value,) = values
                state = "None or NaN" if value is None else f"constant at {value}"
                yield (
                    f"Warning: the reward {name} has been {state} for {steps} steps, so the model learns nothing from "
                    f"it. {_TRY_IT}"
                )
