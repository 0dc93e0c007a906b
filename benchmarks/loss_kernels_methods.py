"""The problem that `loss_kernels.py` poses, and each way of solving it.

All compute one clipped loss with a KL term, averaged over tokens. A rival is imported only when it is run.
"""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from hybrid_grpo_kernels.backend import matmul
from hybrid_grpo_kernels.fused_loss import Head, fused_linear_loss, token_stats
from hybrid_grpo_kernels.objectives import ClippedLoss

MODES = ("trainable", "frozen", "no gradient")
EPSILON, BETA = 0.2, 0.04
SEQUENCES = 8
PART_TOKENS = 512  # where full logits would be the largest thing here

type Shape = tuple[int, int, int]  # tokens, hidden size, vocabulary rows on this rank
type Outputs = dict[str, Tensor]


@dataclass(frozen=True)
class Problem:
    hidden: Tensor
    weight: Tensor
    targets: Tensor
    advantages: Tensor  # [tokens], equal within a sequence
    old_logprobs: Tensor  # the reference model's too
    weight_grad: Tensor  # a trainer's fp32 buffer, for the methods that can add to one


def make_problem(shape: Shape, device: torch.device) -> Problem:
    tokens, hidden_size, rows = shape
    torch.manual_seed(0)
    hidden = torch.randn(tokens, hidden_size, device=device)
    weight = torch.randn(rows, hidden_size, device=device) * 3 / hidden_size**0.5
    # Frequent and rare words, as in a language: what cut-cross-entropy's filter can skip depends on that.
    hidden[:, 0], weight[:, 0] = 16, torch.arange(1, rows + 1, device=device).log() * -1.5 / 16
    hidden, weight = hidden.bfloat16(), weight.bfloat16()
    # Sampled targets, as in training. Ratios keep clear of the clip's edges, where rounding would flip a gradient.
    targets, old = [], []
    for part in hidden.split(PART_TOKENS):
        policy = torch.distributions.Categorical(logits=matmul(part, weight.T))
        targets.append(policy.sample())
        old.append(policy.log_prob(targets[-1]) + 0.5 * torch.randint_like(targets[-1], -1, 2))
    advantages = torch.randn(SEQUENCES, device=device).repeat_interleave(tokens // SEQUENCES)
    buffer = torch.zeros_like(weight, dtype=torch.float32)
    return Problem(hidden, weight, torch.cat(targets), advantages, torch.cat(old), buffer)


def exact(problem: Problem) -> Outputs:
    """By autograd in float64."""
    hidden, weight = problem.hidden.double().requires_grad_(), problem.weight.double().requires_grad_()
    parts = []
    for start in range(0, len(hidden), PART_TOKENS):
        rows = slice(start, start + PART_TOKENS)
        stats = _dense_stats(hidden[rows] @ weight.T, problem.targets[rows])
        stats["losses"] = _token_losses(problem, stats["logprobs"], rows)
        (stats["losses"].sum() / len(hidden)).backward()
        parts.append({name: values.detach() for name, values in stats.items()})
    outputs = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    outputs["loss"] = outputs.pop("losses").mean()
    return outputs | {"hidden_grad": hidden.grad, "weight_grad": weight.grad}


def gemms(problem: Problem, mode: str) -> Outputs:
    """The floor: the same products, unchunked and in bf16, with nothing between them."""
    logits = problem.hidden @ problem.weight.T
    if mode != "no gradient":
        logits @ problem.weight
    if mode == "trainable":
        logits.T @ problem.hidden
    return {}


def ours(problem: Problem, mode: str, chunk_tokens: int | None = None) -> Outputs:
    arguments = problem.hidden, Head(problem.weight, backend="triton", chunk_tokens=chunk_tokens), problem.targets
    if mode == "no gradient":
        return token_stats(*arguments)._asdict()
    weights, old = torch.full_like(problem.advantages, 1 / len(problem.targets)), problem.old_logprobs
    loss = ClippedLoss(problem.advantages, weights, old, old, EPSILON, EPSILON, BETA)
    buffer = problem.weight_grad if mode == "trainable" else None
    outputs = fused_linear_loss(*arguments, loss, buffer)._asdict()
    outputs["loss"] = outputs.pop("losses").sum()
    return outputs if buffer is None else outputs | {"weight_grad": buffer}


def _by_autograd(forward: Callable[..., Outputs]) -> Callable[..., Outputs]:
    """Makes a method of `forward(problem, hidden, weight)`, which gives the loss or else the log-probabilities."""

    def method(problem: Problem, mode: str, **options: object) -> Outputs:
        hidden = problem.hidden.detach().requires_grad_(mode != "no gradient")
        weight = problem.weight.detach().requires_grad_(mode == "trainable")
        outputs = forward(problem, hidden, weight, **options)
        if hidden.requires_grad:
            if "loss" not in outputs:
                outputs["loss"] = _token_losses(problem, outputs["logprobs"]).mean()
            outputs["loss"].backward()
        outputs |= {"hidden_grad": hidden.grad, "weight_grad": weight.grad}
        return {name: output.detach() for name, output in outputs.items() if output is not None}

    return method


@_by_autograd
def eager(problem: Problem, hidden: Tensor, weight: Tensor) -> Outputs:
    return _dense_stats(hidden @ weight.T, problem.targets)


@_by_autograd
def compiled(problem: Problem, hidden: Tensor, weight: Tensor) -> Outputs:
    """The GEMM would go to cuBLAS anyway, and leaving it out lets shapes of one vocabulary share a compilation."""
    return _compiled_stats(hidden.is_cuda)(hidden @ weight.T, problem.targets)


@_by_autograd
def liger(problem: Problem, hidden: Tensor, weight: Tensor) -> Outputs:
    from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss

    module = LigerFusedLinearGRPOLoss(BETA, hidden.is_cuda, epsilon_low=EPSILON, epsilon_high=EPSILON, loss_type="bnpo")
    per_token = hidden, problem.targets, problem.advantages, problem.old_logprobs
    hidden, targets, advantages, old = (tensor.unflatten(0, (SEQUENCES, -1)) for tensor in per_token)
    mask = torch.ones_like(old)
    loss, _ = module(hidden, weight, targets, mask, advantages[:, 0], ref_per_token_logps=old, old_per_token_logps=old)
    return {"loss": loss}


@_by_autograd
def verl(problem: Problem, hidden: Tensor, weight: Tensor) -> Outputs:
    _import_verl_without_its_trainer()
    from verl.utils.kernel.linear_cross_entropy import linear_cross_entropy

    logprobs, entropy = linear_cross_entropy(hidden, weight, problem.targets, 1.0, "none", None)
    return {"logprobs": logprobs, "entropy": entropy}


@_by_autograd
def cut_cross_entropy(problem: Problem, hidden: Tensor, weight: Tensor, **options: object) -> Outputs:
    from cut_cross_entropy import linear_cross_entropy

    return {"logprobs": -linear_cross_entropy(hidden, weight, problem.targets, reduction="none", **options)}


@dataclass(frozen=True)
class Method:
    run: Callable[[Problem, str], Outputs]
    wheel: str | None = None
    modes: tuple[str, ...] = MODES
    needs_gpu: bool = False


# The slowest to compile come last, in case time runs out.
RIVALS = {
    "eager": Method(eager),
    "verl": Method(verl, "verl", needs_gpu=True),
    "cce": Method(cut_cross_entropy, "cut-cross-entropy", needs_gpu=True),
    "cce-unfiltered": Method(partial(cut_cross_entropy, filter_eps=None), "cut-cross-entropy", needs_gpu=True),
    "liger": Method(liger, "liger-kernel", MODES[:2]),  # It always takes gradients.
    "compile": Method(compiled),
}


def _dense_stats(logits: Tensor, targets: Tensor) -> Outputs:
    table = logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32))
    entropy = -table.detach().exp().mul_(table.detach()).sum(1)
    return {"logprobs": table.gather(1, targets[:, None])[:, 0], "entropy": entropy}


@functools.cache
def _compiled_stats(on_gpu: bool) -> Callable[[Tensor, Tensor], Outputs]:
    return torch.compile(_dense_stats, dynamic=False, fullgraph=True, backend="inductor" if on_gpu else "aot_eager")


def _token_losses(problem: Problem, logprobs: Tensor, rows: slice = slice(None)) -> Tensor:
    log_ratio = logprobs - problem.old_logprobs[rows]
    ratio, advantages = log_ratio.exp(), problem.advantages[rows]
    gain = torch.minimum(ratio * advantages, ratio.clamp(1 - EPSILON, 1 + EPSILON) * advantages)
    return BETA * ((-log_ratio).exp() + log_ratio - 1) - gain


@functools.cache
def _import_verl_without_its_trainer() -> None:
    """Skips the two `__init__` files that import Ray and the rest of verl's dependencies. The kernel needs none."""
    package = sys.modules["verl"] = module_from_spec(find_spec("verl"))
    utils = sys.modules["verl.utils"] = ModuleType("verl.utils")
    utils.__path__ = [str(Path(package.__path__[0]) / "utils")]
