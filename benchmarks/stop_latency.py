"""Seconds from a SIGTERM during sampling or scoring until the checkpoint's save begins.

    python benchmarks/stop_latency.py [--ranks 2]

The model is small and random. In step 2, sampling would take 2,000 tokens a completion, or the reward would never
return. The save has begun when its temporary folder appears. Exits with 1 if that takes over 5 seconds.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from hybrid_grpo.models.tiny import write_tiny_model

LIMIT = 5.0
PLUGIN = """
import os, pathlib, time
def spread(completion_ids, trainer_state):
    if trainer_state.global_step == 1:
        pathlib.Path(os.environ["SCORING"]).touch()
        time.sleep(3600)
    return [sum(ids) % 11 for ids in completion_ids]
"""


def wait_until(condition: Callable[[], object], process: subprocess.Popen[bytes], log: Path) -> None:
    while not condition():
        if process.poll() is not None:
            sys.exit(log.read_text())
        time.sleep(0.01)


def measure(folder: Path, phase: str, ranks: int) -> tuple[float, float]:
    """Return the seconds from the signal to the start of the save, and to the exit."""
    run, scoring, log = folder / phase, folder / f"{phase}.scoring", folder / "train.log"
    flags = {
        "model": folder / "model",
        "dataset": folder / "rows.jsonl",
        "external_plugins": folder / "reward.py",
        "reward_funcs": "spread",
        "use_vllm": True,
        "tensor_model_parallel_size": ranks,
        "vllm_tensor_parallel_size": ranks,
        "max_completion_length": 2000 if phase == "sampling" else 4,
        "top_k": 1,  # a greedy random model repeats itself, and never stops
        "num_generations": 2,
        "max_steps": 9,
        "report_to": "none",
        "output_dir": run,
    }
    words = [sys.executable, "-m", "hybrid_grpo", "train", *(f"--{name}={value}" for name, value in flags.items())]
    variables = os.environ | {"NPROC_PER_NODE": str(ranks), "SCORING": str(scoring), "VLLM_HOST_IP": "127.0.0.1"}
    with log.open("wb") as file, subprocess.Popen(words, env=variables, stdout=file, stderr=file) as process:
        wait_until((run / "logging.jsonl" if phase == "sampling" else scoring).exists, process, log)
        time.sleep(1)
        if phase == "sampling" and scoring.exists():
            process.terminate()
            sys.exit("Sampling ended within a second, so there was nothing to measure.")
        start = time.monotonic()
        process.terminate()
        wait_until(lambda: any(run.glob("*checkpoint-1*")), process, log)
        began = time.monotonic() - start
        if process.wait() != 75:
            sys.exit(log.read_text())
    return began, time.monotonic() - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=2)
    ranks = parser.parse_args().ranks
    with TemporaryDirectory() as scratch:
        model = write_tiny_model((folder := Path(scratch)) / "model", num_hidden_layers=1, max_position_embeddings=4096)
        (model / "generation_config.json").write_text("{}")
        (folder / "rows.jsonl").write_text("".join(json.dumps({"prompt": f"Row {row}"}) + "\n" for row in range(9)))
        (folder / "reward.py").write_text(PLUGIN)
        results = {phase: measure(folder, phase, ranks) for phase in ("sampling", "scoring")}
    print("| SIGTERM during | the save begins, s | the job has exited, s |\n| --- | --- | --- |")
    for phase, (began, ended) in results.items():
        print(f"| {phase} | {began:.2f} | {ended:.2f} |")
    return int(max(began for began, _ in results.values()) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
