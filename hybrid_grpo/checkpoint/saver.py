"""Saves checkpoints so that each appears whole or not at all."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from hybrid_grpo.checkpoint.manifest import Manifest
from hybrid_grpo.checkpoint.metadata import copy_metadata
from hybrid_grpo.checkpoint.weights import write_weights
from hybrid_grpo.resharding.weights import Weights
from hybrid_grpo.runtime.disk import draft_of, publish
from hybrid_grpo.runtime.world import World


@dataclass(frozen=True)
class Saver:
    world: World
    run_folder: Path  # the same folder on every node
    source_folder: Path
    every: int
    last_step: int
    bucket_bytes: int

    def is_due(self, step: int) -> bool:
        return step % self.every == 0 or step == self.last_step

    def save(self, step: int, weights: Weights) -> Path:
        folder = self.run_folder / f"checkpoint-{step}"
        draft = draft_of(folder)
        if self.world.is_main:
            if draft.exists():  # left by a run that died while saving
                shutil.rmtree(draft)
            draft.mkdir()
            copy_metadata(self.source_folder, draft)
        self.world.barrier()
        write_weights(draft, weights, self.world, self.bucket_bytes)
        self.world.barrier()
        if self.world.is_main:
            Manifest.of(draft, step).write(draft)
            publish(draft, folder)
        return folder
