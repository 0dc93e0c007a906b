"""Writes a model of any supported shape with random weights, without holding it in memory."""

import json
import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from typing import Any

import torch

from hybrid_grpo.doctor.tiny import STOP_IDS, VOCAB, tiny_tokenizer
from hybrid_grpo.models.architecture import EMBEDDING, Architecture
from hybrid_grpo.models.config import describe, read_config
from hybrid_grpo.resharding.file_writer import FileWriter, model_files, write_index
from hybrid_grpo.resharding.layout import Shape
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.seeds import derive_seed

DTYPE = torch.bfloat16
FILE_BYTES = 2**29
MOST_THREADS = 8  # each writes a file
DRAWN_AT_ONCE = 2**24  # values, in float32


def parameter_count(architecture: Architecture) -> int:
    return sum(prod(tensor.shape) for tensor in architecture.tensors)


def write_description(folder: Path, config: Mapping[str, Any]) -> Architecture:
    """Writes all but the weights: `config` as config.json, and a tokenizer with one token per byte."""
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": STOP_IDS}))
    tiny_tokenizer().save_pretrained(folder)
    architecture = describe(read_config(folder))
    if architecture.dims.vocab < VOCAB:
        raise UserError(f"--model has {architecture.dims.vocab} embeddings. The trial run needs a model with {VOCAB}.")
    return architecture


def write_random_weights(folder: Path, architecture: Architecture) -> None:
    """Writes the weights. They don't depend on the number of threads."""

    def write(file: str) -> None:
        writer = FileWriter(folder / file, files[file], dict.fromkeys(files[file], DTYPE))
        for name, shape in files[file].items():
            writer.append(name, _draw(name, shape, architecture.dims.tied))

    shapes = checkpoint_shapes(architecture)
    files = model_files(shapes, DTYPE, FILE_BYTES)
    with ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), MOST_THREADS)) as pool:
        list(pool.map(write, files))
    write_index(folder, files, dict.fromkeys(shapes, DTYPE))


def _draw(name: str, shape: Shape, tied: bool) -> torch.Tensor:
    """Draws a tensor such that activations and logits are of order 1 at any width, and one set of limits holds."""
    if len(shape) == 1:
        mean, std = float("norm" in name), 0.1
    else:
        mean, std = 0.0, 1.0 if name == EMBEDDING and not tied else shape[1] ** -0.5
    generator, tensor = torch.Generator().manual_seed(derive_seed(0, name)), torch.empty(shape, dtype=DTYPE)
    for part in tensor.view(-1).split(DRAWN_AT_ONCE):
        part.copy_(torch.empty(len(part)).normal_(mean, std, generator=generator))
    return tensor
