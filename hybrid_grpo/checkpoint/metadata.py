"""A model's files other than its weights."""

from collections.abc import Collection, Mapping
from pathlib import Path

from hybrid_grpo.models.source import METADATA_FILES, tokenizer_files


def read_metadata(source: Path) -> dict[str, bytes]:
    """Byte for byte, so that whatever read the source reads a copy alike."""
    paths = [path for pattern in METADATA_FILES for path in source.glob(pattern)]
    paths += [source / name for name in tokenizer_files(source)]
    return {str(path.relative_to(source)): path.read_bytes() for path in paths if path.is_file()}


def write_metadata(files: Mapping[str, bytes], folder: Path, leave_out: Collection[str] = ()) -> None:
    for name in files.keys() - leave_out:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(files[name])


def copy_metadata(source: Path, folder: Path, leave_out: Collection[str] = ()) -> None:
    write_metadata(read_metadata(source), folder, leave_out)
