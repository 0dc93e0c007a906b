"""Finds the checkpoint that --resume_from_checkpoint means, and opens it."""

from dataclasses import dataclass
from pathlib import Path

from hybrid_grpo.checkpoint.format import RunRecord
from hybrid_grpo.checkpoint.manifest import MANIFEST, TRAINING_STATE, DamagedCheckpoint, Manifest
from hybrid_grpo.checkpoint.shelf import checkpoints_in
from hybrid_grpo.models.adapters import Lora
from hybrid_grpo.models.architecture import Architecture
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.resharding.adapter_files import ADAPTER_FILE
from hybrid_grpo.resharding.files import WeightFiles, stored_tensors, tensors_in
from hybrid_grpo.resharding.layout import describe_difference
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes
from hybrid_grpo.resharding.origins import MASTER, MOMENTS, SavedTraining
from hybrid_grpo.runtime.errors import UserError

AUTO = "auto"
FLAG = "--resume_from_checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    """One that is whole, and has all that a resume needs."""

    path: Path
    step: int
    record: RunRecord
    eval_reward: float | None

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        manifest = Manifest.read(path)
        if not manifest.is_resumable:
            raise DamagedCheckpoint(f"{path} holds weights alone, with no {TRAINING_STATE}.")
        manifest.check(path)
        return cls(path, manifest.step, RunRecord.read(path, manifest.hub_commits), manifest.eval_reward)

    def open(self, architecture: Architecture, lora: Lora | None) -> SavedTraining:
        shapes = checkpoint_shapes(lora.table if lora else architecture)
        stored = {"trained": stored_tensors(self.path / ADAPTER_FILE) if lora else tensors_in(self.path)}
        state = self.path / TRAINING_STATE
        stored |= {kind: tensors_in(state / kind) for kind in (MASTER, *MOMENTS) if (state / kind).exists()}
        files = {kind: WeightFiles.of({tensor.name: tensor for tensor in found}) for kind, found in stored.items()}
        for found in files.values():
            if difference := describe_difference(shapes, found.layout.shapes):
                raise UserError(
                    f"{FLAG}: {self.path} doesn't fit --model: {difference}. It was trained from "
                    f"{self.record.args['model']}."
                )
        trained = files.pop("trained")
        skipped = self.record.progress.get("skips", {}).get("total", 0)
        return SavedTraining(self.step, trained, {MASTER: trained} | files, skipped)


@dataclass(frozen=True)
class Start:
    """Where a run begins."""

    checkpoint: Checkpoint | None = None
    in_place: bool = False  # the folder is this run's own, and may hold what it wrote after the checkpoint
    damaged: tuple[Path, ...] = ()  # newer checkpoints in it that can't be used
    notices: tuple[str, ...] = ()

    @property
    def step(self) -> int:
        return self.checkpoint.step if self.checkpoint else 0

    @property
    def hub_commits(self) -> dict[str, str]:
        """The commits that the run keeps, by hub id."""
        return self.checkpoint.record.hub_commits if self.checkpoint else {}

    @property
    def evaluated(self) -> bool:
        """An evaluation comes after its step's save, so the run may have ended between the two."""
        return self.checkpoint is not None and self.checkpoint.eval_reward is not None


def find_start(wanted: str | None, folder: RunFolder) -> Start:
    """Changes nothing on the disk."""
    folder.check_possible()
    if wanted is None:
        folder.check_unused()
        return Start()
    if wanted == AUTO:
        return _newest(folder)
    path = Path(wanted).expanduser().resolve()
    own = checkpoints_in(folder.path.resolve())
    if path in own.values():
        return _own(_named(path), max(own))
    if folder.branched_from() == path:  # the same command once more, as after a requeue
        return _newest(folder)
    checkpoint = _named(path)
    folder.check_unused()
    return Start(checkpoint)


def _named(path: Path) -> Checkpoint:
    if not path.is_dir():
        raise UserError(f"{FLAG}: {path} is no folder. Give a run's checkpoint-N folder, or {AUTO}.")
    if not (path / MANIFEST).exists() and (inside := checkpoints_in(path)):
        raise UserError(
            f"{FLAG}: {path} is a run's folder. Give one of its checkpoints, such as {inside[max(inside)]}."
        )
    try:
        return Checkpoint.read(path)
    except DamagedCheckpoint as error:
        raise UserError(
            f"{FLAG}: {error} Use another checkpoint, or start anew from its weights with --model."
        ) from error


def _own(checkpoint: Checkpoint, newest: int) -> Start:
    if checkpoint.step < newest:
        raise UserError(
            f"{FLAG}: the run went on to checkpoint-{newest}, which resuming {checkpoint.path.name} in the same folder "
            f"would overwrite. Pass {AUTO}, or branch the run with another --output_dir."
        )
    return Start(checkpoint, in_place=True)


def _newest(folder: RunFolder) -> Start:
    faults: dict[Path, DamagedCheckpoint] = {}
    for path in checkpoints_in(folder.path).values():
        try:
            checkpoint = Checkpoint.read(path.resolve())
        except DamagedCheckpoint as error:
            faults[path] = error
            continue
        notices = tuple(f"{error} Setting {path.name} aside for an older one." for path, error in faults.items())
        return Start(checkpoint, True, tuple(faults), notices)
    if faults:
        raise UserError(
            f"{FLAG} {AUTO}: no checkpoint in {folder.path} can be resumed. {next(iter(faults.values()))} "
            "Restore it, or start anew in another --output_dir."
        )
    if origin := folder.branched_from():  # a branch that has yet to save
        return Start(_named(origin), in_place=True)
    return Start(in_place=True, notices=(f"{FLAG} {AUTO}: there is no checkpoint yet, so the run starts afresh.",))
