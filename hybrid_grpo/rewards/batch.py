"""A reward that scores a batch at a time in the rank's own process, and what follows when it raises."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.rewards.failures import raised, retried
from hybrid_grpo.rewards.reward import Failure, Outcome, RewardError, pairs, place
from hybrid_grpo.runtime.records import Group

type Attempt = Callable[[], list[Outcome]]


class BatchReward(ABC):
    in_workers = False

    def __init__(self, name: str, settings: RewardSettings) -> None:
        self.name = name
        self._settings = settings

    @abstractmethod
    def begin(self, groups: Sequence[Group]) -> Attempt:
        """Returns a function that waits for the outcomes. Only that function raises."""

    def submit(self, groups: Sequence[Group]) -> Iterable[Outcome]:
        return self._collect(self.begin(groups), groups)

    def _collect(self, attempt: Attempt, groups: Sequence[Group]) -> Iterator[Outcome]:
        result = retried(
            self._finish(attempt, groups),
            lambda result: isinstance(result, Failure),
            lambda: self._finish(self.begin(groups), groups),
            self._settings.reward_retries,
        )
        if isinstance(result, Failure) and len(groups) > 1:
            yield from self._group_by_group(groups, result)
        else:
            yield from _outcomes(result, groups)

    def _group_by_group(self, groups: Sequence[Group], failure: Failure) -> Iterator[Outcome]:
        """Finds the rows at fault and saves the others' scores. A function may compare a group, so none is split."""
        for group in groups:
            yield from _outcomes(self._finish(self.begin([group]), [group]), [group])
        if self._settings.reward_on_error == "stop":  # no row fails by itself
            yield Outcome(failure=failure)

    def _finish(self, attempt: Attempt, groups: Sequence[Group]) -> list[Outcome] | Failure:
        try:
            return attempt()
        except RewardError:
            raise
        except (Exception, SystemExit) as error:  # a plugin's sys.exit(0) must not pass for a finished run
            batch = f"a batch of {len(groups)} rows, the first of them " if len(groups) > 1 else ""
            return raised(self.name, batch + place(groups[0].prompt), error)


def _outcomes(result: list[Outcome] | Failure, groups: Sequence[Group]) -> list[Outcome]:
    return [Outcome(failure=result)] * len(pairs(groups)) if isinstance(result, Failure) else result
