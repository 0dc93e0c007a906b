"""Moves the libraries' warnings and notes from the terminal to a log. Errors, and what the user's code says, stay."""

import logging
import os
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import IO, Any

from hybrid_grpo.distributed.background import start_sidecar
from hybrid_grpo.distributed.watchdog_process import append_to_log
from hybrid_grpo.reporting import stderr_filter

# By import name, since any of them may be installed from a checkout.
LIBRARIES = ("hybrid_grpo", "hybrid_grpo_kernels", "megatron.core", "vllm", "torch", "triton", "transformers")
SECONDS_TO_DRAIN = 2


@contextmanager
def redirect_library_logs(log: Path) -> Iterator[None]:
    """Leaves the process's streams, its logging and its warnings as they were."""
    with _native_to(log), _logging_to(log), _warnings_to(log):
        yield


def _is_a_librarys(filename: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), "<frozen "]
    folders += [f"{folder}/" for name in LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ())]
    return filename.startswith(tuple(folders)) or "/site-packages/" in filename or "/dist-packages/" in filename


def _descriptor(stream: IO[str] | None) -> int | None:
    """None for a notebook's stream, or another stand-in."""
    with suppress(AttributeError, OSError, ValueError):
        return stream.fileno() if stream else None
    return None


@contextmanager
def _native_to(log: Path) -> Iterator[None]:
    """Python's own stderr goes round the filter, so that it is still a terminal, and in order with stdout."""
    sidecar = start_sidecar(stderr_filter, log)
    assert sidecar.stdin
    sys.stderr.flush()
    terminal = os.dup(2)
    os.dup2(sidecar.stdin.fileno(), 2)
    sidecar.stdin.close()
    direct = sys.stderr
    if _descriptor(direct) == 2:  # never closed here: a handler that was made in the block may keep it
        direct = os.fdopen(os.dup(terminal), "w", buffering=1, encoding=direct.encoding, errors="backslashreplace")
    try:
        with redirect_stderr(direct):
            yield
    finally:
        with suppress(OSError):
            direct.flush()
        os.dup2(terminal, 2)
        os.close(terminal)
        with suppress(subprocess.TimeoutExpired):  # a child that lives on keeps the filter going
            sidecar.wait(SECONDS_TO_DRAIN)


@contextmanager
def _logging_to(log: Path) -> Iterator[None]:
    """Through the handlers' class, because libraries add handlers of their own whenever they are imported."""
    emit = logging.StreamHandler.emit

    def divert(self: Any, record: logging.LogRecord) -> None:
        on_console = self.stream in (sys.stdout, sys.stderr) or _descriptor(self.stream) in (1, 2)
        if on_console and record.levelno < logging.ERROR and _is_a_librarys(record.pathname):
            try:
                append_to_log(log, f"{self.format(record)}\n")
            except Exception:
                self.handleError(record)
        else:
            emit(self, record)

    logging.StreamHandler.emit = divert  # type: ignore[method-assign]
    try:
        yield
    finally:
        logging.StreamHandler.emit = emit  # type: ignore[method-assign]


@contextmanager
def _warnings_to(log: Path) -> Iterator[None]:
    show = warnings.showwarning

    def divert(message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None) -> None:
        if file is None and _is_a_librarys(filename):
            append_to_log(log, warnings.formatwarning(message, category, filename, lineno, line))
        else:
            show(message, category, filename, lineno, file, line)

    warnings.showwarning = divert
    try:
        yield
    finally:
        warnings.showwarning = show
