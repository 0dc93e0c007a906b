"""One stopwatch for both trainers. A step lasts from the end of one to the end of the next, so nothing escapes it."""

import re
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean

import torch


class Meter:
    """Training is all that is neither sampling nor scoring. On a CPU, memory is the process's resident set."""

    def __init__(self, on_gpu: bool, cpu_seconds: bool) -> None:
        self._on_gpu, self._clock = on_gpu, time.process_time if cpu_seconds else time.perf_counter
        self._steps: list[dict[str, float]] = []
        self._seconds: dict[str, float] = defaultdict(float)
        self._started = self._now()
        self._peak = self._training_peak = 0.0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self._now()
        yield
        self._seconds[name] += self._now() - start
        self._take_peak()

    def end_step(self) -> None:
        now, others = self._now(), self._seconds
        step = now - self._started
        self._steps.append({"step": step, "train": step - sum(others.values()), **others})
        self._training_peak = max(self._training_peak, self._take_peak())
        self._seconds, self._started = defaultdict(float), now

    def result(self) -> dict[str, float]:
        """The first step is left out of the times: it makes Adam's state and compiles kernels."""
        seconds = {f"{name}_seconds": fmean(step[name] for step in self._steps[1:]) for name in self._steps[-1]}
        return seconds | {"peak_gib": self._peak, "training_peak_gib": self._training_peak}

    def _now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return self._clock()

    def _take_peak(self) -> float:
        """GiB, since the last call."""
        if self._on_gpu:
            peak = torch.cuda.max_memory_allocated() / 2**30
            torch.cuda.reset_peak_memory_stats()
        else:
            peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 2**20
            Path("/proc/self/clear_refs").write_text("5")  # Linux's code for a new high-water mark
        self._peak = max(self._peak, peak)
        return peak
