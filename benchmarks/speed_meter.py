"""One stopwatch for all trainers. A step lasts from the end of one to the end of the next, so nothing escapes it."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

import torch


class Meter:
    """Training is all that is neither sampling nor scoring. On a CPU, memory is the process's resident set.

    `pause` is called between steps. No clock counts it, since even a waiting rank's threads use some CPU time.
    """

    def __init__(self, on_gpu: bool, cpu_seconds: bool, pause: Callable[[], object]) -> None:
        self._on_gpu, self._clock = on_gpu, time.process_time if cpu_seconds else time.perf_counter
        self._cpu_seconds, self._pause = cpu_seconds, pause
        self._steps: list[dict[str, float]] = []
        self._seconds: dict[str, float] = defaultdict(float)
        self._wall_start, self._cpu_start = time.perf_counter(), time.process_time()
        self._peak = self._training_peak = 0.0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = self._now(self._clock)
        yield
        self._seconds[name] += self._now(self._clock) - start
        self._take_peak()

    def end_step(self) -> None:
        wall = self._now(time.perf_counter) - self._wall_start
        cpu, others = time.process_time() - self._cpu_start, self._seconds
        step = cpu if self._cpu_seconds else wall
        self._steps.append({"step": step, "wall": wall, "cpu": cpu, "train": step - sum(others.values()), **others})
        self._training_peak = max(self._training_peak, self._take_peak())
        self._pause()
        self._seconds = defaultdict(float)
        self._wall_start, self._cpu_start = time.perf_counter(), time.process_time()

    def result(self) -> dict[str, float]:
        """Return the median times and the peak memory. The first step is not timed: it makes Adam's state."""
        seconds = {f"{name}_seconds": median(step[name] for step in self._steps[1:]) for name in self._steps[-1]}
        return seconds | {"peak_gib": self._peak, "training_peak_gib": self._training_peak}

    def _now(self, clock: Callable[[], float]) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return clock()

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
