"""What happened while scoring, in a form that adds up over ranks."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from hybrid_grpo.rewards.reward import FailureKind, Outcome
from hybrid_grpo.runtime.records import Metrics

_CONSTANT_STEPS = 10


@dataclass
class Tally:
    failures: Counter[str] = field(default_factory=Counter)  # by metric
    numbers: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by metric
    values: defaultdict[str, set[float | None]] = field(default_factory=lambda: defaultdict(set))  # by reward
    topics: dict[str, str] = field(default_factory=dict)  # the first notice on each

    @classmethod
    def merged(cls, tallies: Iterable["Tally"]) -> "Tally":
        total = cls()
        for tally in tallies:
            total.failures.update(tally.failures)
            for metric, numbers in tally.numbers.items():
                total.numbers[metric] += numbers
            for name, values in tally.values.items():
                total.values[name] |= values
            total.topics |= {topic: text for topic, text in tally.topics.items() if topic not in total.topics}
        return total

    def add(self, name: str, outcomes: Sequence[Outcome], kinds: Iterable[FailureKind]) -> None:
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


class RewardWatch:
    """What to tell the user during a run, each thing once."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self._streaks: dict[str, tuple[set[float | None], int]] = {}  # a reward's last values, and for how many steps

    def notices(self, step: Tally) -> list[str]:
        topics = step.topics | dict(self._constant(step))
        new = [text for topic, text in topics.items() if topic not in self._said]
        self._said.update(topics)
        return new

    def _constant(self, step: Tally) -> Iterable[tuple[str, str]]:
        for name, found in step.values.items():
            values = found - {None} or found
            before, steps = self._streaks.get(name, (values, 0))
            self._streaks[name] = values, (steps := steps + 1 if values == before else 1)
            if len(values) == 1 and steps == _CONSTANT_STEPS:
                yield (
                    name,
                    f"Warning: the reward {name} has been constant at {values.copy().pop()} for {steps} steps, so the "
                    "model learns nothing from it. Try it on some completions with `hybrid-grpo score`.",
                )
