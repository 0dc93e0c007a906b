"""Reads text files, writes files and folders atomically, and shares bytes between the processes of a node."""

import errno
import gzip
import io
import json
import math
import os
import pickle
import re
import tempfile
import weakref
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import IO, Any

from charset_normalizer import from_bytes

from hybrid_grpo.distributed import progress
from hybrid_grpo.errors import UserError, notify

# What pickle.dumps raises for an object that can't be pickled.
UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError)
# Scoring one character, with no threshold, turns off charset_normalizer's statistics. They misjudge short lines, such
# as "5 €" in UTF-8. Without them, bytes that are valid UTF-8 are always read as UTF-8.
_match_encodings = partial(
    from_bytes, cp_isolation=["utf_8", "cp1252"], steps=1, chunk_size=1, threshold=math.inf, preemptive_behaviour=False
)
# Windows-1252 accepts almost any bytes, but Western text has no four non-ASCII characters in a row.
_OTHER_SCRIPT = re.compile(rb"[\x80-\xff]{4}")
_FIX = "Save it as UTF-8 (in Excel, as CSV UTF-8), or convert it with `iconv -f ITS_ENCODING -t utf-8`."


def read_text(path: Path) -> str:
    """Return a text file's contents as `read_lines` decodes them."""
    return "".join(read_lines(path, notify))


def read_lines(
    path: Path, notify: Callable[[str], object], longest: int = -1, newline: str | None = None
) -> Iterator[str]:
    """Yield the lines of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, which may be gzipped or a pipe.

    A byte-order mark is dropped, `newline` is as for `open`, and a line of over `longest` characters comes in pieces.
    Windows-1252 can't be told from other Latin code pages, so `notify` gets a notice that shows the decoded text.
    """
    line = 1
    try:
        with gzip.GzipFile(path) if path.suffix.lower() == ".gz" else path.open("rb") as raw:
            # The first bytes identify UTF-16, UTF-32 and a byte-order mark. Otherwise non-ASCII bytes are kept
            # escaped, and the first line that has any decides between UTF-8 and Windows-1252.
            unicode_form = json.detect_encoding(raw.peek(4)[:4])
            is_known, encoding = unicode_form != "utf-8", None
            text = io.TextIOWrapper(raw, unicode_form, "strict" if is_known else "surrogateescape", newline)
            while piece := text.readline(longest):
                if "\0" in piece:
                    raise UserError(f"{path}, line {line}: found a zero byte, so this is not text. Save it as UTF-8.")
                if not (is_known or piece.isascii()):
                    piece, encoding = _decode(piece, encoding, f"{path}, line {line}", notify)
                yield piece
                line += piece.endswith(("\n", "\r"))
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise UserError(f"{path}, line {line}: the file is not {error.encoding.upper()} text. {_FIX}") from error
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path}, line {line}: not a complete gzip file ({error}). Download it again.") from error
    except OSError as error:
        raise UserError(f"{path} can't be read: {error.strerror}. Check the path and its permissions.") from error


def _decode(escaped: str, earlier: str | None, where: str, notify: Callable[[str], object]) -> tuple[str, str]:
    """Return a line's text and its encoding, which must agree with the encoding of the `earlier` lines."""
    data = escaped.encode(errors="surrogateescape")
    if earlier == "utf_8":  # the usual case, and 20 microseconds a line faster than asking again
        return data.decode(), earlier
    match = _match_encodings(data).best()
    has_utf8 = not data.decode(errors="ignore").isascii()
    would_be_garbled = match is not None and match.encoding == "cp1252" and (has_utf8 or _OTHER_SCRIPT.search(data))
    if match is None or would_be_garbled or earlier not in (None, match.encoding):
        raise UserError(f"{where}: the file is not UTF-8 text, nor Windows-1252. {_FIX}")
    text = data.decode(match.encoding)
    if earlier is None and match.encoding == "cp1252":
        first = next(index for index, character in enumerate(text) if not character.isascii())
        shown = text[max(first - 20, 0) : first + 20].strip()
        advice = "If that is wrong, save it as UTF-8."
        notify(f"{where} is not UTF-8, so the file is read as Windows-1252: {shown!r}. {advice}")
    return text, match.encoding


def temporary_path(path: Path) -> Path:
    """Return a hidden name beside `path`, under which to write before `publish`."""
    return path.with_name(f".{path.name}.partial")


def publish(temporary: Path, path: Path) -> None:
    """Flush a file or folder to disk, and rename it to `path` atomically."""
    for part in [*temporary.rglob("*"), temporary]:
        flush(part)
        progress.advance()  # a full 72B checkpoint is 1 TB, much of which may only now reach the disk
    temporary.rename(path)
    flush(path.parent)


def write_atomically(path: Path, text: str) -> None:
    """Write a text file so that readers, and a restart after a crash, never see it partly written."""
    temporary_path(path).write_text(text, encoding="utf-8")
    publish(temporary_path(path), path)


def flush(path: Path) -> None:
    """Flush a file or a folder's entries to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # CIFS and some FUSE mounts can't flush a folder
            raise
    finally:
        os.close(descriptor)


class SharedFile:
    """An unnamed temporary file that the processes of a node can share. Nothing remains of it, however the job ends.

    Its pickle holds only a path in /proc, which is valid on this node while the original object lives.
    """

    def __init__(self, file: IO[bytes] | None = None) -> None:
        self._file = file or tempfile.TemporaryFile(buffering=0, prefix="hybrid-grpo-")  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def append(self, data: bytes) -> int:
        """Write `data` at the end of the file, and return its offset."""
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


def _attach(path: str, identity: tuple[int, ...]) -> SharedFile:
    if _identity(os.stat(path)) != identity:  # noqa: PTH116 (in another container, that pid is another process)
        raise FileNotFoundError(path)
    return SharedFile(open(path, "rb", buffering=0))  # noqa: PTH123


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
