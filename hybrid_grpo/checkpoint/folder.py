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
from typing import Any

from xxhash import xxh3_128_hexdigest

from hybrid_grpo.checkpoint.checksums import file_checksum, header_checksum
from hybrid_grpo.config.settings import CheckpointSettings
from hybrid_grpo.errors import UserError, notify
from hybrid_grpo.files import temporary_path, write_atomically
from hybrid_grpo.models.config import INDEX_FILE

MANIFEST = "hybrid_grpo.json"
FORMAT_VERSION = 1
OWN_CHECKSUM = "manifest_checksum"  # a key of the manifest
TRAINING_STATE = "training_state"  # the subfolder with the files that only a resume needs
TENSORS = ".safetensors"
BEST = "best"  # in a run's folder, a link to the checkpoint with the highest eval_reward


class DamagedCheckpoint(UserError):
    """A file of the checkpoint is missing, truncated or changed."""


def unreadable(error: OSError, path: Path) -> UserError:
    """Return the error to raise for a failed read.

    Only a missing file counts as damage: a denied or failed read is no reason to fall back to an older checkpoint.
    """
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return DamagedCheckpoint(f"{path} is missing.")
    return UserError(f"{path} can't be read ({error.strerror}). Check its permissions and its file system.")


def mismatch(path: Path) -> str:
    return f"{path} has changed since it was saved: its checksum differs."


@dataclass(frozen=True)
class Manifest:
    """The contents of a checkpoint's hybrid_grpo.json."""

    step: int
    files: dict[str, int]  # bytes, by path within the checkpoint
    eval_reward: float | None = None
    hub_commits: dict[str, str] = field(default_factory=dict)  # of the run's models, by hub id
    # By path, like `files`. The first release wrote none.
    checksums: dict[str, str] = field(default_factory=dict)
    header_checksums: dict[str, str] = field(default_factory=dict)  # of the safetensors files
    is_intact: bool = True  # False if the manifest's own text had another checksum than it states

    @classmethod
    def of(cls, folder: Path, step: int, checksums: Mapping[Path, str]) -> "Manifest":
        """Build the manifest of the files that are now in `folder`. Those in `checksums` are not read again."""
        found = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != MANIFEST)
        paths = {str(path.relative_to(folder)): path for path in found}
        return cls(
            step,
            {name: path.stat().st_size for name, path in paths.items()},
            checksums={name: checksums.get(path) or file_checksum(path) for name, path in paths.items()},
            header_checksums={name: header_checksum(path) for name, path in paths.items() if name.endswith(TENSORS)},
        )

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        try:
            values = json.loads(text := path.read_bytes())
            if (version := values["format_version"]) > FORMAT_VERSION:
                raise UserError(
                    f"{folder} has checkpoint format version {version}, and this hybrid-grpo reads up to version "
                    f"{FORMAT_VERSION}. Upgrade hybrid-grpo."
                )
            return cls(
                values["step"],
                values.get("files", {}),
                values.get("eval_reward"),
                values.get("hub_commits", {}),
                values.get("checksums", {}),
                values.get("header_checksums", {}),
                is_intact=_is_intact(text, values),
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
        return replace(
            self,
            files=self.files | other.files,
            checksums=self.checksums | other.checksums,
            header_checksums=self.header_checksums | other.header_checksums,
        )

    def check(self, folder: Path) -> None:
        """Raise DamagedCheckpoint if a file is missing, or if one that a resume reads has changed.

        The values of the tensors are left out. They are checked while they load, so that they are read only once.
        """
        if not self.is_intact:
            raise DamagedCheckpoint(mismatch(folder / MANIFEST))
        for name, size in self.files.items():
            path = folder / name
            saved, compute = (
                (self.header_checksums, header_checksum) if name.endswith(TENSORS) else (self.checksums, file_checksum)
            )
            try:
                found = path.stat().st_size
                has_changed = name in saved and compute(path) != saved[name]
            except OSError as error:
                raise unreadable(error, path) from error
            if not _is_read_by_resume(name):  # users do edit a config or a template
                if has_changed:
                    notify(f"{mismatch(path)} A resume doesn't read it. Unless you edited it, don't use that file.")
            elif found != size:
                raise DamagedCheckpoint(f"{path} has {found:,} bytes, and was saved with {size:,}.")
            elif has_changed:
                raise DamagedCheckpoint(mismatch(path))

    def write(self, folder: Path) -> None:
        """Write the manifest atomically, replacing any earlier one."""
        values = {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "contents": ["weights", TRAINING_STATE] if self.is_resumable else ["weights"],
            "eval_reward": self.eval_reward,
            "hub_commits": self.hub_commits,
            "files": self.files,
            "checksums": {name: value for name, value in self.checksums.items() if name in self.files},
            "header_checksums": {name: value for name, value in self.header_checksums.items() if name in self.files},
            OWN_CHECKSUM: "",
        }
        values[OWN_CHECKSUM] = xxh3_128_hexdigest(f"{json.dumps(values, indent=2)}\n".encode())
        write_atomically(folder / MANIFEST, f"{json.dumps(values, indent=2)}\n")


def _is_intact(text: bytes, values: Mapping[str, Any]) -> bool:
    """Return whether a manifest matches its own checksum, which is of its text with that value left empty."""
    if OWN_CHECKSUM not in values:
        return "checksums" not in values  # from the first release, unless the key itself is damaged
    stated = str(values[OWN_CHECKSUM])
    return xxh3_128_hexdigest(text.replace(ascii(stated)[1:-1].encode(), b"")) == stated


def saved_commit(checkpoint: Path, model: str) -> str | None:
    """Return the hub commit of `model` that the checkpoint was trained with, if it records one."""
    return Manifest.read(checkpoint).hub_commits.get(model) if (checkpoint / MANIFEST).exists() else None


def _is_read_by_resume(name: str) -> bool:
    return name.endswith((TENSORS, INDEX_FILE)) or _is_training_state(name)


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
    manifests = _read_manifests(checkpoints_in(run_folder).values())
    rewards = [(path, manifest.eval_reward) for path, manifest in manifests.items() if manifest.eval_reward is not None]
    return max(rewards, key=itemgetter(1), default=None)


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
    """Return the manifests that can be read and have not changed."""
    manifests = {}
    for path in checkpoints:
        with suppress(UserError):
            if (manifest := Manifest.read(path)).is_intact:
                manifests[path] = manifest
    return manifests


def prune(run_folder: Path, settings: CheckpointSettings, in_use: Collection[Path] = ()) -> None:
    """Apply --save_total_limit and --save_state_limit. Call this after the newest checkpoint is complete.

    Checkpoints that are in use, are symbolic links, or have a damaged manifest are not touched.
    """
    paths = checkpoints_in(run_folder).values()
    manifests = _read_manifests(path for path in paths if not path.is_symlink() and path.resolve() not in in_use)
    spared = list(manifests)[:1]  # the newest
    if (best := best_checkpoint(run_folder)) and best[0] in manifests:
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
