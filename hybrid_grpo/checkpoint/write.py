"""Writes the files of one checkpoint. Ranks write in parallel, and each holds a bucket or one tensor at a time."""

import errno
import os
import shutil
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import batched, zip_longest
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


def write_weights(
    folder: Path,
    weights: Weights,
    world: World,
    bucket_bytes: int,
    file_bytes: int = FILE_BYTES,
    places: Places | None = None,
    carried: Mapping[str, torch.Tensor] | None = None,
) -> dict[Path, str]:
    """Write a Hugging Face model's safetensors files, and return their checksums. All ranks call this together.

    `places` and `carried` are those of the files that the model was loaded from.
    """
    files = model_files(weights.layout.shapes, weights.dtype, file_bytes, places, alone=not carried)
    checksums = write_files(folder, files, weights, world, bucket_bytes, places)
    with writing(world, folder):
        if world.is_main:
            dtypes = dict.fromkeys(weights.layout.shapes, weights.dtype)
            checksums |= finish_model(folder, files, dtypes, places, carried)
    return checksums


def write_files(
    folder: Path,
    files: Mapping[str, Mapping[str, Shape]],
    weights: Weights,
    world: World,
    bucket_bytes: int,
    places: Places | None = None,
) -> dict[Path, str]:
    """Gather the shards, write each tensor to its file in `files`, and return the checksums of all the files.

    Each file has one writer, because shared file systems can mix up two nodes' writes to one page.
    """
    dtype, checksums = weights.dtype, {}
    for round_files in batched(files, world.size):
        with writing(world, folder):
            if world.rank < len(round_files):
                shapes = files[round_files[world.rank]]
                writer = FileWriter(folder / round_files[world.rank], shapes, dict.fromkeys(shapes, dtype), places)
        for parts in zip_longest(
            *(bundles(files[file], bucket_bytes // dtype.itemsize) for file in round_files), fillvalue=()
        ):
            target = unsharded_layout(weights.layout.shapes, dict(enumerate(parts)))
            tensors = {name: torch.empty(s, dtype=dtype) for name, s in target.local_shapes.get(world.rank, {}).items()}
            copies = plan(weights.layout.only(target.shapes), target)
            Transfer(copies, world, dtype, bucket_bytes).run(weights.tensors, tensors)
            with writing(world, folder):
                for name in list(tensors):
                    writer.append(name, tensors.pop(name))
        if world.rank < len(round_files):
            checksums[folder / round_files[world.rank]] = writer.checksum.hexdigest()
    return {path: checksum for own in world.gather(checksums) for path, checksum in own.items()}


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
