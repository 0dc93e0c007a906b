"""Runs every GPU test and benchmark on one GPU, and writes what happened to a JSON file.

It needs no installation of this project. Without vLLM, the tests that need it are reported as skipped.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BENCHMARKS = ("loss_kernels", "rehearsal", "speed")  # scripts in this folder that take --json FILE and --tiny
NEEDED = (
    "torch",
    "triton",
    "transformers",
    "megatron-core",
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
PARTS = ("tests", *BENCHMARKS)


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def run_python(arguments: list[Any], seconds: float) -> dict[str, Any]:
    """Status None means that it ran out of time, and was killed with the processes that it started."""
    paths = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]))
    started, status = time.monotonic(), None
    environment = os.environ | {"PYTHONPATH": paths}
    with subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True) as process:
        try:
            status = process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            print(f"Out of time: {' '.join(map(str, arguments))}", file=sys.stderr)
        finally:
            if status is None:
                os.killpg(process.pid, signal.SIGKILL)
    return {"status": status, "seconds": round(time.monotonic() - started, 1)}


def run_tests(scratch: Path, seconds: float, on_gpu: bool) -> dict[str, Any]:
    outcomes = scratch / "tests.jsonl"
    workers = ["-n", str(TEST_WORKERS)] if on_gpu and find_spec("xdist") else []
    result = run_python(["-m", "pytest", "-m", "gpu", "-q", "--tb=short", f"--outcomes={outcomes}", *workers], seconds)
    lines = outcomes.read_text().splitlines() if outcomes.exists() else []
    return result | {"cases": [json.loads(line) for line in lines]}


def run_benchmark(name: str, scratch: Path, seconds: float, on_gpu: bool) -> dict[str, Any]:
    figures = scratch / f"{name}.json"
    result = run_python(
        [ROOT / "benchmarks" / f"{name}.py", "--json", figures, *([] if on_gpu else ["--tiny"])], seconds
    )
    return result | {"figures": json.loads(figures.read_text()) if figures.exists() else None}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu_check.json"), metavar="FILE", help="the report")
    parser.add_argument("--seconds", type=float, default=560, help="the time limit for each part")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--tiny", action="store_true", help="try this script with no GPU; it then never passes")
    args = parser.parse_args()
    versions = {package: installed_version(package) for package in (*NEEDED, "vllm")}
    if missing := [package for package in NEEDED if versions[package] is None]:
        parser.error(f"install these first: {' '.join(missing)}")

    import torch

    on_gpu = not args.tiny
    if on_gpu and not torch.cuda.is_available():
        parser.error("no CUDA device was found; pass --tiny to try the script without one")
    if not on_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    args.json.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory() as scratch:
        tests = run_tests(Path(scratch), args.seconds, on_gpu) if "tests" in args.only else None
        wanted = [name for name in BENCHMARKS if name in args.only]
        benchmarks = {name: run_benchmark(name, Path(scratch), args.seconds, on_gpu) for name in wanted}
    passed = on_gpu and all(part["status"] == 0 for part in benchmarks.values())
    if tests is not None:
        passed = passed and tests["status"] == 0 and any(case["outcome"] == "passed" for case in tests["cases"])
    device = torch.cuda.get_device_name() if on_gpu else None
    report = {"passed": passed, "device": device, "versions": versions, "tests": tests, "benchmarks": benchmarks}
    args.json.write_text(json.dumps(report, indent=2) + "\n")
    print(f"{'Passed' if passed else 'NOT passed'}; see {args.json}")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
