"""Files and folders that appear whole or not at all, even across a power cut."""

import errno
import os
from pathlib import Path

from hybrid_grpo.runtime import progress


def draft_of(path: Path) -> Path:
    """A hidden name on the same file system."""
    return path.with_name(f".{path.name}.partial")


def publish(draft: Path, path: Path) -> None:
    for part in [*draft.rglob("*"), draft]:
        flush(part)
        progress.advance()  # a full 72B checkpoint is 1 TB, much of which may only now reach the disk
    draft.rename(path)
    flush(path.parent)


def write_whole(path: Path, text: str) -> None:
    draft_of(path).write_text(text, encoding="utf-8")
    publish(draft_of(path), path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # CIFS and some FUSE mounts can't flush a folder
            raise
    finally:
        os.close(descriptor)
