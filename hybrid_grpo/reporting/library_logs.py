"""Moves the libraries' warnings and log lines from the terminal to a log. Errors and the user's own output stay.

`logging.captureWarnings` and a FileHandler can't replace this module. They would hide the warnings of the user's reward
functions too, leave the handlers that libraries add on import, and miss what c10, gloo and NCCL write to descriptor 2.

A helper process imports this module, so it must not import any third-party package.
"""

import logging
import os
import re
import select
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import IO, Any

from hybrid_grpo.distributed.background import start_helper
from hybrid_grpo.distributed.watchdog_process import append_to_log
from hybrid_grpo.errors import printable

# By import name, since any of them may be installed from a checkout.
LIBRARIES = ("hybrid_grpo", "hybrid_grpo_kernels", "megatron.core", "vllm", "torch", "triton", "transformers")
SECONDS_TO_DRAIN = 2
# How a library's log line below the error level starts on file descriptor 2.
LOG_LINE = re.compile(
    rb"""(\[rank\d+\]:\s?)? (
        \[[IW]\d{3,4}\ | \[[IW]\ \w+\.\w+:\d+\] | [IW]\d{4}\ \d\d:  # c10, and glog as torch and absl write it
        | \[Gloo\] | \[transformers\] | \S+\ \[\d+\]\ NCCL\ (INFO|WARN) | NCCL\ version
        | (\(.*pid=\d+\)\ )? (DEBUG|INFO|WARNING)\ \d\d-\d\d\ \d\d:  # vLLM
        | WARNING:\ All\ log\ messages\ before\ absl
    )""",
    re.VERBOSE,
)
UNFINISHED_SECONDS = 0.2  # how long to wait for the end of a line


@contextmanager
def redirect_library_logs(log: Path) -> Iterator[None]:
    """Send the libraries' output to `log` during the block. Afterwards, restore streams, logging and warnings."""
    with _redirect_native_output(log), _redirect_logging(log), _redirect_warnings(log):
        yield


def _is_library_file(filename: str) -> bool:
    folders = [sysconfig.get_path("stdlib"), "<frozen "]
    folders += [f"{folder}/" for name in LIBRARIES for folder in getattr(sys.modules.get(name), "__path__", ())]
    return filename.startswith(tuple(folders)) or "/site-packages/" in filename or "/dist-packages/" in filename


def _descriptor(stream: IO[str] | None) -> int | None:
    """Return the stream's file descriptor, or None if it has none, as in a notebook."""
    with suppress(AttributeError, OSError, ValueError):
        return stream.fileno() if stream else None
    return None


@contextmanager
def _redirect_native_output(log: Path) -> Iterator[None]:
    """Pipe descriptor 2 through `_filter_stderr`.

    sys.stderr bypasses it, to stay a terminal and in order with stdout.
    """
    helper = start_helper(_filter_stderr, log)
    assert helper.stdin
    sys.stderr.flush()
    terminal = os.dup(2)
    os.dup2(helper.stdin.fileno(), 2)
    helper.stdin.close()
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
        with suppress(subprocess.TimeoutExpired):  # a child that still runs keeps the pipe open
            helper.wait(SECONDS_TO_DRAIN)


def _filter_stderr(log_name: str) -> None:
    """Run the helper process: copy the libraries' log lines from stdin to the log, and everything else to stderr.

    The helper outlives a rank that aborts, so the last message of native code still reaches the user.
    """
    log, unfinished, is_open = Path(log_name), b"", True
    while is_open:
        chunk = b""
        if select.select([0], [], [], UNFINISHED_SECONDS if unfinished else None)[0]:
            chunk = os.read(0, 65536)
            is_open = bool(chunk)
        lines = (unfinished + chunk).splitlines(keepends=True)
        unfinished = lines.pop() if chunk and not lines[-1].endswith((b"\n", b"\r")) else b""
        with suppress(OSError):
            sys.stderr.buffer.write(b"".join(line for line in lines if not LOG_LINE.match(line)))
            sys.stderr.buffer.flush()
        if logged := b"".join(filter(LOG_LINE.match, lines)):
            with suppress(OSError):
                log.parent.mkdir(exist_ok=True)
                with log.open("ab") as file:
                    file.write(logged)


@contextmanager
def _redirect_logging(log: Path) -> Iterator[None]:
    """Divert the libraries' records below ERROR. Patches the handler class, since libraries add handlers on import."""
    emit = logging.StreamHandler.emit

    def divert(self: Any, record: logging.LogRecord) -> None:
        on_console = self.stream in (sys.stdout, sys.stderr) or _descriptor(self.stream) in (1, 2)
        if on_console and record.levelno < logging.ERROR and _is_library_file(record.pathname):
            try:
                append_to_log(log, f"{self.format(record)}\n")
            except Exception:
                self.handleError(record)
        else:
            emit(self, _escaped(record) if on_console else record)

    logging.StreamHandler.emit = divert  # type: ignore[method-assign]
    try:
        yield
    finally:
        logging.StreamHandler.emit = emit  # type: ignore[method-assign]


def _escaped(record: logging.LogRecord) -> logging.LogRecord:
    """Return a copy whose message and traceback a terminal only displays. A library's error may quote a completion."""
    copy = logging.makeLogRecord(vars(record))
    with suppress(Exception):  # the handler reports a message that can't be formatted
        if _is_library_file(record.pathname):
            copy.msg, copy.args = printable(record.getMessage()), None
        if record.exc_info:
            copy.exc_text = printable(logging.Formatter().formatException(record.exc_info))
    return copy


@contextmanager
def _redirect_warnings(log: Path) -> Iterator[None]:
    """Divert the warnings that come from a library's files."""
    show = warnings.showwarning

    def divert(message: Any, category: Any, filename: str, lineno: int, file: Any = None, line: Any = None) -> None:
        if file is None and _is_library_file(filename):
            append_to_log(log, warnings.formatwarning(message, category, filename, lineno, line))
        else:
            show(message, category, filename, lineno, file, line)

    warnings.showwarning = divert
    try:
        yield
    finally:
        warnings.showwarning = show
