"""Calls transformers' callbacks between the steps of a run, and does what they ask for."""

import json
import math
import traceback
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.trainer_callback import (
    CallbackHandler,
    DefaultFlowCallback,
    TrainerCallback,
    TrainerControl,
    TrainerState,
)

from hybrid_grpo.algorithm.schedule import total_steps
from hybrid_grpo.checkpoint.folder import checkpoint_path, checkpoints_in
from hybrid_grpo.distributed import progress
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import CollectiveError, UserError, notify
from hybrid_grpo.job import Job
from hybrid_grpo.reporting.run_folder import LOG

if TYPE_CHECKING:  # these import Megatron
    from hybrid_grpo.buffer import RolloutBuffer
    from hybrid_grpo.checkpoint.save import Checkpointer
    from hybrid_grpo.evaluate import Evaluator
    from hybrid_grpo.reporting.logger import RunLogger

type Line = dict[str, Any]  # of logging.jsonl

REQUESTS = ("should_log", "should_evaluate", "should_save", "should_epoch_stop", "should_training_stop")
EVENTS_INSIDE_A_STEP = ("on_substep_end", "on_pre_optimizer_step", "on_optimizer_step")


class CallbackFailed(CollectiveError):
    """A callback raised on some rank. As a CollectiveError, it makes the run save before it ends."""


def callback_handler(callbacks: Sequence[Any]) -> CallbackHandler:
    """Return transformers' handler for these callbacks, without the one that schedules logs, saves and evaluations."""
    handler = CallbackHandler([DefaultFlowCallback], None, None, None, None)  # it warns if it starts without that one
    handler.remove_callback(DefaultFlowCallback)
    for callback in callbacks:
        add_callback(handler, callback)
    return handler


def add_callback(handler: CallbackHandler, callback: Any) -> None:
    cls = callback if isinstance(callback, type) else type(callback)
    if not issubclass(cls, TrainerCallback):
        raise UserError(f"callbacks has {callback!r:.60}. Give transformers.TrainerCallback objects or classes.")
    handler.add_callback(callback)


def notify_about_uncalled_events(handler: CallbackHandler) -> None:
    for cls in map(type, handler.callbacks):
        for event in EVENTS_INSIDE_A_STEP:
            if getattr(cls, event) is not getattr(TrainerCallback, event):
                notify(f"{cls.__name__}.{event} is never called: Megatron-Core runs the whole step. Use on_step_end.")


def as_logs(line: Line) -> dict[str, float]:
    """Return a line as transformers gives it to callbacks: without its step, and with NaN for null."""
    return {name: math.nan if value is None else value for name, value in line.items() if name != "step"}


def is_evaluation(line: Line) -> bool:
    return "eval_rows" in line


def _read_log(folder: Path) -> list[Line]:
    """Return the lines of a run's logging.jsonl, up to one that a crash has cut short."""
    lines = []
    with suppress(FileNotFoundError, ValueError), (folder / LOG).open("rb") as file:
        for line in file:
            lines.append(json.loads(line))
    return lines


@dataclass(frozen=True)
class BestModel:
    """How a script chooses its best checkpoint."""

    metric: str | None  # with its eval_ prefix
    greater_is_better: bool
    load_at_end: bool

    @classmethod
    def of(cls, args: Any) -> "BestModel":
        name = args.metric_for_best_model or ("reward" if args.load_best_model_at_end else None)
        metric = name and f"eval_{name.removeprefix('eval_')}"
        if metric == "eval_loss":
            raise UserError("Evaluation computes rewards and no loss. Give metric_for_best_model='eval_reward'.")
        return cls(metric, args.greater_is_better is not False, bool(args.load_best_model_at_end))

    def update(self, state: TrainerState, line: Line) -> None:
        """Record an evaluation in `state` if it is the best so far. As in transformers, step 0 doesn't count."""
        value, sign = line.get(self.metric or ""), 1 if self.greater_is_better else -1
        if (
            value is not None
            and line["step"]
            and (state.best_metric is None or sign * value > sign * state.best_metric)
        ):
            state.best_metric, state.best_global_step = value, line["step"]


class ScriptCallbacks:
    """The callbacks of one `train()`, which also keep the trainer's `state` up to date.

    Every rank calls its own callbacks with the same metrics. What a callback asks for on any rank, all ranks do.
    """

    def __init__(self, handler: CallbackHandler, args: Any, state: TrainerState) -> None:
        self._handler, self._args, self._state = handler, args, state
        self._control, self._best = TrainerControl(), BestModel.of(args)
        self._new_lines: list[Line] = []  # on the main rank
        self._evaluation: Line = {}  # the latest
        self.has_begun = self.is_calling = False

    def restore(self, job: Job, world: World) -> None:
        """Set the state to that of the job's start. All ranks call this together."""
        state, settings, start = self._state, job.settings, job.start
        self.start, self._world = start, world
        # The file may have lines after the checkpoint, which the run drops when it writes its first.
        history = world.gather(_read_log(job.folder.path) if world.is_main else [])[0]
        one_epoch = settings.batch.model_copy(update={"max_steps": None, "num_train_epochs": 1})
        self._epoch_steps = total_steps(one_epoch, world.size, len(job.prompts))
        self._announced_save = start.step
        state.max_steps, state.num_train_epochs = job.steps, math.ceil(job.steps / self._epoch_steps)
        state.logging_steps, state.save_steps = settings.output.logging_steps, settings.output.save_steps
        state.eval_steps = settings.eval_schedule.eval_steps or job.steps
        state.train_batch_size = settings.batch.per_device_train_batch_size
        state.best_metric = state.best_global_step = None
        state.log_history = [
            line for line in history if (line["step"], is_evaluation(line)) <= (start.step, start.evaluated)
        ]
        for line in state.log_history:
            self._best.update(state, line)
        self._folder = job.folder.path
        self._set_step(start.step)

    def begin(
        self, buffer: "RolloutBuffer", logger: "RunLogger", checkpointer: "Checkpointer", evaluator: "Evaluator"
    ) -> None:
        self._buffer, self._logger, self._checkpointer, self._evaluator = buffer, logger, checkpointer, evaluator
        self.restore(evaluator.job, evaluator.world)  # again: a damaged checkpoint may have moved the start
        checkpointer.keep = self._find_best_checkpoint() if self._best.load_at_end else None
        logger.listener = self._new_lines.append
        self.has_begun = True
        self._call("on_train_begin")

    def around(self, steps: range) -> Iterator[int]:
        """Yield each step between its events, until a callback stops the training."""
        self._report_new_lines()  # of an evaluation at the start
        for step in steps:
            if step == steps.start or (step - 1) % self._epoch_steps == 0:
                self._call("on_epoch_begin")
            self._call("on_step_begin")
            yield step  # the loop logs, saves and evaluates on its own schedule
            if any(self._world.gather(bool(self._handler.callbacks or self._best.metric))):
                self._checkpointer.wait_for_save()  # a callback may read this step's checkpoint, at any event
            self._set_step(step)
            self._call("on_step_end")
            self._serve_requests(step)
            if self._control.should_training_stop or step % self._epoch_steps == 0 or step == steps[-1]:
                self._call("on_epoch_end")
                self._serve_requests(step)
            if self._control.should_training_stop:
                self._buffer.wait_for_prefetch()
                self._checkpointer.save_now(last=True)
                self._logger.say(f"A callback ended the training after step {step} of {self._state.max_steps}.")
                return

    def finish(self) -> Path | None:
        """Set the state to that of the last saved step, however the run has ended, and return its checkpoint."""
        start = self.start
        newest = self._checkpointer.saved_step if self.has_begun else start.step  # any later one is damaged
        saved = {start.step: start.checkpoint.path} if start.checkpoint and start.checkpoint.path.is_dir() else {}
        saved |= {step: path for step, path in checkpoints_in(self._folder).items() if step <= newest}
        self._state.log_history += self._new_lines
        self._set_step(max(saved, default=0))
        self._find_best_checkpoint()
        return saved.get(self._state.global_step)

    def _set_step(self, step: int) -> None:
        self._state.global_step, self._state.epoch = step, step / self._epoch_steps

    def _serve_requests(self, step: int) -> None:
        """Log, evaluate and save as the callbacks ask, and tell them. A step that ends the training does all three."""
        control, evaluates = self._control, self._evaluator.job.validation is not None
        if control.should_log or control.should_training_stop:
            self._logger.flush(step)
        self._report_new_lines()
        if control.should_epoch_stop and not control.should_training_stop:
            raise CollectiveError("A callback set should_epoch_stop, which is not supported. Use should_training_stop.")
        if control.should_evaluate and not evaluates:
            raise CollectiveError("A callback set should_evaluate. For that, give eval_dataset and an eval_strategy.")
        was_evaluated = self._evaluation.get("step") == step
        if evaluates and not was_evaluated and (control.should_evaluate or control.should_training_stop):
            self._checkpointer.record_eval_reward(self._evaluator.run(step))
            self._report_new_lines()
        is_wanted_later = self._best.load_at_end and self._state.best_global_step == step
        wants_save = control.should_save or control.should_training_stop or is_wanted_later
        if wants_save and self._checkpointer.saved_step != step:
            self._checkpointer.save_now()
            if self._evaluation.get("step") == step:
                self._checkpointer.record_eval_reward(self._evaluation.get("eval_reward"))
        if self._announced_save != step == self._checkpointer.saved_step:
            self._announced_save, best = step, self._find_best_checkpoint()
            self._checkpointer.keep = best if self._best.load_at_end else None
            self._call("on_save")

    def _report_new_lines(self) -> None:
        lines = self._world.gather([*self._new_lines])[0]
        self._new_lines.clear()
        for line in lines:
            self._state.log_history.append(line)
            self._call("on_log", logs=as_logs(line))
            if is_evaluation(line):
                self._evaluation = line
                if self._best.metric and self._best.metric not in line:
                    raise CollectiveError(
                        f"metric_for_best_model is {self._best.metric}, which evaluation doesn't report. Use one of "
                        f"{', '.join(as_logs(line))}, and resume with train(resume_from_checkpoint=True)."
                    )
                self._call("on_evaluate", metrics=as_logs(line))
                self._best.update(self._state, line)  # afterwards: EarlyStoppingCallback compares with the earlier best

    def _find_best_checkpoint(self) -> Path | None:
        """Set `state.best_model_checkpoint` and return it. None if the best step has no checkpoint."""
        path = checkpoint_path(self._folder, self._state.best_global_step or 0)
        self._state.best_model_checkpoint = str(path) if path.is_dir() else None
        return path if path.is_dir() else None

    def _call(self, event: str, **arguments: Any) -> None:
        """Call the callbacks, and combine all ranks' requests. All ranks call this together."""
        control, error, report = self._control, None, None
        with progress.phase(event, self._state.global_step):
            self.is_calling = True
            try:
                control = getattr(self._handler, event)(self._args, self._state, control, **arguments)
            except Exception as raised:
                error, report = raised, f"A callback failed on rank {self._world.rank}:\n{traceback.format_exc()}"
            self.is_calling = False
            requests = {name for name in REQUESTS if getattr(control, name)}
            all_requests, reports = zip(*self._world.gather((requests, report)), strict=True)
        if any(reports):
            raise CallbackFailed(next(filter(None, reports)).rstrip()) from error
        for name in REQUESTS:
            setattr(self._control, name, any(name in each for each in all_requests))
