"""Measures the MFU of one rank of Qwen2.5-72B's LoRA training at TP 4, on one GPU.

As in the rehearsal, the trainer is the product's own with random weights, and its collectives move nothing. The time is
that of the whole training phase: packing, the reference pass, the training pass and the update.
"""

import argparse
import json
import math
import os
import statistics
import sys
import time
from pathlib import Path

import torch

from benchmarks.main_job import lora_flops
from benchmarks.rehearsal_cases import Case
from benchmarks.rehearsal_rank import LEARNING_RATE, lone_world, random_origins
from benchmarks.speed import known_peak_tflops
from hybrid_grpo.parallel.train_engine import TrainEngine

# Four micro-batches, each a prompt with four completions. Without recomputation they fit a card of 80 GB.
REAL = Case("Qwen2.5-72B", "lora", 4, 1, 1, 512, 3584, 4, recompute=False, flags={"micro_batch_tokens": 4096})
TINY = Case("small", "lora", 2, 1, 1, 8, 24, 2, recompute=False, flags={"micro_batch_tokens": 32})
TIMED_STEPS = 3  # after one that compiles kernels


def measure(case: Case, on_gpu: bool) -> dict[str, float]:
    source, batch, seconds = case.source(), case.batch(), []
    with lone_world(case.ranks, on_gpu) as world:
        policy = TrainEngine(world, case.plan().settings, random_origins(source), keep_weights_on_gpu=True).policy
        for _ in range(1 + TIMED_STEPS):
            started = time.perf_counter()
            loss = policy.train_step(batch, LEARNING_RATE).metrics["loss"]
            if on_gpu:
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - started)
    rows = [{"group": each.group, "prompt_ids": each.prompt_ids, "completion_ids": each.ids} for each in batch]
    step_seconds = statistics.median(seconds[1:])
    return {
        "step_seconds": step_seconds,
        "tflops": lora_flops(source.spec, rows) / case.ranks / step_seconds / 1e12,
        "loss_is_finite": math.isfinite(loss),  # arithmetic on NaN draws less power, and so may flatter the time
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    parser.add_argument("--tiny", action="store_true", help="try the script on a CPU; its times mean nothing")
    parser.add_argument("--peak_tflops", type=float, help="for MFU; left out: known for an A100, H100 or H200")
    args = parser.parse_args()
    if args.tiny:
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    elif not torch.cuda.is_available():
        parser.error("no CUDA device was found; pass --tiny to try the script on a CPU")
    case, gpu = (TINY, None) if args.tiny else (REAL, torch.cuda.get_device_name())
    peak, figures = args.peak_tflops or known_peak_tflops(gpu), measure(case, on_gpu=not args.tiny)
    report = {"case": case.name, "device": gpu or "cpu", **figures, "mfu": figures["tflops"] / peak if peak else None}
    print("  ".join(f"{name} {value}" for name, value in report.items()))
    if args.json:
        args.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
