"""What sampling cost each replica, and what that says of them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from hybrid_grpo.rollout.sampler import Response
from hybrid_grpo.runtime.records import Metrics


@dataclass
class Effort:
    """Of one replica in one call of `sample_groups`, which fills it in on the leader."""

    seconds: float = 0.0
    waited: float = 0.0  # of these, for a multi-turn scheduler, with no request in flight
    preemptions: int | None = 0  # None if the sampler can't tell

    def count(self, responses: Sequence[Response]) -> None:
        self.preemptions = _total([self.preemptions, *(response.preemptions for response in responses)])


def effort_metrics(calls: Sequence[Sequence[Effort]]) -> Metrics:
    """`calls` has every rank's effort in each call. A replica is idle from its own end to that of the slowest."""
    idle = 0.0
    for efforts in calls:
        leaders = [effort for effort in efforts if effort.seconds]
        idle += max(each.seconds for each in leaders) - fmean(each.seconds - each.waited for each in leaders)
    preemptions = _total([effort.preemptions for efforts in calls for effort in efforts])
    return {"rollout/idle_time": idle} | ({} if preemptions is None else {"rollout/preemptions": preemptions})


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))
