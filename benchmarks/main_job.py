"""Runs the main job on one GPU, measures its speed, and compares it with transformers.

The job is `hybrid-grpo train` with LoRA in bfloat16, and vLLM on shared weights with compilation, CUDA graphs and
sleep. The model has random weights, so nothing is downloaded. The run and the comparison are those of `doctor`.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from benchmarks.speed import known_peak_tflops
from benchmarks.speed_cases import GENERATIONS, SHAPES
from hybrid_grpo.doctor.checks import CheckResult
from hybrid_grpo.doctor.comparison import against_transformers, limits_for, read_lines
from hybrid_grpo.doctor.training import describe_run
from hybrid_grpo.doctor.trial import Trial
from hybrid_grpo.files import write_atomically
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.models.tiny import write_description, write_random_weights
from hybrid_grpo.reporting.run_folder import LOG, RunFolder

POLL_SECONDS = 1
LOG_TAIL = 8000  # characters of the rank's log that a failed run's report keeps
QWEN2 = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
FLAGS = {"torch_dtype": "bfloat16", "tuner_type": "lora", "use_vllm": True, "sleep_level": 1}


@dataclass(frozen=True)
class Sizes:
    shape: str  # a key of SHAPES
    groups: int  # in a step
    prompt_tokens: int
    completion_tokens: int
    steps: int


REAL, TINY = Sizes("Qwen2.5-1.5B's shape", 8, 512, 512, steps=5), Sizes("a tiny shape", 1, 12, 4, steps=2)


class Report:
    """Rewrites its file with each new figure, so that a run which is cut short keeps what it had."""

    def __init__(self, path: Path | None) -> None:
        self._path, self._figures, self._started = path, dict[str, Any](), time.monotonic()

    def add(self, **figures: Any) -> None:
        self._figures |= figures
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self._path, json.dumps(self._figures, indent=2) + "\n")

    def reach(self, stage: str) -> None:
        """Records how many seconds it took to get there."""
        seconds = round(time.monotonic() - self._started, 1)
        self.add(reached=self._figures.get("reached", {}) | {stage: seconds})


def lora_flops(spec: ModelSpec, rows: Sequence[Mapping[str, Any]]) -> float:
    """Counts the reference, forward and backward passes over these completions, with each group's prompt once.

    A frozen matrix has no gradient of its own, so it costs three products, where attention costs four. The adapters
    and recomputation are not counted.
    """
    prompts = {row["group"]: len(row["prompt_ids"]) for row in rows}
    completions = [(prompts[row["group"]], len(row["completion_ids"])) for row in rows]
    tokens = sum(prompts.values()) + sum(length - 1 for _, length in completions)  # a last token is no input
    pairs = sum(prompt**2 / 2 for prompt in prompts.values())  # of query and key
    pairs += sum((length - 1) * (prompt + (length - 1) / 2) for prompt, length in completions)
    attention, mlp = spec.layers[0].mixer, spec.layers[0].mlp  # all layers are equal
    matrices = spec.hidden * (2 * (attention.heads + attention.kv_heads) * attention.head_dim + 3 * mlp.active_width)
    head = sum(length for _, length in completions) * spec.vocab * spec.hidden
    layers = len(spec.layers)
    return 2 * (3 * (layers * tokens * matrices + head) + 4 * layers * 2 * pairs * attention.heads * attention.head_dim)


def speed(run: Path, spec: ModelSpec, peak_tflops: float | None) -> dict[str, float | None]:
    """Leaves out the first step, which compiles kernels. A prompt counts once for each of its completions."""
    log = read_lines(run / LOG)[1:]
    rows = [row for row in read_lines(run / "completions.jsonl") if row["step"] > 1]
    step, sample, train = (sum(line[f"time/{phase}"] for line in log) for phase in ("step", "sample", "train"))
    sampled, tflops = sum(len(row["completion_ids"]) for row in rows), lora_flops(spec, rows) / train / 1e12
    return {
        "step_seconds": step / len(log),
        "tokens_per_second": (sampled + sum(len(row["prompt_ids"]) for row in rows)) / step,
        "sampled_tokens_per_second": sampled / sample,
        "trained_tokens_per_second": sum(line["train/tokens"] for line in log) / train,
        "training_tflops": tflops,
        "mfu": tflops / peak_tflops if peak_tflops else None,
    }


def train(trial: Trial, report: Report) -> int:
    """Runs the command, reports each step as it is logged, and returns the exit status."""
    command = [sys.executable, "-m", "hybrid_grpo", "train", "--config", trial.flags_file]
    log, reported, status = trial.run / LOG, 0, None
    with subprocess.Popen(command, env=os.environ | {"NPROC_PER_NODE": "1"}) as process:
        while status is None:
            time.sleep(POLL_SECONDS)
            status = process.poll()
            whole_lines = log.read_text().split("\n")[:-1] if log.exists() else []
            if len(whole_lines) > reported:
                reported = len(whole_lines)
                report.add(steps=[json.loads(line) for line in whole_lines])
                report.reach(f"step {reported}")
    return status


def run_job(trial: Trial, args: argparse.Namespace, report: Report) -> bool:
    """Returns whether the run shared its weights and agreed with transformers. No speed counts as a failure."""
    sizes, on_gpu = (TINY, False) if args.tiny else (REAL, True)
    spec = write_description(trial.model, QWEN2 | SHAPES[sizes.shape])
    write_random_weights(trial.model, spec)
    flags = FLAGS | {"max_steps": sizes.steps, "max_completion_length": sizes.completion_tokens}
    flags |= {"num_generations": GENERATIONS, "vllm_enforce_eager": args.eager}
    trial.write_job(spec.hidden, sizes.groups, [sizes.prompt_tokens], flags)
    report.add(sizes=vars(sizes))
    report.reach("model written")
    if status := train(trial, report):
        log = RunFolder(trial.run).rank_log(0)
        tail = log.read_text(errors="replace")[-LOG_TAIL:] if log.exists() else ""
        report.add(failure=f"train exited with status {status}", rank_log=tail)
        return False

    name = torch.cuda.get_device_name() if on_gpu else "cpu"  # only now, so that the run had the whole GPU
    peak = args.peak_tflops or known_peak_tflops(name if on_gpu else None)
    used, figures = describe_run(trial.run, 1, on_gpu), speed(trial.run, spec, peak)
    report.add(device=name, run=used.text, speed=figures, args=json.loads((trial.run / "args.json").read_text()))
    print(f"{used.verdict}: {used.text}, on {name}")
    print("  ".join(f"{key} {value:.3g}" for key, value in figures.items() if value is not None), flush=True)

    errors, limits = against_transformers(trial.run, torch.device("cuda" if on_gpu else "cpu")), limits_for(trial.run)
    agreement = CheckResult.of_errors("against transformers in float32", errors, limits)
    report.add(errors=errors, limits=limits)
    report.reach("compared")
    print(f"{agreement.verdict}: {agreement.text}")
    return used.verdict == agreement.verdict == "ok"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here, as they come")
    parser.add_argument("--tiny", action="store_true", help="try the script on a CPU; its times mean nothing")
    parser.add_argument("--eager", action="store_true", help="skip vLLM's compilation and CUDA graphs")
    parser.add_argument("--peak_tflops", type=float, help="for MFU; left out: known for an A100, H100 or H200")
    args = parser.parse_args()
    if not find_spec("vllm"):
        parser.error("the main job samples with vLLM, which is not installed")
    if args.tiny:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    elif not torch.cuda.device_count():
        parser.error("no CUDA device was found; pass --tiny to try the script on a CPU")
    report = Report(args.json)
    with TemporaryDirectory() as scratch:
        passed = run_job(Trial(Path(scratch)), args, report)
    report.add(passed=passed)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
