"""The steps whose update was not applied."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hybrid_grpo.runtime.errors import AgreedError


class Diverged(AgreedError):
    """Too many steps in a row were skipped. The weights are suspect, so they are not saved."""


@dataclass
class Skips:
    """They count as steps for the schedule, the data and `policy_version`, but not for Adam's bias correction."""

    total: int = 0
    in_a_row: int = 0

    def note(self, skipped: bool) -> None:
        self.total, self.in_a_row = self.total + skipped, self.in_a_row + 1 if skipped else 0

    def state(self) -> dict[str, Any]:
        return {"total": self.total, "in_a_row": self.in_a_row}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.total, self.in_a_row = state["total"], state["in_a_row"]

    def check(self, limit: int, step: int, checkpoints: Mapping[int, Path]) -> None:
        """Raises Diverged once `limit` steps in a row, ending with `step`, were skipped."""
        if self.in_a_row < limit:
            return
        last_update = step - self.in_a_row
        proved = [saved for saved in checkpoints if saved < last_update]
        notes = [f"The last good checkpoint is {checkpoints[max(proved)]}."] if proved else []
        if last_update in checkpoints:
            notes.append(f"{checkpoints[last_update]} is whole, but holds the weights with which they began.")
        raise Diverged(
            f"The loss or the gradient was not finite in {self.in_a_row} steps in a row, up to step {step}, so the run "
            f"stops (--max_skipped_steps). Those updates were skipped. {' '.join(notes) or 'There is no checkpoint.'} "
            "Lower --learning_rate, and check the rewards for huge values and the model's weights for NaN."
        )
