"""Reads and writes Hugging Face safetensors files, a slice or a tensor at a time."""

import errno
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_128

from hybrid_grpo.distributed import progress
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.blocks import EMBEDDING, HEAD
from hybrid_grpo.models.config import INDEX_FILE, SINGLE_FILE, read_json_object
from hybrid_grpo.models.fp8 import FP8, SCALES
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.resharding.file_format import FileFormat, Place, Places, stored_shapes
from hybrid_grpo.resharding.layout import EVERY_RANK, Layout, Shape, Weights, describe_difference
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes, unsharded_layout
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.quantize import QUANTIZE_BUCKET_BYTES, QuantizedRows, RowScales
from hybrid_grpo.resharding.transfer import Sliceable, Transfer

TIE_CHECK_ROWS = 256
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
FILE_BYTES = 2 * 2**30
PART_BYTES = 2**19  # of one read or write: still in the CPU's cache when its checksum is computed
DTYPE_CODES = {dtype: code for code, dtype in DTYPES.items()}
HEADER_ALIGNMENT = 8
CARRIED_FILE = "model-carried.safetensors"


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file, read one slice at a time."""

    path: Path
    name: str
    shape: Shape
    place: Place | None = None  # if the file has it under another name or shape

    @property
    def stored_name(self) -> str:
        return self.place.name if self.place else self.name

    @property
    def dtype(self) -> torch.dtype:
        return self[(slice(0, 1),)].dtype

    def __getitem__(self, index: tuple[slice, ...]) -> torch.Tensor:
        # Opened for each read, so that the pages of one slice are mapped at a time.
        with safe_open(self.path, "pt") as file:
            return self.read(file, index)

    def read(self, file: Any, index: tuple[slice, ...]) -> torch.Tensor:
        """Return a slice, from this tensor's file, which the caller has opened."""
        stored, place = file.get_slice(self.stored_name), self.place
        if place is None or place.shape == self.shape:
            return stored[index]
        rows, columns = (*index, slice(None))[:2]
        if place.expert is None:  # a convolution's weight
            return stored[rows, :, columns][:, 0]
        start, stop = (place.first_row + row for row in rows.indices(self.shape[0])[:2])
        return stored[place.expert : place.expert + 1, start:stop, columns][0]


@dataclass(frozen=True)
class WeightFiles:
    """Tensors in files, with their layout."""

    layout: Layout
    tensors: Mapping[str, StoredTensor]  # for a model, in the order in which its files hold them
    places: Places = field(default_factory=dict)
    constants: Mapping[str, StoredTensor] = field(default_factory=dict)  # by the spec's names
    carried: tuple[StoredTensor, ...] = ()  # what a saved model takes over unchanged, the constants included

    @classmethod
    def open(cls, folder: Path, spec: ModelSpec, misfit: str = "", fix: str = "") -> "WeightFiles":
        """Open a model's weight files, and check their headers against its spec.

        `misfit` and `fix` replace the start and the end of the message for files that don't match.
        """
        spec = spec.as_stored
        # Older checkpoints store RoPE's frequencies, which follow from the config.
        stored = {t.name: t for t in tensors_in(folder) if not t.name.endswith("rotary_emb.inv_freq")}
        file_format = FileFormat.of(stored)
        carried = [stored.pop(name) for name in list(stored) if name.startswith(spec.carried)]
        stored_head = stored.pop(file_format.stored_name(HEAD), None) if spec.tied else None
        places, shapes = file_format.places(spec), checkpoint_shapes(spec)
        constants = {tensor.name: file_format.stored_name(tensor.name) for tensor in spec.constants}
        expected = stored_shapes(shapes, places) | {constants[tensor.name]: tensor.shape for tensor in spec.constants}
        if difference := describe_difference(expected, {name: tensor.shape for name, tensor in stored.items()}):
            misfit = misfit or f"--model: the weights in {folder} don't match its config.json"
            raise UserError(f"{misfit}: {difference}. {fix or 'Use the config that was saved with these weights'}.")
        order = {name: position for position, name in enumerate(stored)}
        tensors = {
            name: StoredTensor(stored[place.name].path, name, shapes[name], place)
            for name, place in sorted(places.items(), key=lambda item: order[item[1].name])
        }
        first_fp8 = next((tensors[tensor.name] for tensor in spec.tensors if tensor.dtype == FP8), None)
        if first_fp8 and first_fp8.dtype != FP8:
            raise UserError(
                f"--model: {folder / 'config.json'} describes {FP8} weights, but {first_fp8.name} is "
                f"{first_fp8.dtype}. Use the config that was saved with these weights."
            )
        sample = (slice(0, min(TIE_CHECK_ROWS, spec.vocab)),)
        if stored_head and not torch.equal(stored_head[sample], tensors[EMBEDDING][sample]):
            raise UserError(
                f"--model: {folder / 'config.json'} ties the head to the embedding, but the two differ in the "
                'weights. Set "tie_word_embeddings": false there.'
            )
        found = {name: stored[stored_name] for name, stored_name in constants.items()}
        return cls(unsharded_layout(shapes, {EVERY_RANK: shapes}), tensors, places, found, (*carried, *found.values()))

    @classmethod
    def of(cls, tensors: Mapping[str, StoredTensor]) -> "WeightFiles":
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        return cls(unsharded_layout(shapes, {EVERY_RANK: shapes}), tensors)

    def read_constants(self) -> dict[str, torch.Tensor]:
        return {name: tensor[(slice(None),)].float() for name, tensor in self.constants.items()}

    def map_carried(self) -> dict[str, torch.Tensor]:
        """Return the carried tensors. They are memory-mapped, and so stay readable if their files are deleted."""
        tensors: dict[str, torch.Tensor] = {}
        for path, held in by_file(self.carried).items():
            with safe_open(path, "pt") as file:
                tensors |= {tensor.name: file.get_tensor(tensor.name) for tensor in held}
        if odd := [name for name, tensor in tensors.items() if tensor.dtype not in DTYPE_CODES]:
            raise UserError(
                f"--model: {odd[0]} is {tensors[odd[0]].dtype}, which can't be saved. Use --tuner_type lora."
            )
        return tensors

    def load_into(self, weights: Weights, world: World, bucket_bytes: int) -> None:
        """Read this rank's slices, and no others, into `weights`. Quantise those that only `weights` has in FP8."""
        layout, wanted, tensors = self.layout, weights.layout, dict[str, Sliceable](self.tensors)
        if unscaled := [name for name, dtype in wanted.dtypes.items() if dtype == FP8 and name + SCALES not in tensors]:
            for name in unscaled:
                tensors[name] = QuantizedRows(self.tensors[name], world.device)
                tensors[name + SCALES] = RowScales(self.tensors[name], world.device)
            shapes = {**layout.shapes, **{name + SCALES: wanted.shapes[name + SCALES] for name in unscaled}}
            layout = unsharded_layout(shapes, {EVERY_RANK: shapes})
            bucket_bytes = min(bucket_bytes, QUANTIZE_BUCKET_BYTES)
        copies = plan(layout, wanted.on_rank(world.rank))
        Transfer(copies, world, torch.float32, bucket_bytes).run(tensors, weights.tensors)


def tensors_in(folder: Path) -> Iterator[StoredTensor]:
    """Yield the tensors of the model in `folder`, from its single file or its index."""
    for path in _weight_paths(folder):
        yield from stored_tensors(path)


def stored_tensors(path: Path) -> list[StoredTensor]:
    """Return the tensors of one safetensors file, in the order in which it holds them."""
    try:
        with safe_open(path, "pt") as file:
            names = file.offset_keys()
            return [StoredTensor(path, name, tuple(file.get_slice(name).get_shape())) for name in names]
    except (OSError, SafetensorError) as error:
        raise UserError(f"can't read {path}: {error}. Copy or download that file again.") from error


def by_file(tensors: Iterable[StoredTensor]) -> dict[Path, list[StoredTensor]]:
    """Group the tensors by the files that hold them."""
    files: dict[Path, list[StoredTensor]] = {}
    for tensor in tensors:
        files.setdefault(tensor.path, []).append(tensor)
    return files


def _weight_paths(folder: Path) -> list[Path]:
    if (folder / SINGLE_FILE).is_file():
        return [folder / SINGLE_FILE]
    if (folder / INDEX_FILE).is_file():
        return sorted({folder / name for name in read_json_object(folder / INDEX_FILE).get("weight_map", {}).values()})
    raise UserError(
        f"--model: {folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. "
        "Load the model with transformers and call save_pretrained() to get them."
    )


class FileWriter:
    """Writes a safetensors file one tensor at a time, in the order of `shapes`. The last `append` syncs it to disk."""

    def __init__(
        self, path: Path, shapes: Mapping[str, Shape], dtypes: Mapping[str, torch.dtype], places: Places | None = None
    ) -> None:
        self._path, self._dtypes, self._remaining = path, dtypes, list(shapes.items())[::-1]
        entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
        end = 0
        for name, shape in shapes.items():
            start, end = end, end + prod(shape) * dtypes[name].itemsize
            place = (places or {}).get(name, Place(name, shape))
            entry = {"dtype": DTYPE_CODES[dtypes[name]], "shape": place.shape, "data_offsets": [start, end]}
            entries.setdefault(place.name, entry)["data_offsets"][1] = end
        header = json.dumps(entries, separators=(",", ":")).encode()
        header += b" " * (-len(header) % HEADER_ALIGNMENT)
        header = len(header).to_bytes(8, "little") + header
        path.write_bytes(header)
        self.checksum = xxh3_128(header)  # of all that has been written

    def append(self, name: str, tensor: torch.Tensor) -> None:
        if (name, tuple(tensor.shape)) != (awaited := self._remaining.pop()):
            raise ValueError(f"{self._path} awaits {awaited}, not {name} of shape {tuple(tensor.shape)}")
        with self._path.open("ab") as file:
            for part in _parts(tensor.detach().to("cpu", self._dtypes[name]).contiguous()):
                file.write(part)
                self.checksum.update(part)
            if not self._remaining:
                file.flush()
                os.fsync(file.fileno())


class FileReader:
    """Reads a safetensors file from its start to its end, a few tensors at a time."""

    def __init__(self, path: Path, with_checksum: bool) -> None:
        self._path = path
        with path.open("rb") as file:
            header = (length := file.read(8)) + file.read(int.from_bytes(length, "little"))
        self._entries, self._offset = json.loads(header[8:]), len(header)
        self.checksum = xxh3_128(header) if with_checksum else None  # of all that has been read

    def read(self, wanted: Iterable[StoredTensor], buffer: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the file's next tensors, as views of `buffer`, which has a float32 value's room for each value."""
        tensors = {}
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for each in wanted:
                name, shape, dtype = each.name, each.shape, DTYPES[self._entries[each.stored_name]["dtype"]]
                tensor, buffer = buffer.view(dtype)[: prod(shape)], buffer[prod(shape) :]
                for part in _parts(tensor):
                    if file.readinto(part) != len(part):
                        raise OSError(errno.EIO, "it was cut short while it was read")
                    if self.checksum:
                        self.checksum.update(part)
                tensors[name] = tensor.view(shape)
            self._offset = file.tell()
        return tensors


def _parts(tensor: torch.Tensor) -> Iterator[memoryview]:
    """Yield a contiguous tensor's bytes in parts of PART_BYTES. Each counts as progress for the watchdog."""
    data = tensor.view(-1).view(torch.uint8).numpy().data
    for start in range(0, len(data), PART_BYTES):
        yield data[start : start + PART_BYTES]
        progress.advance()


def bundles(shapes: Mapping[str, Shape], capacity: int) -> list[dict[str, Shape]]:
    """Group the tensors, in order, into bundles of at most `capacity` elements. A larger tensor gets its own bundle."""
    found: list[dict[str, Shape]] = []
    room = 0
    for name, shape in shapes.items():
        if prod(shape) > room:
            found.append({})
            room = capacity
        found[-1][name] = shape
        room -= prod(shape)
    return found


def model_files(
    shapes: Mapping[str, Shape], dtype: torch.dtype, file_bytes: int, places: Places | None = None, alone: bool = True
) -> dict[str, dict[str, Shape]]:
    """Return each file's tensors, under the file names that transformers looks for.

    The parts of a stored tensor stay together. `alone` is false if the model will have a further file.
    """
    places = places or {name: Place(name, shape) for name, shape in shapes.items()}
    stored = bundles({place.name: place.shape for place in places.values()}, file_bytes // dtype.itemsize)
    file_of = {name: index for index, held in enumerate(stored) for name in held}
    contents: list[dict[str, Shape]] = [{} for _ in stored]
    for name, place in places.items():
        contents[file_of[place.name]][name] = shapes[name]
    if len(contents) == 1 and alone:
        return {SINGLE_FILE: contents[0]}
    return {f"model-{i:05d}-of-{len(contents):05d}.safetensors": held for i, held in enumerate(contents, start=1)}


def finish_model(
    folder: Path,
    files: Mapping[str, Mapping[str, Shape]],
    dtypes: Mapping[str, torch.dtype],
    places: Places | None = None,
    carried: Mapping[str, torch.Tensor] | None = None,
) -> dict[Path, str]:
    """Write any carried tensors beside the model's `files`, and the index. Returns the checksum of the new file."""
    checksums = {}
    if carried:
        shapes = {name: tuple(tensor.shape) for name, tensor in carried.items()}
        files, dtypes = {**files, CARRIED_FILE: shapes}, {**dtypes, **{name: t.dtype for name, t in carried.items()}}
        writer = FileWriter(folder / CARRIED_FILE, shapes, dtypes)
        for name, tensor in carried.items():
            writer.append(name, tensor)
        checksums[folder / CARRIED_FILE] = writer.checksum.hexdigest()
    if len(files) > 1:  # a single file needs no index
        sizes = (prod(shape) * dtypes[name].itemsize for held in files.values() for name, shape in held.items())
        index = {
            "metadata": {"total_size": sum(sizes)},
            "weight_map": {name: file for file, held in files.items() for name in stored_shapes(held, places or {})},
        }
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
    return checksums
