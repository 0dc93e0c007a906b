"""The folder that a conversion makes. It appears whole or not at all, and replaces no file."""

import errno
import glob
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from secrets import token_hex

from hybrid_grpo.runtime.disk import draft_of, publish
from hybrid_grpo.runtime.errors import UserError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def check_unused(folder: Path) -> None:
    """An empty folder will do, unless a rename can't take its place or would pull it from under the user's shell."""
    with _explaining(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UserError(f"{folder} already exists, and convert never overwrites. Give a new folder.")
        if folder.is_mount() or folder == Path.cwd():
            raise UserError(f"{folder} is a mount point or the current folder. Give a new folder inside it.")


@contextmanager
def drafting(folder: Path, needed_bytes: int) -> Iterator[Path]:
    """Yields a draft of its own, so that of two conversions to one folder the first to finish wins."""
    prefix = f"{draft_of(folder).name}-"
    draft = folder.with_name(prefix + token_hex(4))
    with _explaining(folder):
        for other in folder.parent.glob(f"{glob.escape(prefix)}*"):
            print(f"{other} is another conversion's draft. Delete it if that one was killed.", file=sys.stderr)
        draft.mkdir(parents=True)
        try:
            space = shutil.disk_usage(draft)
            if space.total and space.free < needed_bytes:  # some network file systems report no size
                raise UserError(
                    f"{folder} needs {needed_bytes / 2**20:,.0f} MiB, and its disk has {space.free / 2**20:,.0f} MiB "
                    "free. Free some space, or write to another disk."
                )
            yield draft
            check_unused(folder)
            publish(draft, folder)  # a rename fails on a folder that has gained a file since
        finally:
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def _explaining(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "Free some space, or write to another disk" if error.errno in NO_ROOM else "Check that path"
        raise UserError(f"Can't write {folder}: {error}. {fix}.") from error
