"""The files of PyTorch's distributed checkpoints: chunks of tensors, and an index that says where each is.

PyTorch's own writer keeps every tensor of a file in memory, and its reader unpickles the index without restriction.
"""

import io
import pickle
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp

# Private, but a part of the format: every index pickles this class by name.
from torch.distributed.checkpoint.filesystem import _StorageInfo

from hybrid_grpo.errors import UserError
from hybrid_grpo.resharding.layout import Box, Shape

INDEX = ".metadata"
FORMAT_VERSION = "1.0.0"
FILE_BYTES = 2 * 2**30
RESTORE = "Copy that file again, or use another checkpoint."
_RECORDS = (
    dcp.Metadata,
    dcp.MetadataIndex,
    dcp.TensorStorageMetadata,
    dcp.BytesStorageMetadata,
    dcp.ChunkStorageMetadata,
    _StorageInfo,
    torch.Size,
)
# An index may also hold save plans, paths and the like from these packages. None is needed to find a tensor.
_IGNORED_PACKAGES = ("torch", "megatron", "pathlib", "numpy", "collections", "multistorageclient")


@dataclass(frozen=True)
class Chunk:
    """A box of a tensor, as torch.save wrote it into a file."""

    box: Box
    path: Path
    offset: int
    length: int

    def read(self) -> torch.Tensor:
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset)
                saved = io.BytesIO(file.read(self.length))
            return torch.load(saved, map_location="cpu", weights_only=True).detach().reshape(self.box.size)
        except Exception as error:  # damaged bytes raise classes of several libraries
            cause = error.strerror if isinstance(error, OSError) else "it holds no tensor of the listed shape there"
            raise UserError(f"Can't read {self.path} at byte {self.offset}: {cause}. {RESTORE}") from error


@dataclass(frozen=True)
class ChunkedTensor:
    """A tensor that is stored as chunks."""

    shape: Shape
    dtype: torch.dtype
    chunks: tuple[Chunk, ...]

    def check(self, name: str, folder: Path) -> None:
        """Raise unless all of it is on the disk."""
        if sum(chunk.box.numel for chunk in self.chunks) != prod(self.shape):
            raise UserError(f"{folder / INDEX} lists only a part of {name}. {RESTORE}")
        for chunk in self.chunks:
            if not chunk.path.is_file():
                raise UserError(f"{chunk.path} is missing. {RESTORE}")
            if (size := chunk.path.stat().st_size) < (end := chunk.offset + chunk.length):
                raise UserError(f"{chunk.path} is truncated: it has {size} bytes, and {name} ends at {end}. {RESTORE}")

    def read(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype)
        for chunk in self.chunks:
            tensor[chunk.box.index] = chunk.read()
        return tensor


def read_index(folder: Path) -> dict[str, ChunkedTensor]:
    """Return the checkpoint's tensors by key. Its other objects are pickles, and are not read."""
    try:
        with (folder / INDEX).open("rb") as file:
            index = _IndexUnpickler(file).load()
        entries = index.state_dict_metadata
        return {
            key: _read_entry(index, key, folder) for key in entries if type(entries[key]) is dcp.TensorStorageMetadata
        }
    except Exception as error:  # a damaged pickle can raise anything
        raise UserError(f"Can't read {folder / INDEX}: {error}. {RESTORE}") from error


def _read_entry(index: Any, key: str, folder: Path) -> ChunkedTensor:
    entry, chunks = index.state_dict_metadata[key], []
    for chunk in entry.chunks:
        place = index.storage_data[dcp.MetadataIndex(key, chunk.offsets)]
        box = Box(tuple(chunk.offsets), tuple(chunk.sizes))
        chunks.append(Chunk(box, folder / place.relative_path, place.offset, place.length))
    dtype = entry.properties.state[0]  # the properties are inert
    return ChunkedTensor(tuple(entry.size), dtype, tuple(chunks))


class _Inert:
    """Stands in for a class or function that a pickle names. It keeps the state that it is given, and does nothing."""

    def __init__(self, *arguments: object) -> None:
        self.state: Any = None

    def __setstate__(self, state: object) -> None:
        self.state = state

    def __setitem__(self, key: object, value: object) -> None:
        return None


class _IndexUnpickler(pickle.Unpickler):
    """Imports nothing, and calls nothing but the constructors of plain records."""

    def find_class(self, module: str, name: str) -> Any:
        for record in _RECORDS:
            if (module, name) == (record.__module__, record.__name__):
                return record
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if module.partition(".")[0] in _IGNORED_PACKAGES:
            return _Inert
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which no checkpoint needs")


class Writer:
    """Appends chunks and objects to the data files as they come. `finish` writes the index."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, 0
        self._entries: dict[str, Any] = {}
        self._places: dict[dcp.MetadataIndex, _StorageInfo] = {}

    def add_chunk(self, key: str, shape: Shape, start: Shape, chunk: torch.Tensor) -> None:
        empty = dcp.TensorStorageMetadata(dcp.TensorProperties(chunk.dtype), torch.Size(shape), [])
        chunks = self._entries.setdefault(key, empty).chunks
        # A copy, since torch.save writes all the memory that a view points into.
        self._places[dcp.MetadataIndex(key, start, len(chunks))] = self._append(chunk.clone())
        chunks.append(dcp.ChunkStorageMetadata(torch.Size(start), chunk.shape))

    def add_object(self, key: str, value: object) -> None:
        self._entries[key] = dcp.BytesStorageMetadata()
        self._places[dcp.MetadataIndex(key)] = self._append(value)

    def finish(self) -> None:
        index = dcp.Metadata(self._entries, storage_data=self._places, version=FORMAT_VERSION)
        (self._folder / INDEX).write_bytes(pickle.dumps(index))

    def _append(self, value: object) -> _StorageInfo:
        saved = io.BytesIO()  # torch.save would turn a full disk's OSError into an error about its own offsets
        torch.save(value, saved)
        name = f"__0_{self._file}.distcp"
        with (self._folder / name).open("ab") as file:
            place = _StorageInfo(name, file.tell(), file.write(saved.getbuffer()))
        self._file += place.offset + place.length >= FILE_BYTES
        return place
