"""Runs the main job, the benchmarks and the GPU's tests on one GPU, and writes what happens to a JSON file.

The most valuable parts come first, and the file is kept up to date, so a run that is cut short keeps what it had.
It needs no network and no installation of this project.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
# In the order in which they run, with their seconds. The first leaves the second time for its main figures within ten
# minutes. All but the tests are scripts in this folder that take --json FILE and --tiny.
PARTS = {"main_job": 450, "loss_kernels": 560, "lora_rank": 300, "tests": 560, "rehearsal": 560, "speed": 560}
NEEDED = (
    "torch",
    "triton",
    "transformers",
    "megatron-core",
    "fla-core",
    "charset-normalizer",
    "pydantic",
    "peft",
    "psutil",
    "pyyaml",
    "tqdm",
    "pytest",
    "pytest-timeout",
    "hypothesis",
)
TEST_WORKERS = 4  # with pytest-xdist; the tests spend most of their time importing
POLL_SECONDS = 1


@dataclass(frozen=True)
class Goal:
    """A speed that the project aims at. Its value is the worst of those that `read` finds in a part's figures."""

    name: str
    part: str
    read: Callable[[Any], list[float | None]]
    target: float
    is_upper_limit: bool = False

    def judge(self, figures: Any, on_gpu: bool) -> dict[str, Any]:
        """`met` is None if a value is missing, or was not measured on a GPU."""
        values, value, met = self.read(figures) if figures else [], None, None
        if values and None not in values:
            value = (max if self.is_upper_limit else min)(filter(None, values))
            if on_gpu:
                met = value <= self.target if self.is_upper_limit else value >= self.target
        target = f"at {'most' if self.is_upper_limit else 'least'} {self.target:.2f}"
        return {"goal": self.name, "target": target, "value": value, "met": met}


def head_ratios(figures: Any) -> list[float | None]:
    """Return the forward and backward time of a 72B model's head at TP 4, or of the tiny head, over its GEMMs."""
    rows = {(row["part"], row.get("shape"), row.get("mode")): row for row in figures["results"]}
    shape = "tiny" if figures["device"] == "cpu" else "H8192/TP4"
    return [rows.get(("ours", shape, mode), {}).get("over_gemms") for mode in ("trainable", "frozen")]


GOALS = (
    Goal("MFU of one rank of 72B LoRA", "lora_rank", lambda figures: [figures["mfu"]], 0.50),
    Goal(
        "TRL's training phase with Liger, over ours",
        "speed",
        lambda figures: [result["figures"].get("train_ratio") for result in figures["results"]],
        2.0,
    ),
    Goal("the head's time over its bare GEMMs", "loss_kernels", head_ratios, 1.10, is_upper_limit=True),
)


def goal_line(goal: dict[str, Any]) -> str:
    verdict = {True: "met", False: "MISSED", None: "not measured on a GPU"}[goal["met"]]
    value = "-" if goal["value"] is None else f"{goal['value']:.3f}"
    return f"{goal['goal']:44}{value:>8}  target {goal['target']:14} {verdict}"


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


class Report:
    """The JSON file. A part that has started has an entry, and gets its `status` when it ends."""

    def __init__(self, path: Path, device: str | None, versions: dict[str, str | None]) -> None:
        self._path, self._written = path, ""
        self._content: dict[str, Any] = {"passed": False, "finished": False, "device": device, "versions": versions}
        self._content |= {"tests": None, "benchmarks": {}}
        path.parent.mkdir(parents=True, exist_ok=True)
        self._write()

    def update(self, part: str, result: dict[str, Any]) -> None:
        (self._content if part == "tests" else self._content["benchmarks"])[part] = result
        self._write()

    def goals(self) -> list[dict[str, Any]]:
        parts, on_gpu = self._content["benchmarks"], self._content["device"] is not None
        return [goal.judge(parts.get(goal.part, {}).get("figures"), on_gpu) for goal in GOALS]

    def finish(self, passed: bool) -> None:
        self._content |= {"passed": passed, "finished": True}
        self._write()

    def _write(self) -> None:
        if (text := json.dumps(self._content | {"goals": self.goals()}, indent=2) + "\n") != self._written:
            draft = self._path.with_name(self._path.name + ".part")
            draft.write_text(text)
            draft.replace(self._path)
            self._written = text


def run_python(arguments: list[Any], seconds: float, poll: Callable[[], None]) -> dict[str, Any]:
    """Calls `poll` while it runs. Status None means that it ran out of time, and was killed with its processes."""
    paths = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]))
    started, status = time.monotonic(), None
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            while status is None and time.monotonic() - started < seconds:
                poll()
                with suppress(subprocess.TimeoutExpired):
                    status = process.wait(POLL_SECONDS)
        finally:
            if status is None:
                os.killpg(process.pid, signal.SIGKILL)
    if status is None:
        print(f"Out of time: {' '.join(map(str, arguments))}", file=sys.stderr)
    return {"status": status, "seconds": round(time.monotonic() - started, 1)}


def run_part(part: str, scratch: Path, seconds: float, on_gpu: bool, report: Report) -> bool:
    """Runs it, copies its results into the report as they come, and returns whether it passed."""
    file, found = scratch / part, dict[str, Any]({"cases": []} if part == "tests" else {"figures": None})

    def collect() -> None:
        with suppress(FileNotFoundError, json.JSONDecodeError):  # not written yet, or being written
            text = file.read_text()
            if part == "tests":
                found["cases"] = [json.loads(line) for line in text.split("\n")[:-1]]
            else:
                found["figures"] = json.loads(text)
        report.update(part, found)

    if part == "tests":
        workers = ["-n", str(TEST_WORKERS)] if on_gpu and find_spec("xdist") else []
        arguments = ["-m", "pytest", "-m", "gpu", "-q", "--tb=short", f"--outcomes={file}", *workers]
    else:
        arguments = [ROOT / "benchmarks" / f"{part}.py", "--json", file, *([] if on_gpu else ["--tiny"])]
    try:
        found |= run_python(arguments, seconds, collect)
    finally:
        collect()
    return found["status"] == 0 and (part != "tests" or any(case["outcome"] == "passed" for case in found["cases"]))


def gpu_name() -> str | None:
    """Asks in a process of its own, so that this one holds no memory on the GPU."""
    code = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    return subprocess.run([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True).stdout.strip() or None


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu_check.json"), metavar="FILE", help="the report")
    limits = ", ".join(f"{part} {seconds}" for part, seconds in PARTS.items())
    parser.add_argument("--seconds", type=float, help=f"the time limit for each part; left out: {limits}")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), help="the parts to run")
    parser.add_argument("--tiny", action="store_true", help="try this script with no GPU; it then never passes")
    args = parser.parse_args()
    versions = {package: installed_version(package) for package in (*NEEDED, "vllm")}
    if missing := [package for package in NEEDED if versions[package] is None]:
        parser.error(f"install these first: {' '.join(missing)}")
    on_gpu, device = not args.tiny, None
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    elif not (device := gpu_name()):
        parser.error("no CUDA device was found; pass --tiny to try the script without one")

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the running part is ended too
    report = Report(args.json, device, versions)
    with TemporaryDirectory() as scratch:
        results = [
            run_part(part, Path(scratch), seconds if args.seconds is None else args.seconds, on_gpu, report)
            for part, seconds in PARTS.items()
            if part in args.only
        ]
    report.finish(passed := on_gpu and all(results))
    print("\n".join(map(goal_line, report.goals())))
    print(f"{'Passed' if passed else 'NOT passed'}; see {args.json}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
