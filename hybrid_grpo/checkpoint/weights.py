"""Writes sharded weights as Hugging Face safetensors. Ranks write in parallel, and each holds one file at a time."""

import json
from collections.abc import Mapping
from itertools import batched
from math import prod
from pathlib import Path

import torch
from safetensors.torch import save_file

from hybrid_grpo.resharding.executor import Transfer
from hybrid_grpo.resharding.files import INDEX_FILE, SINGLE_FILE
from hybrid_grpo.resharding.layout import Shape
from hybrid_grpo.resharding.model_layouts import whole_layout
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.weights import Weights
from hybrid_grpo.runtime.world import World

FILE_BYTES = 2 * 2**30


def write_weights(
    folder: Path, weights: Weights, world: World, bucket_bytes: int, file_bytes: int = FILE_BYTES
) -> None:
    shapes, dtype = weights.layout.shapes, weights.dtype
    files = _files(shapes, file_bytes // dtype.itemsize)
    for turn in batched(files, world.size):
        target = whole_layout(shapes, {rank: files[file] for rank, file in enumerate(turn)})
        mine = {
            name: torch.empty(shape, dtype=dtype) for name, shape in target.local_shapes.get(world.rank, {}).items()
        }
        copies = plan(weights.layout.only(target.shapes), target)
        Transfer(copies, world, dtype, bucket_bytes).run(weights.tensors, mine)
        if mine:
            save_file(mine, folder / turn[world.rank], metadata={"format": "pt"})
        del mine
    if world.is_main and len(files) > 1:
        index = {
            "metadata": {"total_size": sum(map(prod, shapes.values())) * dtype.itemsize},
            "weight_map": {name: file for file, names in files.items() for name in names},
        }
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _files(shapes: Mapping[str, Shape], capacity: int) -> dict[str, list[str]]:
    """Tensor names by file name. A tensor over `capacity` elements gets a file to itself."""
    contents: list[list[str]] = []
    room = 0
    for name, shape in shapes.items():
        if prod(shape) > room:
            contents.append([])
            room = capacity
        contents[-1].append(name)
        room -= prod(shape)
    if len(contents) == 1:
        return {SINGLE_FILE: contents[0]}
    return {f"model-{i:05d}-of-{len(contents):05d}.safetensors": names for i, names in enumerate(contents, start=1)}
