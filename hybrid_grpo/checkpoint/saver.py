"""Saves checkpoints so that each appears whole or not at all."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from hybrid_grpo.checkpoint.metadata import write_metadata
from hybrid_grpo.checkpoint.weights import write_weights
from hybrid_grpo.resharding.weights import Weights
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
        draft = self.run_folder / f".{folder.name}.partial"
        if self.world.is_main:
            if draft.exists():  # left by a run that died while saving
                shutil.rmtree(draft)
            draft.mkdir()
            write_metadata(draft, self.source_folder, step, str(weights.dtype).removeprefix("torch."))
        self.world.barrier()
        write_weights(draft, weights, self.world, self.bucket_bytes)
        self.world.barrier()
        if self.world.is_main:
            for path in draft.glob("*.safetensors"):  # safetensors makes them readable by their owner alone
                shutil.copymode(draft / "config.json", path)
            for path in [*draft.rglob("*"), draft]:
                _flush(path)
            draft.rename(folder)
            _flush(self.run_folder)
        return folder


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
