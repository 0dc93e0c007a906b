"""Times GRPO steps of TRL and of this trainer on the same model, prompts, lengths and threads.

With --against, an older commit of this trainer runs too, and takes turns with this checkout step by step.
Each run has a process of its own. The status is 1 if a figure misses its target, or if TRL is needed and missing.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.speed_cases import CASES, GENERATIONS, Case, training_flops, write_model
from benchmarks.speed_sides import SIDES, Figures, run
from benchmarks.speed_turns import in_turns

# Dense bfloat16, by the first of these that is in the GPU's name.
PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}
SCALE = 10
SCALING_LIMITS = {"time_growth": 1.2 * SCALE, "training_peak_growth": 1.1}
RATIOS = {"step_ratio": "step_seconds", "train_ratio": "train_seconds", "memory_ratio": "peak_gib"}  # TRL's over ours
MAX_SLOWDOWN = 1.1  # a step of this checkout over a step of the commit of --against
SLOWDOWNS = {"ours_over_old": "step_seconds", "ours_over_old_wall": "wall_seconds", "ours_over_old_cpu": "cpu_seconds"}
COLUMNS = {
    "wall_seconds": "step wall s",
    "cpu_seconds": "step CPU s",
    "sample_seconds": "sample s",
    "reward_seconds": "reward s",
    "train_seconds": "train s",
    "tokens_per_second": "tokens/s",
    "computed_tokens": "computed",
    "peak_gib": "peak GiB",
    "training_peak_gib": "in training",
}


def measure(sides: dict[str, str | Path], case: Case, model: Path, args: argparse.Namespace) -> dict[str, Figures]:
    """Run the sides, which take turns step by step, and return the figures of each."""
    calls = [partial(run, side, case, model, args.steps, args.cpu_seconds) for side in sides.values()]
    tokens = case.groups * GENERATIONS * (case.prompt_tokens + case.completion_tokens)
    runs = zip(sides, in_turns(calls), strict=True)
    return {name: figures | {"tokens_per_second": tokens / figures["step_seconds"]} for name, figures in runs}


def compare(case: Case, model: Path, args: argparse.Namespace) -> dict[str, Any]:
    runs: dict[str, Figures] = {}
    for side in args.sides:  # TRL runs alone, because its peak memory is as large as the other two together
        runs |= measure({side: side} | ({"old": args.old} if side == "ours" and args.old else {}), case, model, args)
    figures = {name: runs["trl"][key] / runs["ours"][key] for name, key in RATIOS.items() if len(args.sides) == 2}
    if case.on_gpu and args.peak_tflops and (ours := runs.get("ours")):
        flops = training_flops(case, model, ours["computed_tokens"])
        figures["mfu"] = flops / ours["train_seconds"] / (args.peak_tflops * 1e12)
    missed = [name for name, least in case.targets.items() if figures.get(name, least) < least]
    if "old" in runs:
        figures |= {name: runs["ours"][key] / runs["old"][key] for name, key in SLOWDOWNS.items()}
        if figures["ours_over_old"] > MAX_SLOWDOWN:
            missed.append("ours_over_old")
    return {"case": str(case), "runs": runs, "figures": figures, "missed": missed}


def scale(case: Case, model: Path, args: argparse.Namespace) -> dict[str, Any]:
    cases = (replace(case, groups=case.groups * times) for times in (1, SCALE))
    small, large = (measure({"ours": "ours"}, each, model, args)["ours"] for each in cases)
    growth = {name: large[name] / small[name] for name in small}
    figures = {"time_growth": growth["step_seconds"], "training_peak_growth": growth["training_peak_gib"]}
    missed = [name for name, most in SCALING_LIMITS.items() if figures[name] > most]
    return {"case": str(case), "runs": {"ours": small, f"x{SCALE}": large}, "figures": figures, "missed": missed}


def table(result: dict[str, Any]) -> str:
    lines = [result["case"], " " * 5 + "".join(f"{title:>12}" for title in COLUMNS.values())]
    for name, figures in result["runs"].items():
        lines.append(f"{name:5}" + "".join(f"{figures[column]:12.2f}" for column in COLUMNS))
    marks = dict.fromkeys(result["missed"], " (MISSED)")
    lines.append("  ".join(f"{name} {value:.2f}{marks.get(name, '')}" for name, value in result["figures"].items()))
    return "\n".join(lines)


def export(commit: str, folder: Path) -> Path:
    """Write the files of a commit of this repository into `folder`, and return it."""
    command = ["git", "-C", Path(__file__).parents[1], "archive", "--end-of-options", commit]
    archive = subprocess.run(command, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"--against {commit}: git can't read that commit. In a shallow clone, run `git fetch --unshallow`.")
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    return folder


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, help="left out: the GPU's if there is one, else the CPU's")
    parser.add_argument("--sides", nargs="+", choices=SIDES, help="left out: both")
    parser.add_argument("--against", metavar="COMMIT", help="also time this git commit, as the side `old`")
    parser.add_argument("--steps", type=int, default=3, help="times are medians of this many steps, after the first")
    parser.add_argument("--threads", type=int, default=1, help="on a CPU, the runs also keep to this many cores")
    parser.add_argument("--cpu_seconds", action="store_true", help="phases and ratios in CPU time, for a busy machine")
    parser.add_argument("--peak_tflops", type=float, help="for MFU; left out: known for an A100, H100 or H200")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--tiny", action="store_true", help="try this script on a tiny model")
    args = parser.parse_args()
    args.gpu = torch.cuda.get_device_name() if torch.cuda.is_available() and not args.tiny else None
    usual = ["512+512"] if args.gpu else ["256+16", "32+16", "32+128", "scaling"]
    args.cases = args.cases or (["tiny"] if args.tiny else usual)
    if any(CASES[name].on_gpu != bool(args.gpu) for name in args.cases):
        parser.error("512+512 needs a GPU, and the other cases need CUDA_VISIBLE_DEVICES=-1")
    if min(args.threads, args.steps) < 1:
        parser.error("--threads and --steps must be at least 1")
    if args.against and args.sides and "ours" not in args.sides:
        parser.error("--against compares with this checkout, so add `ours` to --sides")
    args.peak_tflops = args.peak_tflops or known_peak_tflops(args.gpu)
    return args


def known_peak_tflops(gpu: str | None) -> int | None:
    """Return the peak TFLOPS of the GPU with this name. For an unknown GPU, print a notice and return None."""
    if not gpu:
        return None
    peak = next((tflops for name, tflops in PEAK_TFLOPS.items() if name in gpu), None)
    if not peak:
        print(f"MFU is not measured: give --peak_tflops for the {gpu}.", file=sys.stderr)
    return peak


def main() -> int:
    args = parse()
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(args.threads)))
    os.environ.update({"HF_HUB_DISABLE_TELEMETRY": "1"} | ({} if args.gpu else {"CUDA_VISIBLE_DEVICES": "-1"}))
    if not args.gpu:
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[-args.threads :])
    args.sides = list(dict.fromkeys(args.sides or SIDES))
    needed = ["trl", "datasets", *(["liger_kernel"] if args.gpu else [])] if "trl" in args.sides else []
    if missing := [name for name in needed if not find_spec(name)]:
        print(f"TRL is not measured: {missing[0]} is missing. Install the `benchmarks` extra.", file=sys.stderr)
        args.sides.remove("trl")
    results = []
    for name in args.cases:
        with TemporaryDirectory() as scratch:
            case, model = CASES[name], Path(scratch) / "model"
            args.old = args.against and export(args.against, Path(scratch) / "old")
            write_model(case, model)
            torch.cuda.empty_cache()
            results.append((scale if name == "scaling" else compare)(case, model, args))
        if args.json:
            report = {"device": args.gpu or "cpu", "threads": args.threads, "cpu_seconds": args.cpu_seconds}
            report |= {"steps": args.steps, "against": args.against, "results": results}
            args.json.write_text(json.dumps(report, indent=2) + "\n")
    print("\n\n".join(["", *map(table, results)]))
    return int(any(result["missed"] for result in results) or bool(missing and not args.tiny))


if __name__ == "__main__":
    sys.exit(main())
