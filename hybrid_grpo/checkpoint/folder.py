"""A checkpoint's folder: its manifest, its place in the run's folder, and which checkpoints are kept."""

import errno
import json
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from operator import itemgetter
from pathlib import Path

from hybrid_grpo.config.settings import CheckpointSettings
from hybrid_grpo.errors import UserError
from hybrid_grpo.files import temporary_path, write_atomically

MANIFEST = "hybrid_grpo.json"
FORMAT_VERSION = 1
TRAINING_STATE = "training_state"  # the subfolder with the files that only a resume needs
BEST = "best"  # in a run's folder, a link to the checkpoint with the highest eval_reward


class DamagedCheckpoint(UserError):
    """A file of the checkpoint is missing or truncated."""


def unreadable(error: OSError, path: Path) -> UserError:
    """Return the error to raise for a failed read.

    Only a missing file counts as damage: a denied or failed read is no reason to fall back to an older checkpoint.
    """
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return DamagedCheckpoint(f"{path} is missing.")
    return UserError(f"{path} can't be read ({error.strerror}). Check its permissions and its file system.")


@dataclass(frozen=True)
class Manifest:
    """The contents of a checkpoint's hybrid_grpo.json."""

    step: int
    files: dict[str, int]  # bytes, by path within the checkpoint
    eval_reward: float | None = None
    hub_commits: dict[str, str] = field(default_factory=dict)  # of the run's models, by hub id

    @classmethod
    def of(cls, folder: Path, step: int) -> "Manifest":
        """Build the manifest of the files that are now in `folder`."""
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

    def with_files_of(self, other: "Manifest") -> "Manifest":
        return replace(self, files=self.files | other.files)

    def check(self, folder: Path) -> None:
        """Raise DamagedCheckpoint if a file is missing or has the wrong size.

        Checksums would be too slow: a full 72B checkpoint is 1 TB.
        """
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
        """Write the manifest atomically, replacing any earlier one."""
        values = {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "contents": ["weights", TRAINING_STATE] if self.is_resumable else ["weights"],
            "eval_reward": self.eval_reward,
            "hub_commits": self.hub_commits,
            "files": self.files,
        }
        write_atomically(folder / MANIFEST, json.dumps(values, indent=2) + "\n")


def saved_commit(checkpoint: Path, model: str) -> str | None:
    """Return the hub commit of `model` that the checkpoint was trained with, if it records one."""
    return Manifest.read(checkpoint).hub_commits.get(model) if (checkpoint / MANIFEST).exists() else None


def _is_training_state(name: str) -> bool:
    return name.startswith(f"{TRAINING_STATE}/")


def checkpoint_path(run_folder: Path, step: int) -> Path:
    return run_folder / f"checkpoint-{step}"


def checkpoints_in(run_folder: Path) -> dict[int, Path]:
    """Return a run's checkpoint folders by step, the newest first."""
    names = (re.fullmatch(r"checkpoint-([1-9]\d*)", path.name) for path in run_folder.glob("checkpoint-*"))
    steps = sorted((int(name[1]) for name in names if name), reverse=True)
    return {step: checkpoint_path(run_folder, step) for step in steps}


def remove_temporary_folders(run_folder: Path) -> None:
    """Remove the folders left by a failed save, or by a run that was killed while saving or pruning."""
    for folder in run_folder.glob(temporary_path(Path("checkpoint-*")).name):
        shutil.rmtree(folder, ignore_errors=True)  # NFS keeps a file that is open elsewhere; the next save tries again


def set_aside(checkpoint: Path) -> None:
    """Rename a damaged checkpoint to damaged-checkpoint-N, so that its step can be saved again."""
    taken = len(list(checkpoint.parent.glob(f"damaged-*{checkpoint.name}")))
    prefix = f"damaged-{taken + 1}" if taken else "damaged"
    checkpoint.rename(checkpoint.with_name(f"{prefix}-{checkpoint.name}"))


def best_checkpoint(run_folder: Path) -> tuple[Path, float] | None:
    """Return the checkpoint with the highest eval_reward, and that reward. The newest wins a tie."""
    return _best_of(_read_manifests(checkpoints_in(run_folder).values()))


def link_best(run_folder: Path) -> None:
    """Point the `best` link at the best checkpoint, or remove the link if no checkpoint was evaluated."""
    link, best = run_folder / BEST, best_checkpoint(run_folder)
    is_ours = link.is_symlink() and link.readlink().match("checkpoint-*") and len(link.readlink().parts) == 1
    if best is None:
        if is_ours:
            link.unlink()
    elif is_ours or not os.path.lexists(link):
        temporary_path(link).unlink(missing_ok=True)
        temporary_path(link).symlink_to(best[0].name)  # relative, so that the run's folder can be moved
        temporary_path(link).rename(link)
    else:
        raise FileExistsError(errno.EEXIST, "something else has that name")


def _read_manifests(checkpoints: Iterable[Path]) -> dict[Path, Manifest]:
    """Return the manifests that can be read."""
    manifests = {}
    for path in checkpoints:
        with suppress(UserError):
            manifests[path] = Manifest.read(path)
    return manifests


def _best_of(manifests: Mapping[Path, Manifest]) -> tuple[Path, float] | None:
    rewards = [(path, manifest.eval_reward) for path, manifest in manifests.items() if manifest.eval_reward is not None]
    return max(rewards, key=itemgetter(1), default=None)


def prune(run_folder: Path, settings: CheckpointSettings, in_use: Collection[Path] = ()) -> None:
    """Apply --save_total_limit and --save_state_limit. Call this after the newest checkpoint is complete.

    Checkpoints that are in use, symbolic links, or unreadable are not touched.
    """
    paths = checkpoints_in(run_folder).values()
    manifests = _read_manifests(path for path in paths if not path.is_symlink() and path.resolve() not in in_use)
    spared = list(manifests)[:1]  # the newest
    if best := _best_of(manifests):
        spared.append(best[0])
    limit = max(settings.save_total_limit or len(manifests), len(set(spared)))
    kept = list(dict.fromkeys([*spared, *manifests]))[:limit]
    for age, (path, manifest) in enumerate(manifests.items()):
        if path not in kept:
            shutil.rmtree(path.rename(temporary_path(path)))  # no half-removed checkpoint keeps its name
        elif settings.save_state_limit is not None and age >= max(settings.save_state_limit, 1):  # never the newest
            _drop_training_state(path, manifest)


def _drop_training_state(checkpoint: Path, manifest: Manifest) -> None:
    if manifest.is_resumable:
        manifest.without_training_state().write(checkpoint)
    if (checkpoint / TRAINING_STATE).exists():
        shutil.rmtree(checkpoint / TRAINING_STATE)
