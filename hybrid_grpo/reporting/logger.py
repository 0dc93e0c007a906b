"""Tells the user how a run is going: the progress bar, the logs in its folder, and the trackers."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache, cached_property, partial
from typing import IO, Any

import torch

from hybrid_grpo.algorithm.advantages import drop_none
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.config.settings import HealthSettings
from hybrid_grpo.distributed import progress
from hybrid_grpo.distributed.memory import peak_bytes
from hybrid_grpo.distributed.watchdog import watched
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError
from hybrid_grpo.records import Metrics, Sample
from hybrid_grpo.reporting.completions import tracker_rows, write_completions
from hybrid_grpo.reporting.health import HealthChecks
from hybrid_grpo.reporting.library_logs import redirect_library_logs
from hybrid_grpo.reporting.metrics import (
    RowResult,
    by_dataset,
    data_source_metrics,
    flatten_by_dataset,
    format_headline,
    mean_by_name,
    mean_over_rows,
)
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.reporting.terminal import Progress, Values, print_line
from hybrid_grpo.reporting.trackers import Lines, Trackers

NOT_AVERAGED = ("learning_rate", "epoch", "chord/mu", "memory/peak_gib")


class RunLogger:
    """Logs metrics, completions and warnings. All ranks build it before any weights load, and the main rank writes."""

    def __init__(
        self, world: World, folder: RunFolder, settings: ResolvedSettings, done: int, claim_folder: Callable[[], None]
    ) -> None:
        """`done` is the number of steps before a resume."""
        self._world, self.folder, self._settings = world, folder, settings.output
        self._steps, self._args = settings.batch.max_steps, settings.flat()
        self.listener: Callable[[dict[str, Any]], None] | None = None  # gets each line of logging.jsonl
        self._lock: IO[bytes] | None = None
        self._seconds: Metrics = defaultdict(float)  # this step's, by phase
        self._unlogged: list[Values] = []
        self._health_checks = HealthChecks(settings)
        self._warnings: list[tuple[str, str]] = []  # this step's topics and texts
        self._trackers: Trackers | None = None
        self._background_world = world.for_another_thread() if self._settings.log_completions else None
        with world.sync_errors():
            if world.is_main:
                self._lock = folder.lock()
        self.start_over(done, claim_folder)

    def start_over(self, done: int, claim_folder: Callable[[], None]) -> None:
        """Start the trackers for a run that continues after `done` steps. All ranks call this, before any step."""
        self._done, self._step = done, done + 1  # the second is the step in progress
        # Called with the first result, so that a run which fails at start-up leaves its folder unchanged.
        self._claim_folder = cache(claim_folder)
        with self._world.sync_errors():
            if self._world.is_main:
                self._close_trackers()
                self._trackers = Trackers(self.folder.path, self._settings, self._args, done)

    def state(self) -> dict[str, Any]:
        return {"unlogged": self._unlogged, "symptoms": self._health_checks.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._unlogged = list(state["unlogged"])
        self._health_checks.restore(state.get("symptoms", {}))

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the block's duration to this step's time/<phase> metric, and tell the watchdog about the phase."""
        if self._world.is_main:
            _ = self._progress  # it starts with the first phase
        start = time.perf_counter()
        with progress.phase(phase, self._step):
            yield
            if self._world.device.type == "cuda":
                torch.cuda.synchronize()
        self._seconds[f"time/{phase}"] += time.perf_counter() - start

    def log(self, step: int, batch: Sequence[Sample], metrics: Metrics) -> None:
        """Record a step's metrics. Every --logging_steps, write their means. All ranks call this together."""
        with progress.phase("log", step):
            peak = max(self._world.gather(peak_bytes(self._world.device)))
            # Phases stay in the record, so that one which a step skips counts as 0 in the mean.
            seconds, self._seconds = self._seconds, defaultdict(float, dict.fromkeys(self._seconds, 0.0))
            self._step = step + 1
            if self._world.is_main:
                self._claim_folder()
            rows = self._log_completions(step, batch)
            if self._world.is_main:
                totals = {"time/step": sum(seconds.values()), "memory/peak_gib": peak / 2**30}
                self._log(step, rows, metrics | seconds | totals)

    @contextmanager
    def finishing_writes(self) -> Iterator[None]:
        """Wait for completions.jsonl after the block, however that ends. The process groups must still exist then."""
        try:
            yield
        except BaseException:
            with suppress(Exception):  # the block's error is the one to report
                self.folder.wait_for_write()
            raise
        self.folder.wait_for_write()

    def flush(self, step: int) -> None:
        """Write the steps that no line of logging.jsonl covers yet. One rank may call this alone."""
        if self._world.is_main and self._unlogged:
            self._log_steps(step, ())

    def warn(self, text: str, topic: str = "reward") -> None:
        """Print a warning now, and write it to the run's folder with the step's metrics."""
        if self._world.is_main:
            self._warnings.append((topic, text))
            print_line(text)

    def log_evaluation(self, step: int, rows: Sequence[RowResult], others: Metrics) -> None:
        """Write an evaluation as its own log line, in which every key but the step starts with eval_."""
        if not self._world.is_main:
            return
        self._claim_folder()
        datasets = by_dataset(rows)
        metrics = others | mean_over_rows(rows) | flatten_by_dataset(datasets) | data_source_metrics(rows)
        self._write(step, {f"eval_{name}": value for name, value in metrics.items()})
        if self._settings.log_completions:
            self.folder.append_eval_rows(step, rows)
        for name, own in datasets.items():
            self.say(f"step {step}  eval {name}  {format_headline(own)}")

    def say(self, text: str) -> None:
        """Print a line on the main rank."""
        if self._world.is_main:
            print_line(text)

    def close(self) -> None:
        if "_progress" in vars(self):  # a run that failed while loading shows none
            self._progress.close()
        self._close_trackers()
        if self._step > self._done + 1:  # so the folder is this run's
            with suppress(UserError):  # the run may be ending because its folder can't be written
                self._write_warnings(self._step - 1)
        if self._lock:
            self._lock.close()

    def _close_trackers(self) -> None:
        if self._trackers:
            self._trackers.close(in_a_hurry=self._step <= self._steps)
            self._warn_about_trackers()
            self._trackers = None

    def _warn_about_trackers(self) -> None:
        for text in self._trackers.take_warnings() if self._trackers else ():
            self.warn(text, "tracker")

    @cached_property
    def _progress(self) -> Progress:
        return Progress(self._done, self._steps)

    def _log_completions(self, step: int, batch: Sequence[Sample]) -> Lines:
        """Start writing the completions, and return the rows for the trackers, on the main rank."""
        if self._background_world is None:
            return []
        self.folder.write_in_background(partial(write_completions, self._background_world, self.folder, step, batch))
        return tracker_rows(self._world, batch) if self._settings.trackers and self._is_logged(step) else []

    def _is_logged(self, step: int) -> bool:
        return step in (1, self._steps) or step % self._settings.logging_steps == 0

    def _log(self, step: int, rows: Lines, metrics: Metrics) -> None:
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._unlogged.append(values)
        self._progress.step_done(values)
        if self._is_logged(step):
            self._log_steps(step, rows)
        if _was_skipped(values):
            found = f"the loss is {metrics['loss']:.4g} and the gradient's norm is {metrics['grad_norm']:.4g}"
            self.warn(f"Warning: at step {step} {found}, so its update was skipped.", "not_finite")
        for topic, text in self._health_checks.check(values).items():
            self.warn(text, topic)
        self._warn_about_trackers()
        self._write_warnings(step)

    def _write_warnings(self, step: int) -> None:
        while self._warnings:
            self.folder.append_warning(step, *self._warnings.pop(0))

    def _log_steps(self, step: int, rows: Lines) -> None:
        last = self._unlogged[-1]
        line = {**last, **mean_by_name(self._unlogged), **{name: last[name] for name in NOT_AVERAGED if name in last}}
        if len(norms := drop_none(values.get("grad_norm") for values in self._unlogged)) > 1:
            line["grad_norm_max"] = max(norms)  # the mean would hide a spike
        if skipped := sum(map(_was_skipped, self._unlogged)):
            line["skipped_steps"] = skipped
        self._unlogged.clear()
        self._write(step, line)
        if self._trackers and rows:
            self._trackers.log_completions(step, rows)
        self._progress.logged(step, line)

    def _write(self, step: int, metrics: Values) -> None:
        self.folder.append_metrics({"step": step, **metrics})
        if self._trackers:
            self._trackers.log(step, {name: value for name, value in metrics.items() if value is not None})
        if self.listener:
            self.listener({"step": step, **metrics})


def _was_skipped(step: Values) -> bool:
    return None in (step.get("loss", 0), step.get("grad_norm", 0))


@contextmanager
def monitor(world: World, folder: RunFolder, settings: HealthSettings) -> Iterator[None]:
    """Run the watchdog, and redirect the libraries' logs to this rank's file. All ranks enter together."""
    log = folder.rank_log(world.rank)
    with watched(world, settings.watchdog_minutes, log), redirect_library_logs(log):
        yield
