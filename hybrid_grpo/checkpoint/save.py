"""Decides when to save a checkpoint, and saves it atomically."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from pathlib import Path
from typing import Any, Protocol

import torch

from hybrid_grpo.checkpoint.background import BackgroundWriter
from hybrid_grpo.checkpoint.folder import (
    BEST,
    TRAINING_STATE,
    Manifest,
    best_checkpoint,
    checkpoint_path,
    checkpoints_in,
    link_best,
    prune,
    remove_temporary_folders,
)
from hybrid_grpo.checkpoint.format import RunRecord
from hybrid_grpo.checkpoint.write import TensorFiles, check_free_space, read_metadata, write_metadata, writing
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.distributed import progress
from hybrid_grpo.distributed.stop import stop_requested
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import CollectiveError, Stopped, UserError
from hybrid_grpo.files import publish, temporary_path
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.parallel.optimizer import Diverged
from hybrid_grpo.parallel.train_engine import TrainEngine
from hybrid_grpo.reporting.logger import RunLogger
from hybrid_grpo.resharding.initial_weights import MASTER, MOMENTS
from hybrid_grpo.resharding.peft_io import ADAPTER_FILE, write_adapter_config


def start_model(
    folder: Path, train_engine: TrainEngine, metadata: Mapping[str, bytes], base_model: str, world: World
) -> TensorFiles:
    """Write the files of the model or its adapter that hold no tensors, and return the rest for writing.

    Together they are what transformers or PEFT loads. All ranks call this together.
    """
    lora, trained = train_engine.lora, train_engine.policy.optimizer.trained
    with writing(world, folder):
        if world.is_main:
            # Beside a config.json, transformers would look for full weights and not for the adapter's base.
            write_metadata(metadata, folder, leave_out=["config.json"] if lora else [])
            if lora:
                write_adapter_config(folder, lora, base_model)
    if lora:
        return TensorFiles(folder, {ADAPTER_FILE: trained.layout.shapes}, trained, trained.dtype)
    return TensorFiles.of_model(folder, trained, places=train_engine.places, carried=train_engine.carried)


def start_training_state(folder: Path, train_engine: TrainEngine, record: RunRecord, world: World) -> list[TensorFiles]:
    """Write the run's record, and return the optimizer state for writing.

    The state is saved unsharded and under the checkpoint's tensor names, so that any layout can load it.
    """
    optimizer = train_engine.policy.optimizer
    kinds = optimizer.state.for_saving()
    if optimizer.trained.dtype == torch.float32:
        del kinds[MASTER]
    with writing(world, folder):
        if world.is_main:
            (folder / TRAINING_STATE).mkdir()
            for kind in kinds:
                (folder / TRAINING_STATE / kind).mkdir()
            record.write(folder)
    return [TensorFiles.of_model(folder / TRAINING_STATE / kind, state) for kind, state in kinds.items()]


class Stateful(Protocol):
    """A part of the training loop that is restored on resume. The main rank's state is saved."""

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: Mapping[str, Any]) -> None: ...


class Buffer(Stateful, Protocol):
    def prepare_state(self, world: World) -> None:
        """Finish any rollout in flight, and bring the state to the main rank. All ranks call this together."""


@dataclass
class Checkpointer:
    """Saves and prunes checkpoints. Building it restores the loop's state from `record`.

    All ranks make the same calls, between steps.
    """

    world: World
    settings: ResolvedSettings
    source: ModelSource
    record: RunRecord
    train_engine: TrainEngine
    buffer: Buffer
    logger: RunLogger
    keep: Path | None = None  # a checkpoint that pruning must leave

    def __post_init__(self) -> None:
        self.saved_step, self._saved_at = self.train_engine.policy.version, time.monotonic()
        self._state_is_missing = False  # whether the checkpoint of `saved_step` holds weights alone
        self._folder = self.logger.folder  # the same one on every node
        # Read now: the source may be another run's checkpoint, which that run can prune.
        self._metadata = read_metadata(self.source.folder) if self.world.is_main else {}
        self._base_model = self.source.portable_name
        self._skips = self.train_engine.policy.optimizer.skips
        self._save_is_due, self._prune_is_due = False, True
        self._parts: dict[str, Stateful] = {"batches": self.buffer, "reporter": self.logger, "skips": self._skips}
        for name, state in self.record.progress.items():
            self._parts[name].restore(state)
        self._background = BackgroundWriter(self.world, self.settings.health)
        self._best: Path | None = None  # as last named on the terminal
        if self.world.is_main:
            try:
                check_free_space(self._folder.path, self._checkpoint_bytes(True, self._is_resumable))
            except OSError as error:
                self.logger.say(f"Warning: a checkpoint can't be saved in {self._folder.path} now: {error.strerror}.")

    @contextmanager
    def saving_on_error(self) -> Iterator[None]:
        """Save a checkpoint if all ranks raise together, as for a stop or a failing reward. That is between updates.

        However the block ends, a checkpoint that is being written is finished first.
        """
        try:
            yield
        except Diverged:
            raise
        except CollectiveError:
            self._save(resumable=True)
            raise
        except Stopped as stop:
            self._save(resumable=True)
            self._prune_if_healthy()
            step, last = self.train_engine.policy.version, self.settings.batch.max_steps
            message = f"Stopped on request after step {step} of {last}. Resume with --resume_from_checkpoint auto."
            raise Stopped(message) from stop
        finally:
            self.wait_for_save()

    def save_if_due(self) -> None:
        """Save a checkpoint if one is due. If a stop was requested, raise Stopped, on which `saving_on_error` saves.

        Older checkpoints are pruned only after a further step with a finite loss, or if the run ends with such a step.
        """
        step, last = self.train_engine.policy.version, self.settings.batch.max_steps
        is_stopping = step != last and stop_requested(self.world)
        self._save_is_due |= step % self.settings.output.save_steps == 0 or self._is_time()
        needs_checkpoints = is_stopping or step == last or self._save_is_due or self._skips.in_a_row
        if needs_checkpoints or not self._background.is_busy():
            self.wait_for_save()
            if self._skips.in_a_row:
                self._skips.check(self.settings.health.max_skipped_steps, step, checkpoints_in(self._folder.path))
            self._prune_if_healthy()
        if is_stopping:
            raise Stopped
        if step == last:
            self.save_now(last=True)
        elif self._save_is_due and not self._skips.in_a_row:
            self._save(self._is_resumable, may_overlap=True)

    def wait_for_save(self) -> None:
        """Wait until the checkpoint that is written in the background, if any, is whole. Raise if it failed."""
        try:
            self._background.wait()
        except CollectiveError:
            self._state_is_missing = self._prune_is_due = False
            raise

    def save_now(self, last: bool = False) -> None:
        """Save this step, whether or not a checkpoint is due. `last` says that the run ends here."""
        self._save(self._is_resumable)
        if last:
            self._prune_if_healthy()

    def record_eval_reward(self, reward: float | None) -> None:
        """Write the evaluation's reward into the manifest of this step's checkpoint, if any, and name the best."""
        if reward is None:
            return
        if self.saved_step == self.train_engine.policy.version:
            self.wait_for_save()
        path = checkpoint_path(self._folder.path, self.train_engine.policy.version)
        with writing(self.world, path):
            if self.world.is_main and path.is_dir():
                self._folder.check_still_locked()
                self._folder.flush()
                replace(Manifest.read(path), eval_reward=reward).write(path)
                self._name_best()
                self._prune_is_due = True
                if self.train_engine.policy.version == self.settings.batch.max_steps:
                    self._prune_if_healthy()

    @property
    def _is_resumable(self) -> bool:
        """Whether regular checkpoints hold the training state."""
        return self.settings.checkpoints.save_state_limit != 0

    def _name_best(self) -> None:
        """Link to the best checkpoint and print it, when it changes and at the last step."""
        best = best_checkpoint(self._folder.path)
        is_last = self.train_engine.policy.version == self.settings.batch.max_steps
        if best is None or (best[0] == self._best and not is_last):
            return
        self._best, reward = best
        self.logger.say(f"best {self._best}  eval_reward {reward:.4g}")
        try:
            link_best(self._folder.path)
        except OSError as error:
            self.logger.say(f"The link {self._folder.path / BEST} can't be made ({error.strerror}). The run continues.")

    def _checkpoint_bytes(self, with_weights: bool, with_state: bool) -> int:
        """Return the size of a checkpoint's tensors."""
        trained = self.train_engine.policy.optimizer.trained
        states = len(MOMENTS) + (trained.dtype != torch.float32) if with_state else 0
        values = sum(map(prod, trained.layout.shapes.values()))
        weights = values * trained.dtype.itemsize + sum(each.nbytes for each in self.train_engine.carried.values())
        return with_weights * weights + values * states * 4

    def _save(self, resumable: bool, may_overlap: bool = False) -> None:
        """Save this step, or the part of it that is not saved yet. A save that has failed is not tried again.

        With `may_overlap`, this can return once the tensors are copied to RAM, and the files follow in the background.
        """
        self.wait_for_save()
        world, step, bucket_bytes = self.world, self.train_engine.policy.version, self.settings.sampler.bucket_bytes
        has_weights = step == self.saved_step
        if has_weights and not (resumable and self._state_is_missing):
            return
        self.saved_step, self._state_is_missing, path = step, False, checkpoint_path(self._folder.path, step)
        with progress.phase("save", step):
            with self._undone_on_error(world, path):
                parts = self._start(path, with_weights=not has_weights, with_state=resumable)
            if may_overlap and self._background.takes(sum(part.own_bytes(world) for part in parts)):
                copies = [part.copy_to_writers(world, bucket_bytes) for part in parts]
                self._background.start(partial(self._finish, path, step, copies, not has_weights))
            else:
                self._finish(path, step, parts, not has_weights, world)
        self._state_is_missing = not resumable
        self._saved_at, self._save_is_due, self._prune_is_due = time.monotonic(), False, True

    @contextmanager
    def _undone_on_error(self, world: World, path: Path) -> Iterator[None]:
        """If saving fails in the block, remove what it wrote, and say so in the error."""
        try:
            yield
        except CollectiveError as error:
            with world.sync_errors():
                if world.is_main:
                    self._folder.check_still_locked()
                    remove_temporary_folders(self._folder.path)
            raise CollectiveError(
                f"{path.name} was not saved, and no earlier checkpoint was changed. {error}"
            ) from error

    def _prune_if_healthy(self) -> None:
        """Prune older checkpoints, unless the last step was skipped and they may be needed."""
        if not (self.world.is_main and self._prune_is_due) or self._skips.in_a_row:
            return
        self._prune_is_due = False
        flags = self.record.args
        sources = (self.keep, *(flags.get(name) for name in ("model", "ref_model", "adapters", "ref_adapters")))
        in_use = [Path(name).expanduser().resolve() for name in sources if name]
        try:
            self._folder.check_still_locked()
            prune(self._folder.path, self.settings.checkpoints, in_use)
        except (OSError, UserError) as error:  # a folder that is gone ends the run at its next write
            self.logger.say(f"An older checkpoint can't be pruned: {error}")

    def _is_time(self) -> bool:
        minutes = self.settings.checkpoints.save_minutes
        return minutes is not None and any(self.world.gather(time.monotonic() - self._saved_at >= 60 * minutes))

    def _start(self, path: Path, with_weights: bool, with_state: bool) -> list[TensorFiles]:
        """Write all of a checkpoint but its tensors, under a temporary name, and return the tensors."""
        world, staging = self.world, temporary_path(path)
        with writing(world, staging):
            if world.is_main:
                self._folder.check_still_locked()
                remove_temporary_folders(self._folder.path)
                check_free_space(self._folder.path, self._checkpoint_bytes(with_weights, with_state))
                staging.mkdir()
        parts = []
        if with_weights:
            parts.append(start_model(staging, self.train_engine, self._metadata, self._base_model, world))
        if with_state:
            self.buffer.prepare_state(world)
            states = {name: part.state() for name, part in self._parts.items()} if world.is_main else {}
            record = replace(self.record, progress=states)
            parts += start_training_state(staging, self.train_engine, record, world)
        with writing(world, staging):
            if world.is_main:
                self._folder.flush()  # so that no crash leaves a checkpoint whose steps the logs lack
        return parts

    def _finish(self, path: Path, step: int, parts: Sequence[TensorFiles], is_new: bool, world: World) -> None:
        """Write the tensors and publish the checkpoint. Unless it `is_new`, add the training state to that at `path`.

        This may run on a background thread, so it reads nothing that training changes.
        """
        staging, checksums = temporary_path(path), dict[Path, str]()
        with self._undone_on_error(world, path):
            for part in parts:
                checksums |= part.write(world, self.settings.sampler.bucket_bytes)
            with writing(world, staging):
                if world.is_main:
                    self._folder.check_still_locked()
                    manifest = replace(Manifest.of(staging, step, checksums), hub_commits=self.record.hub_commits)
                    if is_new:
                        manifest.write(staging)
                        publish(staging, path)
                    else:
                        publish(staging / TRAINING_STATE, path / TRAINING_STATE)
                        Manifest.read(path).with_files_of(manifest).write(path)
                        staging.rmdir()
        self.logger.say(f"saved {path}")
