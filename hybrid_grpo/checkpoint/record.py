"""What a checkpoint remembers of its run, besides tensors."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hybrid_grpo.checkpoint.manifest import TRAINING_STATE, DamagedCheckpoint, unreadable

RECORD = f"{TRAINING_STATE}/run.json"


@dataclass(frozen=True)
class RunRecord:
    asked: dict[str, Any]  # every flag, before anything was chosen for the user
    args: dict[str, Any]  # and after, as in args.json
    planned: dict[str, Any]  # the layout and the memory settings
    machines: dict[str, Any]  # what they were planned for
    data: dict[str, str]  # a digest of each dataset's rows
    started: str  # ISO 8601; chat templates that print the date keep printing this one
    progress: dict[str, Any] = field(default_factory=dict)  # the state of each part of the loop, by name
    # By hub id. Saved in the manifest, which outlives the training state and in which older releases allow new keys.
    hub_commits: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, checkpoint: Path, hub_commits: dict[str, str]) -> "RunRecord":
        try:
            return cls(**json.loads((checkpoint / RECORD).read_bytes()), hub_commits=hub_commits)
        except OSError as error:
            raise unreadable(error, checkpoint / RECORD) from error
        except (ValueError, TypeError) as error:
            raise DamagedCheckpoint(f"{checkpoint / RECORD} can't be read ({error}).") from error

    def write(self, checkpoint: Path) -> None:
        values = asdict(self)
        del values["hub_commits"]
        (checkpoint / RECORD).write_text(json.dumps(values) + "\n", encoding="ascii")
