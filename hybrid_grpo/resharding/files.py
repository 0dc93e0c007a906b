"""Hugging Face safetensors files as a source of weights."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from hybrid_grpo.models.architecture import EMBEDDING, HEAD, Architecture
from hybrid_grpo.models.config import read_json_object
from hybrid_grpo.resharding.executor import Transfer
from hybrid_grpo.resharding.layout import EVERY_RANK, Layout, Shape, describe_difference
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes, whole_layout
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.weights import Weights
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.world import World

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
TIE_CHECK_ROWS = 256
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    shape: Shape

    @property
    def dtype(self) -> torch.dtype:
        return self[(slice(0, 1),)].dtype

    def __getitem__(self, index: tuple[slice, ...]) -> torch.Tensor:
        # Opened for each read, so that the pages of one slice are mapped at a time.
        with safe_open(self.path, "pt") as file:
            return file.get_slice(self.name)[index]


@dataclass(frozen=True)
class WeightFiles:
    layout: Layout
    tensors: Mapping[str, StoredTensor]

    @classmethod
    def open(cls, folder: Path, architecture: Architecture) -> "WeightFiles":
        """Checks the files' headers against the model's table."""
        # Older Llama checkpoints store RoPE's frequencies, which follow from the config.
        tensors = {t.name: t for t in tensors_in(folder) if not t.name.endswith("rotary_emb.inv_freq")}
        spare_head = tensors.pop(HEAD, None) if architecture.dims.tied else None
        shapes = checkpoint_shapes(architecture)
        if difference := describe_difference(shapes, {name: tensor.shape for name, tensor in tensors.items()}):
            raise UserError(
                f"--model: the weights in {folder} don't match its config.json: {difference}. "
                "Use the config that was saved with these weights."
            )
        sample = (slice(0, min(TIE_CHECK_ROWS, architecture.dims.vocab)),)
        if spare_head and not torch.equal(spare_head[sample], tensors[EMBEDDING][sample]):
            raise UserError(
                f"--model: {folder / 'config.json'} ties the head to the embedding, but the two differ in the "
                'weights. Set "tie_word_embeddings": false there.'
            )
        return cls.of({name: tensors[name] for name in shapes})

    @classmethod
    def of(cls, tensors: Mapping[str, StoredTensor]) -> "WeightFiles":
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        return cls(whole_layout(shapes, {EVERY_RANK: shapes}), tensors)

    def load_into(self, weights: Weights, world: World, bucket_bytes: int) -> None:
        """Reads this rank's slices and no others."""
        copies = plan(self.layout, weights.layout.on_rank(world.rank))
        Transfer(copies, world, torch.float32, bucket_bytes).run(self.tensors, weights.tensors)


def tensors_in(folder: Path) -> Iterator[StoredTensor]:
    for path in _paths(folder):
        yield from stored_tensors(path)


def stored_tensors(path: Path) -> list[StoredTensor]:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return [StoredTensor(path, name, tuple(file.get_slice(name).get_shape())) for name in names]
    except (OSError, SafetensorError) as error:
        raise UserError(f"can't read {path}: {error}. Copy or download that file again.") from error


def _paths(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if (folder / INDEX_FILE).is_file():
        return sorted({folder / name for name in read_json_object(folder / INDEX_FILE).get("weight_map", {}).values()})
    raise UserError(
        f"--model: {folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. "
        "Load the model with transformers and call save_pretrained() to get them."
    )
