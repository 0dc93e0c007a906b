"""Bytes that one process writes, and that the node's other processes read without a copy of their own."""

import os
import pickle
import tempfile
import weakref
from typing import IO, Any

from hybrid_grpo.runtime.errors import UserError

UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError, ValueError, RuntimeError)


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


def _attach(path: str, identity: tuple[int, ...]) -> SharedFile:
    if _identity(os.stat(path)) != identity:  # noqa: PTH116 (in another container, that process is another)
        raise FileNotFoundError(path)
    return SharedFile(open(path, "rb", buffering=0))  # noqa: PTH123


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
