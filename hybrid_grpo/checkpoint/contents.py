"""Writes the files of one checkpoint."""

from collections.abc import Mapping
from pathlib import Path

import torch

from hybrid_grpo.checkpoint.format import RunRecord
from hybrid_grpo.checkpoint.manifest import TRAINING_STATE
from hybrid_grpo.checkpoint.metadata import write_metadata
from hybrid_grpo.checkpoint.weights import write_files, write_weights, writing
from hybrid_grpo.parallel.trainee import Trainee
from hybrid_grpo.resharding.adapter_files import ADAPTER_FILE, write_adapter_config
from hybrid_grpo.resharding.origins import MASTER
from hybrid_grpo.runtime.world import World


def write_model(
    folder: Path, trainee: Trainee, metadata: Mapping[str, bytes], base_model: str, world: World, bucket_bytes: int
) -> None:
    """What transformers or PEFT loads. All ranks call this together."""
    lora, trained = trainee.lora, trainee.policy.optimizer.trained
    with writing(world, folder):
        if world.is_main:
            # Beside a config.json, transformers would look for whole weights and not for the adapter's base.
            write_metadata(metadata, folder, leave_out=["config.json"] if lora else [])
            if lora:
                write_adapter_config(folder, lora, base_model)
    if lora:
        write_files(folder, {ADAPTER_FILE: trained.layout.shapes}, trained, world, bucket_bytes)
    else:
        write_weights(folder, trained, world, bucket_bytes)


def write_training_state(folder: Path, trainee: Trainee, record: RunRecord, world: World, bucket_bytes: int) -> None:
    """The optimizer's tensors are whole and under the checkpoint's names, so that any layout can load them."""
    optimizer = trainee.policy.optimizer
    kinds = optimizer.state.for_saving()
    if optimizer.trained.dtype == torch.float32:
        del kinds[MASTER]
    with writing(world, folder):
        if world.is_main:
            for kind in kinds:
                (folder / TRAINING_STATE / kind).mkdir(parents=True)
            record.write(folder)
    for kind, state in kinds.items():
        write_weights(folder / TRAINING_STATE / kind, state, world, bucket_bytes)
