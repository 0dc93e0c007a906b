"""Times the loss sweep against eager PyTorch and against its GEMMs alone, with peak memory and error.

python benchmarks/loss_kernels.py --json results.json
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import triton
from torch import Tensor

from hybrid_grpo_kernels.objectives import ClippedLoss
from hybrid_grpo_kernels.sweep import Head, sweep

# name: (tokens, hidden size, vocabulary rows on this rank)
SHAPES = {
    "Qwen2.5-0.5B": (8192, 896, 151_936),
    "Qwen2.5-1.5B": (8192, 1536, 151_936),
    "Qwen2.5-7B": (8192, 3584, 152_064),
    "Qwen2.5-72B, 1 of 4 shards": (8192, 8192, 38_016),
}
TINY_SHAPES = {"tiny": (4, 16, 64)}
CHECKED_TOKENS = 512  # Float64 logits for all the tokens would be the largest and slowest thing here.
EPSILON, BETA = 0.2, 0.04

type Outputs = dict[str, Tensor]


@dataclass(frozen=True)
class Problem:
    hidden: Tensor
    weight: Tensor
    targets: Tensor
    advantages: Tensor
    old_logprobs: Tensor  # the reference model's too
    weight_grad: Tensor | None


def make_problem(shape: tuple[int, int, int], trainable: bool, device: torch.device) -> Problem:
    tokens, hidden_size, rows = shape
    torch.manual_seed(0)
    hidden = torch.randn(tokens, hidden_size, device=device).bfloat16()
    weight = (torch.randn(rows, hidden_size, device=device) * 4 / hidden_size**0.5).bfloat16()
    # Sampled targets, as in training. Ratios keep clear of the clip's edges, where rounding would flip a gradient.
    targets, old = [], []
    for part in hidden.split(CHECKED_TOKENS):
        policy = torch.distributions.Categorical(logits=part.float() @ weight.float().T)
        targets.append(policy.sample())
        old.append(policy.log_prob(targets[-1]) + 0.5 * torch.randint_like(targets[-1], -1, 2))
    buffer = torch.zeros_like(weight, dtype=torch.float32) if trainable else None
    return Problem(hidden, weight, torch.cat(targets), torch.randn(tokens, device=device), torch.cat(old), buffer)


def run_sweep(problem: Problem) -> Outputs:
    weights = torch.full_like(problem.advantages, 1 / len(problem.targets))
    old = problem.old_logprobs
    loss = ClippedLoss(problem.advantages, weights, old, old, EPSILON, EPSILON, BETA)
    result = sweep(problem.hidden, Head(problem.weight, backend="triton"), problem.targets, loss, problem.weight_grad)
    outputs = {"logprobs": result.logprobs, "entropy": result.entropy, "hidden_grad": result.hidden_grad}
    return outputs if problem.weight_grad is None else outputs | {"weight_grad": problem.weight_grad}


def run_eager(problem: Problem, dtype: torch.dtype = torch.bfloat16) -> Outputs:
    """Full logits in `dtype`, a log-softmax in at least fp32, and autograd."""
    hidden = problem.hidden.detach().to(dtype).requires_grad_()
    weight = problem.weight.detach().to(dtype).requires_grad_(problem.weight_grad is not None)
    table = (hidden @ weight.T).log_softmax(1, dtype=torch.promote_types(dtype, torch.float32))
    logprobs = table.gather(1, problem.targets[:, None])[:, 0]
    with torch.no_grad():
        entropy = -table.exp().mul_(table).sum(1)
    log_ratio = logprobs - problem.old_logprobs
    ratio, advantages = log_ratio.exp(), problem.advantages
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - EPSILON, 1 + EPSILON) * advantages)
    (BETA * ((-log_ratio).exp() + log_ratio - 1) - gain).mean().backward()
    outputs = {
        "logprobs": logprobs.detach(),
        "entropy": entropy,
        "hidden_grad": hidden.grad,
        "weight_grad": weight.grad,
    }
    return {name: output for name, output in outputs.items() if output is not None}


def run_gemms(problem: Problem) -> Outputs:
    """The floor: the same products, unchunked and in bf16, with nothing between them."""
    logits = problem.hidden @ problem.weight.T
    logits @ problem.weight
    if problem.weight_grad is not None:
        logits.T @ problem.hidden
    return {}


METHODS = {"gemms": run_gemms, "eager": run_eager, "sweep": run_sweep}


def measure(run: Callable[[], Outputs], device: torch.device, repeats: int) -> dict[str, float | None]:
    """The median time after a warm-up, and on a GPU the peak memory beyond the inputs and the gradient buffer."""
    on_gpu, seconds = device.type == "cuda", []
    synchronize = torch.get_device_module(device).synchronize
    run()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(repeats):
        synchronize()
        start = time.perf_counter()
        run()
        synchronize()
        seconds.append(time.perf_counter() - start)
    peak = (torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / 2**20 if on_gpu else None
    return {"ms": 1000 * statistics.median(seconds), "peak_mib": peak}


def errors(outputs: Outputs, exact: Outputs) -> dict[str, float]:
    """Gradients by relative norm, the rest by the largest difference."""
    found = {}
    for name, output in outputs.items():
        difference = output - exact[name]
        error = difference.norm() / exact[name].norm() if name.endswith("grad") else difference.abs().max()
        found[name] = error.item()
    return found


def compare(shape: tuple[int, int, int], trainable: bool, device: torch.device, repeats: int) -> dict[str, Any]:
    sample = make_problem((min(shape[0], CHECKED_TOKENS), *shape[1:]), trainable, device)
    exact = run_eager(sample, torch.float64)
    found = {name: errors(method(sample), exact) for name, method in METHODS.items()}
    del sample, exact
    problem = make_problem(shape, trainable, device)
    return {
        name: measure(partial(method, problem), device, repeats) | {"errors": found[name]}
        for name, method in METHODS.items()
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Time the loss sweep against eager PyTorch and bare GEMMs.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--tiny", action="store_true", help="try the script on a CPU; its times mean nothing")
    args = parser.parse_args(argv)
    if not args.tiny and not torch.cuda.is_available():
        parser.error("no CUDA device was found; pass --tiny to try the script on a CPU")
    device, shapes, repeats = (torch.device("cpu"), TINY_SHAPES, 1) if args.tiny else (torch.device("cuda"), SHAPES, 7)

    results = []
    for name, shape in shapes.items():
        for head in ("trainable", "frozen"):
            methods = compare(shape, head == "trainable", device, repeats)
            results.append({"name": name, "tokens_hidden_rows": shape, "head": head, "methods": methods})
            print(f"{name}, {head} head")
            for method, row in methods.items():
                memory = "" if row["peak_mib"] is None else f"{row['peak_mib']:7.0f} MiB"
                accuracy = "  ".join(f"{output} {error:.1e}" for output, error in row["errors"].items())
                print(f"  {method}{row['ms']:9.2f} ms{memory}  {accuracy}", flush=True)

    if args.json:
        card = "cpu" if args.tiny else torch.cuda.get_device_name()
        report = {"device": card, "torch": torch.__version__, "triton": triton.__version__, "results": results}
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
