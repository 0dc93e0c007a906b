"""The trackers that --report_to names. Only the main rank has any."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from hybrid_grpo.config.settings import OutputSettings
from hybrid_grpo.errors import UserError

type Lines = Sequence[Mapping[str, Any]]

TEXTS_IN_TENSORBOARD = 8  # it shows them on one page, and keeps them all in memory


class Tracker(Protocol):
    def log(self, step: int, metrics: Mapping[str, float]) -> None: ...

    def log_completions(self, step: int, lines: Lines) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    """Writes event files to runs/. A resumed run adds a file, and TensorBoard joins them."""

    def __init__(self, folder: Path, settings: OutputSettings, args: Mapping[str, Any], done: int) -> None:
        self._folder, self._done = folder / "runs", done

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def log_completions(self, step: int, lines: Lines) -> None:
        for number, line in enumerate(lines[:TEXTS_IN_TENSORBOARD]):
            text = "\n".join(f"{name}: {value}" for name, value in line.items())
            # Indented, or Markdown would take <think> for HTML and hide it.
            self._writer.add_text(f"completions/{number}", "    " + text.replace("\n", "\n    "), step)

    def close(self) -> None:
        if "_writer" in vars(self):
            self._writer.close()

    @cached_property
    def _writer(self) -> Any:
        from torch.utils.tensorboard import SummaryWriter

        # purge_step hides what a stopped run logged after the checkpoint that this one resumes from.
        return SummaryWriter(self._folder, purge_step=self._done + 1 if self._done else 0)


class WeightsAndBiases:
    """Logs to wandb. The run's id is saved in the output folder, so that a resumed run continues the same wandb run."""

    def __init__(self, folder: Path, settings: OutputSettings, args: Mapping[str, Any], done: int) -> None:
        import wandb

        self._id_file, self._table = folder / "wandb_run_id", wandb.Table
        earlier = self._id_file.read_text().strip() if self._id_file.is_file() else None
        try:
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "hybrid-grpo"),
                name=settings.run_name or os.environ.get("WANDB_NAME") or folder.absolute().name,
                dir=os.environ.get("WANDB_DIR", folder),
                id=earlier,
                resume="allow" if earlier else None,
                config=dict(args),
            )
        except wandb.Error as error:
            raise UserError(
                f"--report_to wandb did not start ({error}). Run `wandb login`, or set WANDB_MODE=offline."
            ) from error
        # Not wandb's own step, which drops a line whose step is not the highest so far, as after a resume.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if not self._id_file.exists():
            self._id_file.write_text(f"{self._run.id}\n")
        self._run.log({"step": step, **metrics})

    def log_completions(self, step: int, lines: Lines) -> None:
        table = self._table(columns=list(lines[0]), data=[list(line.values()) for line in lines])
        self._run.log({"step": step, "completions": table})

    def close(self) -> None:
        self._run.finish()


TRACKERS: dict[str, Callable[..., Tracker]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def check_installed(settings: OutputSettings) -> None:
    """Raise UserError if a tracker of --report_to is not installed."""
    for name in settings.trackers:
        if find_spec(name) is None:
            raise UserError(
                f"--report_to {name}, but it is not installed. Run `pip install {name}`, or report to none."
            )


def start_trackers(folder: Path, settings: OutputSettings, args: Mapping[str, Any], done: int) -> list[Tracker]:
    """Start the trackers of --report_to. `done` is the number of steps before a resume."""
    return [TRACKERS[name](folder, settings, args, done) for name in settings.trackers]
