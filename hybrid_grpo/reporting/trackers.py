"""The trackers that --report_to names. Only the main rank has any."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Protocol

from hybrid_grpo.config.settings import OutputSettings
from hybrid_grpo.distributed import progress, stop
from hybrid_grpo.distributed.background import in_background
from hybrid_grpo.errors import NetworkError, UserError, first_line, may_pass, notify
from hybrid_grpo.reporting.run_folder import LOG

type Lines = Sequence[Mapping[str, Any]]

PROJECT = "hybrid-grpo"
MAX_TEXTS = 8  # completions of a step, for a tracker that shows them all on one page
STUCK_SECONDS = 60.0  # of one call
CLOSE_SECONDS, HURRIED_SECONDS = 600.0, 20.0  # to upload what is left, after the last save


class Tracker(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def log_completions(self, step: int, lines: Lines) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Writes event files to runs/. A resumed run adds a file, and TensorBoard joins them.

    SummaryWriter would not do: after one failed write, its thread prints a traceback and writes nothing more.
    """

    def __init__(self, folder: Path, settings: OutputSettings, args: Mapping[str, Any], done: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter
        from torch.utils.tensorboard import summary

        self._event, self._records, self._summary = Event, RecordWriter, summary
        self._folder = folder / "runs"
        self._file: Path | None = None
        # This event hides what a stopped run logged after the checkpoint that this one resumes from.
        self._start = [{"step": done + 1 if done else 0, "session_log": SessionLog(status=SessionLog.START)}]

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._write(step, [self._summary.scalar(name, value) for name, value in metrics.items()])

    def log_completions(self, step: int, lines: Lines) -> None:
        # Indented, or Markdown would take <think> for HTML and hide it.
        texts = ["    " + text.replace("\n", "\n    ") for text in _as_texts(lines)]
        self._write(step, [self._summary.text(f"completions/{number}", text) for number, text in enumerate(texts)])

    def close(self) -> None:
        """Do nothing, since no file stays open."""

    def _write(self, step: int, summaries: Sequence[Any]) -> None:
        events = [*self._start, *({"step": step, "summary": summary} for summary in summaries)]
        path, self._file = self._file, None  # a failed write may leave half a record, so a new file follows it
        if path is None or not path.exists():
            self._folder.mkdir(exist_ok=True)
            path = self._folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"
            events.insert(0, {"file_version": "brain.Event:2"})
        with path.open("ab") as file:
            for event in events:
                self._records(file).write(self._event(wall_time=time.time(), **event).SerializeToString())
        self._file, self._start = path, []


class WeightsAndBiases:
    """Logs to wandb. The run's id is saved in the output folder, so that a resumed run continues the same wandb run."""

    def __init__(self, folder: Path, settings: OutputSettings, args: Mapping[str, Any], done: int) -> None:
        import wandb

        self._id_file, self._wandb = folder / "wandb_run_id", wandb
        earlier = _read_id(self._id_file)
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", PROJECT),
                name=settings.run_name or os.environ.get("WANDB_NAME") or folder.absolute().name,
                dir=os.environ.get("WANDB_DIR", folder),
                id=earlier,
                resume="allow" if earlier else None,
                config=dict(args),
            )
        except wandb.Error as error:
            problem = f"--report_to wandb did not start ({first_line(error)})."
            # wandb retries only what may pass, until its timeout. A refused key is a CommError too.
            if isinstance(error, wandb.errors.CommError) and "timed out" in str(error).lower():
                raise NetworkError(f"{problem} Check the network, or set WANDB_MODE=offline.") from error
            raise UserError(f"{problem} Run `wandb login`, or set WANDB_MODE=offline.") from error
        # Not wandb's own step, which drops a line whose step is not the highest so far, as after a resume.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        _keep_id(self._id_file, self._run.id)
        self._run.log({"step": step, **metrics})

    def log_completions(self, step: int, lines: Lines) -> None:
        self._run.log({"step": step, "completions": self._wandb.Table(**_as_table(lines))})

    def close(self) -> None:
        try:
            self._run.finish()
        except Exception:
            self._wandb.teardown()  # or it would fail again at exit, with a traceback
            raise


class SwanLab:
    """Logs to SwanLab, and keeps the run's id as `WeightsAndBiases` does."""

    def __init__(self, folder: Path, settings: OutputSettings, args: Mapping[str, Any], done: int) -> None:
        import swanlab

        self._id_file, self._text = folder / "swanlab_run_id", swanlab.Text
        earlier = _read_id(self._id_file)
        self._run = swanlab.init(
            project=os.environ.get("SWANLAB_PROJ_NAME") or os.environ.get("SWANLAB_PROJECT", PROJECT),
            name=settings.run_name or os.environ.get("SWANLAB_EXP_NAME") or folder.absolute().name,
            log_dir=os.environ.get("SWANLAB_LOGDIR") or os.environ.get("SWANLAB_LOG_DIR", str(folder / "swanlog")),
            id=earlier,
            resume="allow" if earlier else None,
            config=dict(args),
        )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        _keep_id(self._id_file, self._run.id)
        self._run.log(metrics, step=step)

    def log_completions(self, step: int, lines: Lines) -> None:
        self._run.log({"completions/text": [self._text(text) for text in _as_texts(lines)]}, step=step)

    def close(self) -> None:
        self._run.finish()


class Trackio:
    """Logs to Trackio, which finds a resumed run by its name."""

    def __init__(self, folder: Path, settings: OutputSettings, args: Mapping[str, Any], done: int) -> None:
        import trackio

        self._table = trackio.Table
        self._run = trackio.init(
            project=os.environ.get("TRACKIO_PROJECT", PROJECT),
            name=settings.run_name or folder.absolute().name,
            resume="allow" if done and (folder / LOG).exists() else "never",  # a branch is a new run
            config=dict(args),
        )

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log(dict(metrics), step=step)

    def log_completions(self, step: int, lines: Lines) -> None:
        self._run.log({"completions": self._table(**_as_table(lines))}, step=step)

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, Callable[..., Tracker]] = {
    "tensorboard": TensorBoard,
    "wandb": WeightsAndBiases,
    "swanlab": SwanLab,
    "trackio": Trackio,
}


def _read_id(path: Path) -> str | None:
    return path.read_text().strip() if path.is_file() else None


def _keep_id(path: Path, run_id: str) -> None:
    """Save a tracker's id for the run. Called with the first result, so a run that fails at start-up leaves none."""
    if not path.exists():
        path.write_text(f"{run_id}\n")


def _as_texts(lines: Lines) -> list[str]:
    return ["\n".join(f"{name}: {value}" for name, value in line.items()) for line in lines[:MAX_TEXTS]]


def _as_table(lines: Lines) -> dict[str, Any]:
    return {"columns": list(lines[0]), "data": [list(line.values()) for line in lines]}


def check_installed(settings: OutputSettings) -> None:
    """Give a notice for each tracker of --report_to that is not installed."""
    for name in settings.trackers:
        if find_spec(name) is None:
            notify(f"--report_to {name} has no effect until you run `pip install {name}`. {LOG} has every metric.")


class _TrackerThread:
    """Makes all of one tracker's calls on a daemon thread. Off the main thread, no tracker can take over a signal."""

    def __init__(self, name: str, start: Callable[[], Tracker]) -> None:
        self.name = name
        self.problem: str | None = None  # the first
        self._calls: SimpleQueue[Callable[[Tracker], None] | None] = SimpleQueue()
        self._busy_since = math.inf
        try:
            tracker = in_background(start).result()
        except UserError:
            raise
        except Exception as error:  # the trackers share no base class
            message = f"--report_to {name} did not start ({first_line(error)}). Check its login and its settings."
            raise (NetworkError if may_pass(error) else UserError)(message) from error
        self.ended = in_background(lambda: self._serve(tracker))

    def submit(self, call: Callable[[Tracker], None]) -> None:
        """Queue a call, or drop it if the tracker is stuck, so that the queue can't fill the memory."""
        if time.monotonic() - self._busy_since > STUCK_SECONDS:
            self.report(f"has not answered for {STUCK_SECONDS:g} seconds")
        else:
            self._calls.put(call)

    def close(self) -> None:
        self._calls.put(lambda tracker: tracker.close())
        self._calls.put(None)

    def report(self, problem: str) -> None:
        self.problem = self.problem or problem

    def _serve(self, tracker: Tracker) -> None:
        while call := self._calls.get():
            self._busy_since = time.monotonic()
            try:
                call(tracker)
            except Exception as error:
                self.report(f"failed ({first_line(error)})")
            self._busy_since = math.inf


class Trackers:
    """The installed trackers of --report_to. After the start, none can raise an error or delay a step or a save."""

    def __init__(self, folder: Path, settings: OutputSettings, args: Mapping[str, Any], done: int) -> None:
        """Start the trackers, or raise UserError. `done` is the number of steps before a resume."""
        self._threads: list[_TrackerThread] = []
        self._warned: set[str] = set()
        try:
            for name in filter(find_spec, settings.trackers):
                self._threads.append(_TrackerThread(name, partial(TRACKERS[name], folder, settings, args, done)))
        except UserError:
            self.close(in_a_hurry=True)
            raise

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for thread in self._threads:
            thread.submit(lambda tracker: tracker.log(step, metrics))

    def log_completions(self, step: int, lines: Lines) -> None:
        for thread in self._threads:
            thread.submit(lambda tracker: tracker.log_completions(step, lines))

    def take_warnings(self) -> list[str]:
        """Return a warning for each tracker that has had its first problem since the last call."""
        failed = [thread for thread in self._threads if thread.problem and thread.name not in self._warned]
        self._warned |= {thread.name for thread in failed}
        return [f"Warning: {each.name} {each.problem}, so it may lack some steps. {LOG} has all." for each in failed]

    def close(self, in_a_hurry: bool) -> None:
        """Let the trackers finish, for a limited time. A stop signal shortens the wait as `in_a_hurry` does."""
        for thread in self._threads:
            thread.close()
        start = time.monotonic()
        while wait([thread.ended for thread in self._threads], timeout=0.2).not_done:
            progress.advance()
            if time.monotonic() - start > (HURRIED_SECONDS if in_a_hurry or stop.signalled() else CLOSE_SECONDS):
                break
        for thread in self._threads:
            if not thread.ended.done():
                thread.report("did not finish in time")
