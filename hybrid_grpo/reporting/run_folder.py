"""The files of a run's folder, other than its checkpoints."""

import errno
import fcntl
import json
import mmap
import os
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from hybrid_grpo.distributed.background import in_background
from hybrid_grpo.errors import UserError
from hybrid_grpo.files import flush, write_atomically
from hybrid_grpo.reporting.metrics import RowResult

ARGS, LOG, COMPLETIONS, EVAL_ROWS = "args.json", "logging.jsonl", "completions.jsonl", "eval_completions.jsonl"
RESUMES, WARNINGS, RANK_LOGS, LOCK = "resumes.jsonl", "warnings.jsonl", "logs", ".lock"
_GONE = (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)  # NFS gives the last for what another node has deleted
_LINE_START = re.compile(rb'^{"step": (\d+),( "eval_)?', re.MULTILINE)


@dataclass
class RunFolder:
    path: Path
    _lock: IO[bytes] | None = field(default=None, init=False, repr=False, compare=False)
    _background_write: Future[None] | None = field(default=None, init=False, repr=False, compare=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return RunFolder, (self.path,)  # the lock stays with this process

    def check_unused(self) -> None:
        """Raise UserError if the folder holds an earlier run."""
        patterns = (ARGS, LOG, COMPLETIONS, EVAL_ROWS, "checkpoint-*")
        if found := next((entry for pattern in patterns for entry in self.path.glob(pattern)), None):
            raise UserError(
                f"--output_dir {self.path} holds an earlier run ({found.name}), which is never overwritten. "
                "Resume it with --resume_from_checkpoint auto, or choose another folder."
            )

    def check_creatable(self) -> None:
        """Raise UserError if the folder can't be created, as far as that is known without writing."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if path.exists())
        if not nearest.is_dir():
            raise UserError(
                f"--output_dir {self.path} can't be written to ({nearest} is a file). Choose another folder."
            )

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=self.path).close()
        except OSError as error:
            raise UserError(
                f"--output_dir {self.path} can't be written to ({error.strerror}). Choose another folder."
            ) from error

    def write_args(self, values: Mapping[str, Any]) -> None:
        with self._writing(ARGS):
            write_atomically(self.path / ARGS, json.dumps(values, indent=2) + "\n")

    def lock(self) -> IO[bytes]:
        """Lock the folder against other runs, until the returned file is closed or this process ends."""
        self._lock = None
        with self._writing(LOCK):
            file = (self.path / LOCK).open("wb")
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # other errors mean that the file system has no locks
                file.close()
                raise UserError(
                    f"--output_dir {self.path} is in use by a running job. Choose another folder. If that job's node "
                    f"has died, delete {self.path / LOCK}."
                ) from error
        self._lock = file
        return file

    def check_still_locked(self) -> None:
        """Raise UserError if this process has locked the folder, and its path now leads to another folder or to none.

        Call this before writing or deleting there: the files may now be another job's.
        """
        if self._lock is None or self._lock.closed:
            return
        try:
            is_ours = os.path.samestat(os.fstat(self._lock.fileno()), (self.path / LOCK).stat())
        except OSError as error:
            if error.errno not in _GONE:
                raise UserError(f"{self.path} can't be read ({error.strerror}). {write_advice(error)}") from error
            is_ours = False
        if not is_ours:
            raise UserError(
                f"--output_dir {self.path} or its {LOCK} was deleted, moved or replaced while this job ran, so the job "
                "ends and writes nothing more there. If the folder still exists somewhere, give it as --output_dir, "
                "with --resume_from_checkpoint auto."
            )

    def rewind(self, steps: int, evaluated: bool) -> None:
        """Truncate the logs after step `steps`, or after its evaluation. A resumed run writes the rest again."""
        for path in self._logs():
            with self._writing(path.name), path.open("r+b") as file:
                file.truncate(_bytes_up_to(file, steps, evaluated))

    def write_in_background(self, write: Callable[[], None]) -> None:
        """Call `write` on a thread, once the previous write has finished."""
        self.wait_for_write()
        self._background_write = in_background(write)

    def wait_for_write(self) -> None:
        """Wait for the background write. If it has failed, this and every later call raise its error."""
        if self._background_write:
            self._background_write.result()

    def flush(self) -> None:
        """Make sure that all that has been logged is on the disk."""
        self.wait_for_write()
        for path in self._logs():
            flush(path)

    def record_resume(self, checkpoint: Path, step: int, changes: Mapping[str, Any], branch: bool) -> None:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        line = {"step": step, "time": now, "checkpoint": str(checkpoint), "branch": branch, "changes": changes}
        self._append(RESUMES, [line])

    def branched_from(self) -> Path | None:
        """Return the checkpoint of another run from which this run started, if there is one."""
        with suppress(OSError, ValueError, KeyError), (self.path / RESUMES).open() as file:
            if (first := json.loads(file.readline()))["branch"]:
                return Path(first["checkpoint"])
        return None

    def rank_log(self, rank: int) -> Path:
        """Return a rank's log file. Each has its own, because shared file systems mix up appends from two nodes."""
        return self.path.absolute() / RANK_LOGS / f"rank-{rank}.log"

    def append_metrics(self, line: Mapping[str, float | None]) -> None:
        self._append(LOG, [line])

    def append_warning(self, step: int, topic: str, text: str) -> None:
        self._append(WARNINGS, [{"step": step, "topic": topic, "text": text}])

    def append_completions(self, lines: Iterable[bytes]) -> None:
        with self._writing(COMPLETIONS), (self.path / COMPLETIONS).open("ab") as file:
            file.writelines(lines)

    def append_eval_rows(self, step: int, rows: Sequence[RowResult]) -> None:
        self._append(EVAL_ROWS, ({"step": step, **row.line(with_texts=True)} for row in rows))

    @contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        self.check_still_locked()
        try:
            yield
        except OSError as error:
            raise UserError(f"{self.path / name} can't be written ({error.strerror}). {write_advice(error)}") from error

    def _logs(self) -> list[Path]:
        return [self.path / name for name in (LOG, COMPLETIONS, EVAL_ROWS, WARNINGS) if (self.path / name).exists()]

    def _append(self, name: str, lines: Iterable[Mapping[str, Any]]) -> None:
        # Escaped to ASCII, so that no reader takes a sampled U+2028 for the end of a line.
        with self._writing(name), (self.path / name).open("a", encoding="ascii") as file:
            file.writelines(as_json(line) + "\n" for line in lines)


def write_advice(error: OSError) -> str:
    """Return what to do about a failed write to a run's folder."""
    if error.errno in _GONE:
        return "Part of the run's folder was deleted or moved. Restore it, or start anew in another --output_dir."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        fix = "Free some disk space (--save_total_limit and --save_state_limit keep fewer checkpoints)"
    elif error.errno in (errno.EROFS, errno.EACCES, errno.EPERM):
        fix = "The folder is read-only. Make it writable, or copy it to another --output_dir"
    else:
        fix = "Check the file system"
    return f"{fix}, and resume with --resume_from_checkpoint auto."


def as_json(line: Mapping[str, Any]) -> str:
    """Encode a line as JSON, with null for NaN and infinity, which JSON lacks."""
    try:
        return json.dumps(line, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(line), parse_constant=lambda _: None))


def _bytes_up_to(log: IO[bytes], step: int, evaluated: bool) -> int:
    """Return the length of the log up to this step, or up to its evaluation, without a last line that is cut short.

    The lines are in the order of their steps, so bisection finds the place. completions.jsonl can have many gigabytes.
    """
    if not log.seek(0, os.SEEK_END):
        return 0
    with mmap.mmap(log.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = data.rfind(b"\n") + 1

        def is_later(offset: int) -> bool:
            """Return whether the first line that starts at or after `offset` is to be removed."""
            line = _LINE_START.search(data, offset, end)
            return not line or (int(line[1]), bool(line[2]) or log.name.endswith(EVAL_ROWS)) > (step, evaluated)

        inside_last_line = bisect_right(range(end), False, key=is_later)
        return data.find(b"\n", inside_last_line) + 1 if inside_last_line else 0
