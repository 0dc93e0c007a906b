"""Loads a checkpoint's weights and optimizer state into the trainer, and checks their checksums on the way.

As in a save, each file belongs to one rank, which holds a few tensors at a time. That rank computes the checksum as it
reads, and sends the slices to the ranks that need them. So a job reads each byte once, and in order.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import batched, zip_longest
from math import prod
from pathlib import Path

import torch

from hybrid_grpo.checkpoint.folder import TRAINING_STATE, DamagedCheckpoint, mismatch, unreadable
from hybrid_grpo.checkpoint.resume import FLAG, Checkpoint, ResumePoint
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError, collect_notices, notify
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.resharding.initial_weights import MASTER, MOMENTS
from hybrid_grpo.resharding.layout import Weights, describe_difference
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes, unsharded_layout
from hybrid_grpo.resharding.peft_io import ADAPTER_FILE
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.safetensors_io import (
    CARRIED_FILE,
    FileReader,
    StoredTensor,
    WeightFiles,
    bundles,
    by_file,
    stored_tensors,
    tensors_in,
)
from hybrid_grpo.resharding.transfer import Transfer

READ_VALUES = 2**23  # how many a rank reads before it sends them on, unless one tensor has more
TRAINED = "trained"  # beside the optimizer's kinds of state: the model's weights, or its adapters
CARRIED = "carried"  # the tensors that were copied from --model: they are only checked


@dataclass(frozen=True)
class CheckpointLoader:
    """A checkpoint whose files are opened and fit the model, but are not yet read."""

    start: ResumePoint
    checkpoint: Checkpoint
    table: ModelSpec | Lora
    stored: Mapping[str, Sequence[StoredTensor]]  # by kind; a float32 run saves no master weights

    @classmethod
    def open(cls, start: ResumePoint, table: ModelSpec | Lora) -> "CheckpointLoader":
        """Read the files' headers, and check the tensors' shapes against the model or its adapters."""
        checkpoint = start.checkpoint
        assert checkpoint
        path, state = checkpoint.path, checkpoint.path / TRAINING_STATE
        misfit = f"{FLAG}: {path} doesn't fit --model"
        carried: Sequence[StoredTensor] = ()
        if isinstance(table, Lora):
            stored = {TRAINED: stored_tensors(path / ADAPTER_FILE)}
        else:
            model = WeightFiles.open(path, table, misfit, f"It was trained from {checkpoint.record.args['model']}")
            stored, carried = (
                {TRAINED: [*model.tensors.values()]},
                stored_tensors(path / CARRIED_FILE) if model.carried else (),
            )
        stored |= {kind: [*tensors_in(state / kind)] for kind in (MASTER, *MOMENTS) if (state / kind).exists()}
        for tensors in stored.values():
            if difference := describe_difference(checkpoint_shapes(table), {each.name: each.shape for each in tensors}):
                raise UserError(f"{misfit}: {difference}. It was trained from {checkpoint.record.args['model']}.")
        return cls(start, checkpoint, table, {**stored, CARRIED: carried} if carried else stored)

    def load(
        self, trained: Weights, state: Callable[[int], Mapping[str, Weights]], world: World, bucket_bytes: int
    ) -> int:
        """Fill the weights and the optimizer's state, and return the step. All ranks call this together.

        `state` takes Adam's step count. With `auto`, an older checkpoint overwrites one that turns out to be damaged.
        """
        skipped = self.checkpoint.record.progress.get("skips", {}).get("total", 0)
        targets = {kind: [weights] for kind, weights in state(self.checkpoint.step - skipped).items()}
        if MASTER not in self.stored:
            targets[TRAINED] = targets.pop(MASTER)
        source = MASTER if trained.dtype == torch.float32 and MASTER in self.stored else TRAINED
        targets.setdefault(source, []).append(trained)
        older = self._read(targets, world, bucket_bytes)
        return older.load(trained, state, world, bucket_bytes) if older else self.checkpoint.step

    def check(self, world: World) -> int:
        """Return the step that `load` would, without loading anything. All ranks call this together."""
        older = self._read({}, world, bucket_bytes=0)
        return older.check(world) if older else self.checkpoint.step

    def _read(
        self, targets: Mapping[str, Sequence[Weights]], world: World, bucket_bytes: int
    ) -> "CheckpointLoader | None":
        """Read each kind of tensor into its targets. If a file is damaged, return the checkpoint to take instead."""
        try:
            for kind, tensors in self.stored.items():
                read_files(tensors, self.checkpoint.checksums, targets.get(kind, ()), world, bucket_bytes)
        except DamagedCheckpoint as damage:
            with world.sync_errors(), collect_notices() as notices:
                older = self.open(self.start.after_damage(damage), self.table)
            if world.is_main:
                notify(
                    " ".join([*notices, f"Resuming after step {older.checkpoint.step}, from {older.checkpoint.path}."])
                )
            return older
        return None


def read_files(
    tensors: Sequence[StoredTensor],
    checksums: Mapping[Path, str],
    targets: Sequence[Weights],
    world: World,
    bucket_bytes: int,
) -> None:
    """Copy the tensors into each target. Raise DamagedCheckpoint on all ranks if a file differs from its checksum."""
    files = {path: {each.name: each.shape for each in held} for path, held in by_file(tensors).items()}
    shapes, dtype = {tensor.name: tensor.shape for tensor in tensors}, tensors[0].dtype
    by_name = {tensor.name: tensor for tensor in tensors}
    capacity = max(READ_VALUES, *map(prod, shapes.values()))
    buffer = torch.empty(capacity, dtype=torch.float32, device="cpu")
    for paths in batched(files, world.size):
        own = paths[world.rank] if world.rank < len(paths) else None
        with _reading(world, own):
            reader = FileReader(own, with_checksum=own in checksums) if own else None
        for parts in zip_longest(*(bundles(files[path], capacity) for path in paths), fillvalue=()):
            with _reading(world, own):
                read = reader.read(map(by_name.__getitem__, parts[world.rank]), buffer) if reader else {}
            source = unsharded_layout(shapes, dict(enumerate(parts)))
            for target in targets:
                copies = plan(source, target.layout.only(source.shapes))
                Transfer(copies, world, dtype, bucket_bytes).run(read, target.tensors)
        found = world.gather(reader.checksum.hexdigest() if reader and reader.checksum else None)
        for path, checksum in zip(paths, found, strict=False):
            if checksum != checksums.get(path):
                raise DamagedCheckpoint(mismatch(path))


@contextmanager
def _reading(world: World, path: Path | None) -> Iterator[None]:
    """Turn a failure to read this rank's file into an error on all ranks."""
    with world.sync_errors():
        try:
            yield
        except OSError as error:
            assert path
            raise unreadable(error, path) from error
