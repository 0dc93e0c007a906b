"""Reads text files, writes files and folders atomically, and shares bytes between the processes of a node."""

import errno
import gzip
import io
import json
import os
import pickle
import re
import sys
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from hybrid_grpo.distributed import progress
from hybrid_grpo.errors import UserError

# A byte that is no part of a UTF-8 character is decoded as a surrogate.
_STRAY = re.compile("[\udc80-\udcff]")
_UTF8 = re.compile("[^\0-\x7f\udc80-\udcff]")
# Windows-1252 lacks these five bytes, and whole words of stray bytes are another script's.
_NOT_WESTERN = re.compile("[\udc81\udc8d\udc8f\udc90\udc9d]|[\udc80-\udcff]{4}")
_FIX = "Save it as UTF-8 (in Excel, as CSV UTF-8), or convert it with `iconv -f ITS_ENCODING -t utf-8`."


def read_text(path: Path) -> str:
    return "".join(read_lines(path, lambda notice: print(f"notice   {notice}", file=sys.stderr)))


def read_lines(path: Path, notify: Callable[[str], object], longest: int = -1) -> Iterator[str]:
    """With no byte-order mark, and \\n for every line ending. A line of over `longest` characters comes in pieces."""
    line, is_unicode, is_western = 1, False, False
    try:
        with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            is_unicode = encoding != "utf-8"
            text = io.TextIOWrapper(raw, encoding, "strict" if is_unicode else "surrogateescape")
            while piece := text.readline(longest):
                if "\0" in piece:
                    raise UserError(f"{path}, line {line}: found a zero byte, so this is not text. Save it as UTF-8.")
                if not piece.isascii():
                    is_unicode, stray = is_unicode or bool(_UTF8.search(piece)), _STRAY.search(piece)
                    if (stray or is_western) and (is_unicode or _NOT_WESTERN.search(piece)):
                        raise UserError(f"{path}, line {line}: the file is not UTF-8 text, nor Windows-1252. {_FIX}")
                    if stray:
                        piece = piece.encode(errors="surrogateescape").decode("cp1252")
                        if not is_western:
                            notify(_western_notice(f"{path}, line {line}", piece, stray.start()))
                        is_western = True
                yield piece
                line += piece.endswith("\n")
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise UserError(f"{path}, line {line}: this is not {error.encoding.upper()} text. {_FIX}") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}, line {line}: not a whole gzip file ({error}). Fetch or pack it again.") from error
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}. Check the path and its permissions.") from error


def _western_notice(where: str, text: str, position: int) -> str:
    """Other Latin code pages look the same, so the user gets to see the result."""
    shown = text[max(position - 20, 0) : position + 20].strip()
    return f"{where} is not UTF-8, so the file is read as Windows-1252: {shown!r}. If that is wrong, save it as UTF-8."


def temporary_path(path: Path) -> Path:
    """A hidden name on the same file system."""
    return path.with_name(f".{path.name}.partial")


def publish(draft: Path, path: Path) -> None:
    for part in [*draft.rglob("*"), draft]:
        flush(part)
        progress.advance()  # a full 72B checkpoint is 1 TB, much of which may only now reach the disk
    draft.rename(path)
    flush(path.parent)


def write_atomically(path: Path, text: str) -> None:
    temporary_path(path).write_text(text, encoding="utf-8")
    publish(temporary_path(path), path)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # CIFS and some FUSE mounts can't flush a folder
            raise
    finally:
        os.close(descriptor)


class SharedFile:
    """It has no name, so nothing is left of it however the job ends.

    A pickle holds only the way to it, which serves on this node for as long as the pickled object lives.
    """

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file or tempfile.TemporaryFile(buffering=0, prefix="hybrid-grpo-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> int:
        """Returns the offset."""
        offset, rest = self._file.seek(0, os.SEEK_END), memoryview(data)
        try:
            while rest:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            raise UserError(
                f"The prompts can't be written to {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder on this node with room for about three times the datasets."
            ) from error
        return offset

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._file.fileno(), size, offset)

    def __reduce__(self) -> tuple[Any, ...]:
        descriptor = self._file.fileno()
        return _attach, (f"/proc/{os.getpid()}/fd/{descriptor}", _identity(os.fstat(descriptor)))


UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError)


def _attach(path: str, identity: tuple[int, ...]) -> SharedFile:
    if _identity(os.stat(path)) != identity:  # noqa: PTH116 (in another container, that process is another)
        raise FileNotFoundError(path)
    return SharedFile(open(path, "rb", buffering=0))  # noqa: PTH123


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
