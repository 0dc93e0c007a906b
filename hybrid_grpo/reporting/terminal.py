"""What a run prints: a progress bar on a terminal, plain lines anywhere else, and nothing on stdout."""

import os
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout

from tqdm import tqdm

from hybrid_grpo.errors import ignoring_broken_pipe, printable

type Values = Mapping[str, float | None]

LABELS = {
    "reward": "reward",
    "loss": "loss",
    "kl": "kl",
    "grad_norm": "grad_norm",
    "completions/mean_length": "length",
    "time/step": "seconds",
}
ON_THE_BAR = ("reward", "kl", "completions/mean_length")
BAR = "step {n_fmt}/{total_fmt} {bar}{postfix}, {remaining} left"


class Progress:
    """The progress display. Create it as the first step begins, so that loading doesn't count towards the rate."""

    def __init__(self, done: int, steps: int) -> None:
        self._done, self._steps, self._start = done, steps, time.monotonic()
        # The mean rate since the start: steps that sample alternate with steps that don't.
        self._bar = tqdm(initial=done, total=steps, bar_format=BAR, smoothing=0, dynamic_ncols=True, disable=None)

    def step_done(self, metrics: Values) -> None:
        self._bar.set_postfix_str(", ".join(_format_metrics(metrics, ON_THE_BAR)), refresh=False)
        self._bar.update()

    def logged(self, step: int, line: Values) -> None:
        """Print a logged step as a plain line, unless the bar is shown."""
        if not self._bar.disable:
            return
        left = (time.monotonic() - self._start) / (step - self._done) * (self._steps - step)
        formatted = _format_metrics(line, tuple(LABELS))
        print_line("  ".join([f"step {step}/{self._steps}", *formatted, f"{tqdm.format_interval(left)} left"]))

    def close(self) -> None:
        self._bar.close()


def print_line(text: str) -> None:
    """Print a line to stderr as `errors.show` does, above the progress bar if there is one."""
    with ignoring_broken_pipe():
        tqdm.write(printable(text), file=sys.stderr)


def _format_metrics(metrics: Values, names: tuple[str, ...]) -> list[str]:
    values = {LABELS[name]: metrics[name] for name in names if name in metrics}
    return [f"{label} {'not finite' if value is None else f'{value:.4g}'}" for label, value in values.items()]


@contextmanager
def redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect stdout to stderr, for plugins, native libraries and child processes too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
