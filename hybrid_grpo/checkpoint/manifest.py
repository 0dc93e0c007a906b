"""The file that gives a checkpoint's format and says what belongs to it."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from hybrid_grpo.runtime.disk import write_whole
from hybrid_grpo.runtime.errors import UserError

MANIFEST = "hybrid_grpo.json"
FORMAT_VERSION = 1
TRAINING_STATE = "training_state"  # the subfolder with all that only a resume needs


class DamagedCheckpoint(UserError):
    """A file of it is missing or cut short."""


def unreadable(error: OSError, path: Path) -> UserError:
    """A denied or failed read says nothing about the checkpoint, so it is no reason to take an older one."""
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return DamagedCheckpoint(f"{path} is missing.")
    return UserError(f"{path} can't be read ({error.strerror}). Check its permissions and its file system.")


@dataclass(frozen=True)
class Manifest:
    step: int
    files: dict[str, int]  # bytes, by path within the checkpoint
    eval_reward: float | None = None
    hub_commits: dict[str, str] = field(default_factory=dict)  # of the run's models, by hub id

    @classmethod
    def of(cls, folder: Path, step: int) -> "Manifest":
        paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
        return cls(step, {str(path.relative_to(folder)): path.stat().st_size for path in paths})

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            values = json.loads(path.read_bytes())
            if (version := values["format_version"]) > FORMAT_VERSION:
                raise UserError(
                    f"{folder} has checkpoint format version {version}, and this hybrid-grpo reads up to version "
                    f"{FORMAT_VERSION}. Upgrade hybrid-grpo."
                )
            return cls(
                values["step"], values.get("files", {}), values.get("eval_reward"), values.get("hub_commits", {})
            )
        except OSError as error:
            raise unreadable(error, path) from error
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpoint(f"{path} is cut short or was edited ({error!r}).") from error

    @property
    def is_resumable(self) -> bool:
        return any(map(_is_training_state, self.files))

    def without_training_state(self) -> "Manifest":
        files = {name: size for name, size in self.files.items() if not _is_training_state(name)}
        return replace(self, files=files)

    def check(self, folder: Path) -> None:
        """Sizes, not checksums: a full 72B checkpoint is 1 TB."""
        for name, size in self.files.items():
            path = folder / name
            try:
                found = path.stat().st_size
            except OSError as error:
                raise unreadable(error, path) from error
            # Users do edit a config or a template, and a resume reads neither.
            if (name.endswith(".safetensors") or _is_training_state(name)) and found != size:
                raise DamagedCheckpoint(f"{path} has {found:,} bytes, and was saved with {size:,}.")

    def write(self, folder: Path) -> None:
        """Replaces an earlier one in a single move."""
        values = {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "contents": ["weights", *[TRAINING_STATE] * self.is_resumable],
            "eval_reward": self.eval_reward,
            "hub_commits": self.hub_commits,
            "files": self.files,
        }
        write_whole(folder / MANIFEST, json.dumps(values, indent=2) + "\n")


def saved_commit(checkpoint: Path, model: str) -> str | None:
    """Return the hub commit of `model` that the checkpoint was trained with, if it records one."""
    return Manifest.read(checkpoint).hub_commits.get(model) if (checkpoint / MANIFEST).exists() else None


def _is_training_state(name: str) -> bool:
    return name.startswith(f"{TRAINING_STATE}/")
