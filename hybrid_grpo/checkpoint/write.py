"""Writes the files of one checkpoint. Ranks write in parallel, from the GPUs or from a copy in their RAM."""

import errno
import os
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import batched, zip_longest
from math import prod
from pathlib import Path

import torch

from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.source import METADATA_FILES, tokenizer_files
from hybrid_grpo.reporting.run_folder import write_advice
from hybrid_grpo.resharding.file_format import Places
from hybrid_grpo.resharding.layout import Shape, Weights
from hybrid_grpo.resharding.model_layouts import unsharded_layout
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.safetensors_io import FILE_BYTES, FileWriter, bundles, finish_model, model_files
from hybrid_grpo.resharding.transfer import Transfer


def read_metadata(source: Path) -> dict[str, bytes]:
    """Return a model's config and tokenizer files as bytes, so that the copies are exact."""
    paths = [path for pattern in METADATA_FILES for path in source.glob(pattern)]
    paths += [source / name for name in tokenizer_files(source)]
    return {str(path.relative_to(source)): path.read_bytes() for path in paths if path.is_file()}


def write_metadata(files: Mapping[str, bytes], folder: Path, leave_out: Collection[str] = ()) -> None:
    for name in files.keys() - leave_out:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(files[name])


def copy_metadata(source: Path, folder: Path, leave_out: Collection[str] = ()) -> None:
    write_metadata(read_metadata(source), folder, leave_out)


@dataclass(frozen=True)
class TensorFiles:
    """The safetensors files of a model, an adapter or a part of the optimizer's state. All ranks make the same calls.

    The ranks take the files in turn. Each file has one writer, because shared file systems can mix up two nodes' writes
    to one page.
    """

    folder: Path
    files: Mapping[str, Mapping[str, Shape]]  # each file's tensors
    weights: Weights
    dtype: torch.dtype  # known even on a rank that holds no tensor
    places: Places | None = None
    carried: Mapping[str, torch.Tensor] | None = None

    @classmethod
    def of_model(
        cls,
        folder: Path,
        weights: Weights,
        file_bytes: int = FILE_BYTES,
        places: Places | None = None,
        carried: Mapping[str, torch.Tensor] | None = None,
    ) -> "TensorFiles":
        """Return the files of a Hugging Face model. `places` and `carried` are those of the files that it came from."""
        files = model_files(weights.layout.shapes, weights.dtype, file_bytes, places, alone=not carried)
        return cls(folder, files, weights, weights.dtype, places, carried)

    def write(self, world: World, bucket_bytes: int) -> dict[Path, str]:
        """Gather the shards and write the files, a bucket or one tensor at a time. Returns the files' checksums."""
        folder, files, layout, dtype = self.folder, self.files, self.weights.layout, self.dtype
        own: dict[Path, str] = {}
        for round_files in batched(files, world.size):
            with writing(world, folder):
                if world.rank < len(round_files):
                    path, shapes = folder / round_files[world.rank], files[round_files[world.rank]]
                    writer = FileWriter(path, shapes, dict.fromkeys(shapes, dtype), self.places)
            for parts in zip_longest(
                *(bundles(files[file], bucket_bytes // dtype.itemsize) for file in round_files), fillvalue=()
            ):
                tensors = dict(self._gather(dict(enumerate(parts)), world, bucket_bytes).tensors)
                with writing(world, folder):
                    for name in list(tensors):
                        writer.append(name, tensors.pop(name))
            if world.rank < len(round_files):
                own[path] = writer.checksum.hexdigest()
        checksums = {path: checksum for found in world.gather(own) for path, checksum in found.items()}
        with writing(world, folder):
            if world.is_main:
                checksums |= finish_model(folder, files, dict.fromkeys(layout.shapes, dtype), self.places, self.carried)
        return checksums

    def copy_to_writers(self, world: World, bucket_bytes: int) -> "TensorFiles":
        """Return a copy whose tensors are in the RAM of the ranks that write them. Its `write` moves no tensor."""
        return replace(self, weights=self._gather(self._by_writer(world), world, bucket_bytes))

    def own_bytes(self, world: World) -> int:
        """Return the RAM that `copy_to_writers` takes on this rank."""
        shapes = self.weights.layout.shapes
        return sum(prod(shapes[name]) for name in self._by_writer(world)[world.rank]) * self.dtype.itemsize

    def _by_writer(self, world: World) -> dict[int, list[str]]:
        files = list(self.files.values())
        return {rank: [name for file in files[rank :: world.size] for name in file] for rank in range(world.size)}

    def _gather(self, names: Mapping[int, Iterable[str]], world: World, bucket_bytes: int) -> Weights:
        """Copy whole tensors into the RAM of the ranks that `names` lists them under."""
        target = unsharded_layout(self.weights.layout.shapes, names)
        shapes = target.local_shapes.get(world.rank, {})
        tensors = {name: torch.empty(shape, dtype=self.dtype) for name, shape in shapes.items()}
        copies = plan(self.weights.layout.only(target.shapes), target)
        Transfer(copies, world, self.dtype, bucket_bytes).run(self.weights.tensors, tensors)
        return Weights(target, world.rank, tensors)


def check_free_space(folder: Path, needed_bytes: int) -> None:
    """Raise the OSError of a full disk now, if writing this much would."""
    space = shutil.disk_usage(folder)
    if space.total and space.free < needed_bytes:  # some network file systems report no size
        sizes = f"{needed_bytes / 2**20:,.1f} MiB are needed, and {space.free / 2**20:,.1f} MiB are free"
        raise OSError(errno.ENOSPC, f"{os.strerror(errno.ENOSPC)} ({sizes})")


@contextmanager
def writing(world: World, folder: Path) -> Iterator[None]:
    """Turn an OSError on any rank into an error on all ranks. The block must not run a collective."""
    with world.sync_errors():
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise UserError(f"Rank {world.rank} can't write to {folder}: {cause}. {write_advice(error)}") from error
