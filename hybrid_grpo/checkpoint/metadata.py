"""A model's files other than its weights."""

import shutil
from collections.abc import Collection
from pathlib import Path

from hybrid_grpo.models.source import METADATA_FILES


def copy_metadata(source: Path, folder: Path, leave_out: Collection[str] = ()) -> None:
    """Byte for byte, so that whatever read the source reads the copy alike."""
    for path in {path for pattern in METADATA_FILES for path in source.glob(pattern) if path.is_file()}:
        if path.name not in leave_out:
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
