"""Signs in the metrics that a run is not learning, each put in plain words once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from hybrid_grpo.config.settings import Settings

WINDOW = 5  # steps
MOSTLY_TRUNCATED, MOSTLY_FLAT = 0.5, 0.7
GAP_GROWTH = 3
GAP_FLOOR, ASYNC_GAP_FLOOR = 0.05, 0.15  # well above bfloat16's rounding, and above one update's worth of it
ENTROPY_LEFT = 0.2


@dataclass
class MetricWindow:
    """Of one metric, over the steps that had it."""

    first: list[float] = field(default_factory=list)
    last: list[float] = field(default_factory=list)

    def add(self, value: float) -> None:
        self.first, self.last = [*self.first, value][:WINDOW], [*self.last, value][-WINDOW:]

    @property
    def now(self) -> float:
        """No single step decides."""
        return median(self.last)


def _truncated(course: MetricWindow, settings: Settings) -> str | None:
    if course.now <= MOSTLY_TRUNCATED:
        return None
    return (
        f"{course.now:.0%} of completions are cut off at the length limit, so the rewards judge unfinished answers. "
        f"Raise --max_completion_length (now {settings.sampling.max_completion_length}), ask for shorter answers in "
        "--system, or check that the model has a chat template that it was trained to stop in."
    )


def _flat(course: MetricWindow, settings: Settings) -> str | None:
    if course.now <= MOSTLY_FLAT:
        return None
    resampling = "--max_resample_times" if settings.batch.dynamic_sample else "--num_generations"
    return (
        f"in {course.now:.0%} of groups all completions get the same reward, and such a group teaches nothing. The "
        f"prompts are too hard or, by now, too easy. Use others, give partial credit, or raise {resampling}."
    )


def _gap(course: MetricWindow, settings: Settings) -> str | None:
    ahead, before = settings.batch.async_generate, median(course.first)
    if course.now <= max(GAP_GROWTH * before, ASYNC_GAP_FLOOR if ahead else GAP_FLOOR):
        return None
    return (
        f"the gap between the sampler's and the trainer's log-probabilities has grown from {before:.2g} to "
        f"{course.now:.2g} a token, so the model is trained on text that it would not write, which often ends in a "
        f"collapse. Lower --learning_rate, {'turn --async_generate off, ' * ahead}or correct for the gap with "
        "--rollout_importance_sampling_mode."
    )


def _entropy(course: MetricWindow, settings: Settings) -> str | None:
    if course.now >= ENTROPY_LEFT * (before := max(course.first)):
        return None
    return (
        f"the entropy has fallen from {before:.2g} to {course.now:.2g}, so the model hardly tries anything new. Unless "
        "the task is learnt, lower --learning_rate, or raise --beta, --epsilon_high or --temperature."
    )


# By topic: the metrics that show it, of which the first that a step has counts, and the test that gives the words.
HEALTH_CHECKS: dict[str, tuple[Sequence[str], Callable[[MetricWindow, Settings], str | None]]] = {
    "truncated": (["completions/clipped_ratio"], _truncated),
    "flat_groups": (["dynamic_sample/frac_flat_kept", "frac_reward_zero_std"], _flat),
    "sampler_gap": (["rollout/logprob_gap"], _gap),
    "entropy": (["entropy"], _entropy),
}


class HealthChecks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._courses = {topic: MetricWindow() for topic in HEALTH_CHECKS}  # of those that are yet to be said

    def check(self, metrics: Mapping[str, float | None]) -> dict[str, str]:
        """Takes a step's metrics, any of which may be missing, and returns the new warnings by topic."""
        found = {}
        for topic, course in self._courses.items():
            names, test = HEALTH_CHECKS[topic]
            if (value := next((metrics[name] for name in names if name in metrics), None)) is not None:
                course.add(value)
                if len(course.last) == WINDOW and (words := test(course, self._settings)):
                    found[topic] = f"Warning: {words}"
        self._courses = {topic: course for topic, course in self._courses.items() if topic not in found}
        return found

    def state(self) -> dict[str, Any]:
        """Return each topic's values so far, or None if its warning has been given."""
        waiting = {topic: {"first": course.first, "last": course.last} for topic, course in self._courses.items()}
        return dict.fromkeys(HEALTH_CHECKS) | waiting

    def restore(self, state: Mapping[str, Any]) -> None:
        self._courses = {}
        for topic in HEALTH_CHECKS:
            if (values := state.get(topic, {})) is not None:
                self._courses[topic] = MetricWindow(values.get("first", []), values.get("last", []))
