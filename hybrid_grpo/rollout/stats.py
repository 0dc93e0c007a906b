"""What a sampler replica did in one rollout, and the `rollout/` metrics that come from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean

from hybrid_grpo.records import Metrics
from hybrid_grpo.rollout.base import Replica, Response

LOW_OCCUPANCY = 0.25  # of the most sequences that a replica ran at once


@dataclass
class RolloutStats:
    """Statistics of one replica in one rollout. They are filled in on the replica's leader."""

    seconds: float = 0.0
    waited: float = 0.0  # the seconds spent waiting for a scheduler or for other replicas, and not for the engine
    preemptions: int | None = 0  # None if the sampler can't tell
    recomputed_tokens: int | None = None  # with --partial_rollouts: completion tokens that were submitted again
    _steps: Counter[int] = field(default_factory=Counter)  # by the number of sequences that they ran
    _remote_lengths: list[int] = field(default_factory=list)

    def add_step(self, replica: Replica, in_flight: int, responses: Sequence[Response]) -> None:
        """Record a call of `Sampler.step` with `in_flight` requests, or with 0 a call of `Sampler.pause`."""
        self.preemptions = _sum_if_known([self.preemptions, *(response.preemptions for response in responses)])
        if replica.is_remote:
            self._remote_lengths += [len(response.ids) for response in responses]
        elif in_flight:
            self._steps[min(in_flight, replica.capacity or in_flight)] += 1

    @property
    def steps_by_occupancy(self) -> Counter[int]:
        """The engine steps, by the number of sequences that they ran.

        A server's steps can't be seen from here. They are counted as if it had run all the requests at once.
        """
        lengths = pairwise([*sorted(self._remote_lengths, reverse=True), 0])
        return self._steps + Counter(
            {running: longer - shorter for running, (longer, shorter) in enumerate(lengths, 1)}
        )


def rollout_metrics(calls: Sequence[Sequence[RolloutStats]]) -> Metrics:
    """Return the metrics of a step's rollouts, given every rank's stats for each of them.

    A replica is idle while it waits for a multi-turn scheduler, and from its own end until the slowest replica's end.
    """
    idle, steps, low_steps = 0.0, 0, 0
    for replica_stats in calls:
        leaders = [stats for stats in replica_stats if stats.seconds]
        idle += max(stats.seconds for stats in leaders) - fmean(stats.seconds - stats.waited for stats in leaders)
        slowest = max((stats.steps_by_occupancy for stats in leaders), key=Counter.total)
        steps += slowest.total()
        low = LOW_OCCUPANCY * max(slowest, default=0)
        low_steps += sum(count for running, count in slowest.items() if running < low)
    everyone = [stats for replica_stats in calls for stats in replica_stats]
    recomputed = [stats.recomputed_tokens for stats in everyone if stats.recomputed_tokens is not None]
    metrics = {
        "rollout/idle_time": idle,
        "rollout/decode_steps": steps,
        "rollout/frac_low_occupancy": low_steps / steps if steps else None,
        "rollout/preemptions": _sum_if_known([stats.preemptions for stats in everyone]),
        "rollout/recomputed_tokens": sum(recomputed) if recomputed else None,
    }
    return {name: value for name, value in metrics.items() if value is not None}


def _sum_if_known(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
