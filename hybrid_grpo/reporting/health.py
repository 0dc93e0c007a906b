"""Detects signs in the metrics that a run is not learning, and warns about each once."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any

from hybrid_grpo.config.settings import Settings

WINDOW = 5  # steps
MAX_TRUNCATED, MAX_ZERO_VARIANCE = 0.5, 0.7
GAP_GROWTH = 3
GAP_FLOOR, ASYNC_GAP_FLOOR = 0.05, 0.15  # well above bfloat16's rounding, and above the gap of one update
MIN_ENTROPY_FRACTION = 0.2
MAX_LOW_OCCUPANCY = 0.5  # the share of decode steps


@dataclass
class MetricWindow:
    """The first and the last WINDOW values of one metric."""

    first: list[float] = field(default_factory=list)
    last: list[float] = field(default_factory=list)

    def add(self, value: float) -> None:
        self.first, self.last = [*self.first, value][:WINDOW], [*self.last, value][-WINDOW:]

    @property
    def recent(self) -> float:
        """The median of the last values, so that no single step triggers a warning."""
        return median(self.last)


def _check_truncation(window: MetricWindow, settings: Settings) -> str | None:
    if window.recent <= MAX_TRUNCATED:
        return None
    return (
        f"{window.recent:.0%} of completions are cut off at the length limit, so the rewards judge unfinished answers. "
        f"Raise --max_completion_length (now {settings.sampling.max_completion_length}), ask for shorter answers in "
        "--system, or check that the model has a chat template that it was trained to stop in."
    )


def _check_zero_variance(window: MetricWindow, settings: Settings) -> str | None:
    if window.recent <= MAX_ZERO_VARIANCE:
        return None
    resampling = "--max_resample_times" if settings.batch.dynamic_sample else "--num_generations"
    return (
        f"in {window.recent:.0%} of groups all completions get the same reward, and such a group teaches nothing. The "
        f"prompts are too hard or, by now, too easy. Use others, give partial credit, or raise {resampling}."
    )


def _check_logprob_gap(window: MetricWindow, settings: Settings) -> str | None:
    batch, before = settings.batch, median(window.first)
    floor = ASYNC_GAP_FLOOR if batch.async_generate or batch.partial_rollouts else GAP_FLOOR
    if window.recent <= max(GAP_GROWTH * before, floor):
        return None
    disable_async = "turn --async_generate off, " if batch.async_generate else ""
    fix = "correct for the gap with --rollout_importance_sampling_mode"
    if batch.partial_rollouts:
        fix = "lower --max_staleness"
    return (
        f"the gap between the sampler's and the trainer's log-probabilities has grown from {before:.2g} to "
        f"{window.recent:.2g} a token, so the model is trained on text that it would not write, which often ends in "
        f"a collapse. Lower --learning_rate, {disable_async}or {fix}."
    )


def _check_entropy(window: MetricWindow, settings: Settings) -> str | None:
    if window.recent >= MIN_ENTROPY_FRACTION * (before := max(window.first)):
        return None
    return (
        f"the entropy has fallen from {before:.2g} to {window.recent:.2g}, so the model hardly tries anything new. "
        "Unless the task is learnt, lower --learning_rate, or raise --beta, --epsilon_high or --temperature."
    )


def _check_occupancy(window: MetricWindow, settings: Settings) -> str | None:
    batch = settings.batch
    if window.recent <= MAX_LOW_OCCUPANCY or batch.partial_rollouts or batch.async_generate or settings.episodes.name:
        return None
    return (
        f"in {window.recent:.0%} of the decode steps the sampler is under a quarter full, because it waits for the "
        "longest completions. With --partial_rollouts true, training starts without them."
    )


# By topic: the candidate metrics, of which the first that a step has is used, and the check that returns a warning.
# The topics are saved in checkpoints and in warnings.jsonl.
HEALTH_CHECKS: dict[str, tuple[Sequence[str], Callable[[MetricWindow, Settings], str | None]]] = {
    "truncated": (["completions/clipped_ratio"], _check_truncation),
    "flat_groups": (["dynamic_sample/frac_flat_kept", "frac_reward_zero_std"], _check_zero_variance),
    "sampler_gap": (["rollout/logprob_gap"], _check_logprob_gap),
    "entropy": (["entropy"], _check_entropy),
    "low_occupancy": (["rollout/frac_low_occupancy"], _check_occupancy),
}


class HealthChecks:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._windows = {topic: MetricWindow() for topic in HEALTH_CHECKS}  # only topics not yet warned about

    def check(self, metrics: Mapping[str, float | None]) -> dict[str, str]:
        """Record a step's metrics, any of which may be missing, and return the new warnings by topic."""
        found = {}
        for topic, window in self._windows.items():
            names, test = HEALTH_CHECKS[topic]
            if (value := next((metrics[name] for name in names if name in metrics), None)) is not None:
                window.add(value)
                if len(window.last) == WINDOW and (text := test(window, self._settings)):
                    found[topic] = f"Warning: {text}"
        self._windows = {topic: window for topic, window in self._windows.items() if topic not in found}
        return found

    def state(self) -> dict[str, Any]:
        """Return each topic's values so far, or None if its warning has been given."""
        waiting = {topic: {"first": window.first, "last": window.last} for topic, window in self._windows.items()}
        return dict.fromkeys(HEALTH_CHECKS) | waiting

    def restore(self, state: Mapping[str, Any]) -> None:
        self._windows = {}
        for topic in HEALTH_CHECKS:
            if (values := state.get(topic, {})) is not None:
                self._windows[topic] = MetricWindow(values.get("first", []), values.get("last", []))
