"""The checkpoints in a run's folder, and which of them stay."""

import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from hybrid_grpo.checkpoint.manifest import TRAINING_STATE, Manifest
from hybrid_grpo.config.checkpoints import CheckpointSettings
from hybrid_grpo.runtime.disk import draft_of
from hybrid_grpo.runtime.errors import UserError


def checkpoint_path(run_folder: Path, step: int) -> Path:
    return run_folder / f"checkpoint-{step}"


def checkpoints_in(run_folder: Path) -> dict[int, Path]:
    """By step, the newest first."""
    names = (re.fullmatch(r"checkpoint-([1-9]\d*)", path.name) for path in run_folder.glob("checkpoint-*"))
    steps = sorted((int(name[1]) for name in names if name), reverse=True)
    return {step: checkpoint_path(run_folder, step) for step in steps}


def remove_drafts(run_folder: Path) -> None:
    """Those of a save that failed, or of a run that was killed while it saved or pruned."""
    for draft in run_folder.glob(draft_of(Path("checkpoint-*")).name):
        shutil.rmtree(draft, ignore_errors=True)  # NFS keeps a file that is open elsewhere; the next save tries again


def set_aside(checkpoint: Path) -> None:
    """Frees a damaged checkpoint's name, and keeps what is left of it."""
    taken = len(list(checkpoint.parent.glob(f"damaged-*{checkpoint.name}")))
    checkpoint.rename(checkpoint.with_name(f"damaged-{f'{taken + 1}-' if taken else ''}{checkpoint.name}"))


def prune(run_folder: Path, settings: CheckpointSettings, in_use: Collection[Path] = ()) -> None:
    """Call once the newest is published. Leaves alone those in use, links to other places, and any it can't read."""
    manifests = {}
    for path in checkpoints_in(run_folder).values():
        if not path.is_symlink() and path.resolve() not in in_use:
            with suppress(UserError):
                manifests[path] = Manifest.read(path)
    rewards = {path: manifest.eval_reward for path, manifest in manifests.items() if manifest.eval_reward is not None}
    spared = [*list(manifests)[:1], *([max(rewards, key=rewards.__getitem__)] if rewards else [])]
    limit = max(settings.save_total_limit or len(manifests), len(set(spared)))
    kept = list(dict.fromkeys([*spared, *manifests]))[:limit]
    for age, (path, manifest) in enumerate(manifests.items()):
        if path not in kept:
            shutil.rmtree(path.rename(draft_of(path)))  # no half-removed checkpoint keeps its name
        elif settings.save_state_limit is not None and age >= max(settings.save_state_limit, 1):  # a stop saves it
            _drop_training_state(path, manifest)


def _drop_training_state(checkpoint: Path, manifest: Manifest) -> None:
    if manifest.is_resumable:
        manifest.without_training_state().write(checkpoint)
    if (checkpoint / TRAINING_STATE).exists():
        shutil.rmtree(checkpoint / TRAINING_STATE)
