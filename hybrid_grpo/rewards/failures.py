"""How a reward's failures are described, retried and limited."""

import time
import traceback
from collections.abc import Callable, Sequence

from hybrid_grpo.rewards.reward import Failure, Outcome, RewardError

_LONGEST_PAUSE = 30  # seconds
# Less than this can be one bad row, or one call of a batch function.
_LEAST_BATCHES, _LEAST_SCORES = 3, 64


def raised(name: str, where: str, error: BaseException) -> Failure:
    return Failure("errors", f"The reward {name} raised an exception on {where}:\n{own_traceback(error)}")


def own_traceback(error: BaseException) -> str:
    """It starts in the plugin's code, if it has any."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__package__") in (__package__, "concurrent.futures"):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames or error.__traceback__)).rstrip()


def retried[T](result: T, has_raised: Callable[[T], bool], again: Callable[[], T], retries: int) -> T:
    """The first retry follows at once, and later ones after 1, 3, 7... seconds."""
    for attempt in range(retries):
        if not has_raised(result):
            break
        time.sleep(min(2**attempt - 1, _LONGEST_PAUSE))
        result = again()
    return result


class FailureLimit:
    """Stops a run whose reward keeps failing, so that it doesn't train on zeros."""

    def __init__(self, name: str, rate: float) -> None:
        self._name, self._rate = name, rate
        self._batches = self._scores = self._failed = 0  # since the last batch within the limit

    def check(self, outcomes: Sequence[Outcome]) -> None:
        failures = [outcome.failure for outcome in outcomes if outcome.failure]
        if len(failures) <= self._rate * len(outcomes):
            self._batches = self._scores = self._failed = 0
            return
        self._batches += 1
        self._scores += len(outcomes)
        self._failed += len(failures)
        if self._batches >= _LEAST_BATCHES and self._scores >= _LEAST_SCORES:
            raise RewardError(
                f"The reward {self._name} failed on {self._failed} of the last {self._scores} completions. Mend it, "
                f"or raise --reward_timeout or --reward_max_failure_rate. The latest failure:\n{failures[-1].message}"
            )
