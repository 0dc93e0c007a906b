"""Tells the user how a run is going: the progress bar, and the logs in its folder."""

import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm

from hybrid_grpo.config.output import OutputSettings
from hybrid_grpo.reporting.batch_metrics import batch_metrics
from hybrid_grpo.reporting.run_folder import RunFolder
from hybrid_grpo.runtime.memory import peak_bytes
from hybrid_grpo.runtime.records import Metrics, Sample
from hybrid_grpo.runtime.world import World

SHOWN = ("reward", "loss", "kl", "grad_norm", "completions/mean_length", "time/step")


class Reporter:
    """Every rank calls it; the main rank writes."""

    def __init__(
        self, world: World, folder: RunFolder, settings: OutputSettings, steps: int, args: Mapping[str, Any]
    ) -> None:
        self._world, self._folder, self._settings, self._steps, self._args = world, folder, settings, steps, args
        self._seconds: Metrics = defaultdict(float)  # this step's, by phase
        self._unlogged: dict[str, list[float]] = defaultdict(list)
        self._bar = tqdm(total=steps, desc="train", unit="step", disable=not world.is_main, dynamic_ncols=True)

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._world.device.type == "cuda":
            torch.cuda.synchronize()
        self._seconds[f"time/{phase}"] += time.perf_counter() - start

    def log(self, step: int, batch: Sequence[Sample], metrics: Metrics) -> None:
        peak = max(self._world.gather(peak_bytes(self._world.device)))
        seconds, self._seconds = self._seconds, defaultdict(float)
        if not self._world.is_main:
            return
        metrics = {**batch_metrics(batch), **metrics, **seconds, "time/step": sum(seconds.values())}
        if step == 1:  # not sooner, so that a run which never got going leaves its folder free for the next try
            self._folder.write_args(self._args)
        if self._settings.log_completions:
            self._folder.append_completions(step, batch)
        for name, value in metrics.items():
            self._unlogged[name].append(value)
        if "reward" in metrics:
            self._bar.set_postfix(reward=f"{metrics['reward']:.3f}", refresh=False)
        self._bar.update()
        if step in (1, self._steps) or step % self._settings.logging_steps == 0:
            means = {name: fmean(values) for name, values in self._unlogged.items()}
            self._unlogged.clear()
            latest = {"learning_rate": metrics["learning_rate"], "memory/peak_gib": peak / 2**30}
            self._folder.append_metrics({"step": step, **means, **latest})
            self.say("  ".join([f"step {step}", *(f"{name} {means[name]:.4g}" for name in SHOWN if name in means)]))

    def say(self, text: str) -> None:
        if self._world.is_main:
            self._bar.write(text, file=sys.stderr)

    def close(self) -> None:
        self._bar.close()
