"""The steps whose update was not applied."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any


@dataclass
class Skips:
    """They count as steps for the schedule, the data and `policy_version`, but not for Adam's bias correction."""

    total: int = 0
    in_a_row: int = 0

    def note(self, skipped: bool) -> None:
        self.total, self.in_a_row = self.total + skipped, self.in_a_row + 1 if skipped else 0

    def state(self) -> dict[str, Any]:
        return asdict(self)

    def restore(self, state: Mapping[str, Any]) -> None:
        self.total, self.in_a_row = state["total"], state["in_a_row"]
