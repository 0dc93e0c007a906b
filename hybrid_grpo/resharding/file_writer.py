"""Writes safetensors a tensor at a time. The library's own writer needs a whole file's tensors in memory at once."""

import json
import os
from collections.abc import Mapping
from math import prod
from pathlib import Path

import torch

from hybrid_grpo.resharding.files import DTYPES, INDEX_FILE, SINGLE_FILE
from hybrid_grpo.resharding.layout import Shape

FILE_BYTES = 2 * 2**30
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
HEADER_ALIGNMENT = 8


class FileWriter:
    """Takes the tensors in the order of `shapes`. With the last one, the file is whole and on the disk."""

    def __init__(self, path: Path, shapes: Mapping[str, Shape], dtypes: Mapping[str, torch.dtype]) -> None:
        self._path, self._dtypes, self._awaited = path, dtypes, list(shapes.items())[::-1]
        entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name, shape in shapes.items():
            start, end = end, end + prod(shape) * dtypes[name].itemsize
            entries[name] = {"dtype": DTYPE_CODES[dtypes[name]], "shape": shape, "data_offsets": [start, end]}
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % HEADER_ALIGNMENT)
        path.write_bytes(len(header).to_bytes(8, "little") + header)

    def append(self, name: str, tensor: torch.Tensor) -> None:
        if (name, tuple(tensor.shape)) != (awaited := self._awaited.pop()):
            raise ValueError(f"{self._path} awaits {awaited}, not {name} of shape {tuple(tensor.shape)}")
        with self._path.open("ab") as file:
            file.write(tensor.detach().to("cpu", self._dtypes[name]).contiguous().view(torch.uint8).numpy().data)
            if not self._awaited:
                file.flush()
                os.fsync(file.fileno())


def bundles(shapes: Mapping[str, Shape], capacity: int) -> list[dict[str, Shape]]:
    """The tensors in order, in runs of at most `capacity` elements. A larger tensor is a run by itself."""
    found: list[dict[str, Shape]] = []
    room = 0
    for name, shape in shapes.items():
        if prod(shape) > room:
            found.append({})
            room = capacity
        found[-1][name] = shape
        room -= prod(shape)
    return found


def model_files(shapes: Mapping[str, Shape], dtype: torch.dtype, file_bytes: int) -> dict[str, dict[str, Shape]]:
    """Each file's tensors, under the names that transformers looks for."""
    contents = bundles(shapes, file_bytes // dtype.itemsize)
    if len(contents) == 1:
        return {SINGLE_FILE: contents[0]}
    return {f"model-{i:05d}-of-{len(contents):05d}.safetensors": held for i, held in enumerate(contents, start=1)}


def write_index(folder: Path, files: Mapping[str, Mapping[str, Shape]], dtypes: Mapping[str, torch.dtype]) -> None:
    """A single file needs none."""
    if len(files) > 1:
        sizes = (prod(shape) * dtypes[name].itemsize for held in files.values() for name, shape in held.items())
        index = {
            "metadata": {"total_size": sum(sizes)},
            "weight_map": {name: file for file, held in files.items() for name in held},
        }
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
