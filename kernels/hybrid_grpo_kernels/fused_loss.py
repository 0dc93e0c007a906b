"""The fused linear loss: log-probabilities, entropy, losses and gradients, computed one chunk of tokens at a time.

A token's gradient needs only its own row of logits, so each chunk is differentiated while it is still in memory.
Nothing is computed twice: three GEMMs for a trainable head, two for a frozen one.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from hybrid_grpo_kernels.backend import add_matmul, matmul, resolve_backend
from hybrid_grpo_kernels.head import Head, VocabShard
from hybrid_grpo_kernels.objectives import Objective, linear
from hybrid_grpo_kernels.softmax import Softmax, TorchChunk, empty_partials, gather_partials, merge_partials
from hybrid_grpo_kernels.softmax_triton import TritonChunk

__all__ = [
    "Head",
    "LossResult",
    "TokenStats",
    "VocabShard",
    "coupled_linear_loss",
    "fused_linear_loss",
    "logprobs_with_hidden_grad",
    "token_stats",
]


class TokenStats(NamedTuple):
    logprobs: Tensor  # [T] fp32
    entropy: Tensor  # [T] fp32


class LossResult(NamedTuple):
    logprobs: Tensor  # [T] fp32
    entropy: Tensor  # [T] fp32
    losses: Tensor  # [T] fp32
    hidden_grad: Tensor  # [T, H] in hidden's dtype; this shard's share, for the caller to sum over the group


class Chunk(Protocol):
    """The logits of some tokens over this rank's part of the vocabulary, in a backend's own form."""

    def partials(self) -> Tensor:
        """Return the softmax partials [4, tokens], as `softmax.py` defines them."""

    def logits_grad(self, softmax: Softmax, logprobs_grad: Tensor, entropy_grad: float) -> Tensor:
        """Return the gradient of `hidden @ weight.T`, [tokens, rows] in hidden's dtype. May overwrite the chunk.

        The entropy H adds -p * (log p + H) for each logit, which needs only what the chunk holds.
        """


# (hidden, weight, each target's row, which may lie outside that weight, temperature, whether a gradient is wanted)
type _MakeChunk = Callable[[Tensor, Tensor, Tensor, float, bool], Chunk]
_CHUNKS: dict[str, _MakeChunk] = {"torch": TorchChunk, "triton": TritonChunk}


@torch.no_grad()
def token_stats(hidden: Tensor, head: Head, targets: Tensor) -> TokenStats:
    """Return the log-probabilities and entropy without gradients, bit-identical to those of `fused_linear_loss`."""
    head.check_inputs(hidden, targets)
    stats = TokenStats(_per_token(hidden), _per_token(hidden))
    for rows in head.chunks(len(hidden)):
        softmax = _forward(hidden[rows], head, targets[rows], differentiable=False)[0]
        stats.logprobs[rows], stats.entropy[rows] = softmax.logprobs, softmax.entropy
    return stats


@torch.no_grad()
def fused_linear_loss(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    objective: Objective,
    weight_grad: Tensor | None,
    entropy_weight: float = 0.0,
) -> LossResult:
    """Evaluate `objective`, add `entropy_weight` times each token's entropy, and differentiate the sum of the losses.

    The weight's gradient is added to `weight_grad`, an fp32 buffer of the weight's shape; None means a frozen head.
    Every rank of the shard's group must call this with the same hidden states, targets and objective.
    """
    head.check_inputs(hidden, targets, weight_grad)
    result = LossResult(_per_token(hidden), _per_token(hidden), _per_token(hidden), hidden.new_empty(hidden.shape))
    valid = _shard(head).valid

    # A function, so that one chunk is freed before the next is made.
    def process_chunk(rows: slice) -> None:
        softmax, chunk = _forward(hidden[rows], head, targets[rows], differentiable=True)
        result.logprobs[rows], result.entropy[rows] = softmax.logprobs, softmax.entropy
        result.losses[rows], logprobs_grad = objective(softmax.logprobs, rows)
        if entropy_weight:
            result.losses[rows] += entropy_weight * softmax.entropy
        if chunk is None:
            result.hidden_grad[rows].zero_()
            return
        logits_grad = chunk.logits_grad(softmax, logprobs_grad, entropy_weight)
        del chunk
        result.hidden_grad[rows] = matmul(logits_grad, head.weight[:valid])
        if weight_grad is not None:
            add_matmul(weight_grad[:valid], logits_grad.T, hidden[rows])

    for rows in head.chunks(len(hidden)):
        process_chunk(rows)
    return result


@torch.no_grad()
def coupled_linear_loss(
    hidden: Tensor,
    head: Head,
    targets: Tensor,
    objective: Objective,
    weight_grad: Tensor | None,
    entropy_weight: float = 0.0,
) -> LossResult:
    """Like `fused_linear_loss`, for an objective that couples tokens, as sequence-level ratios do.

    The objective is called once, with all tokens. Each row of the hidden states' gradient can be scaled afterwards, so
    a frozen head still takes two GEMMs. The weight's gradient mixes the rows, so a trainable head computes the logits
    again and takes four. So does an entropy term, which must not be scaled: a frozen head then takes three.
    """
    head.check_inputs(hidden, targets, weight_grad)
    everything = slice(0, len(hidden))
    if weight_grad is None and not entropy_weight:
        unscaled = logprobs_with_hidden_grad(hidden, head, targets)
        losses, logprobs_grad = objective(unscaled.logprobs, everything)
        return LossResult(
            unscaled.logprobs, unscaled.entropy, losses, unscaled.hidden_grad.mul_(logprobs_grad[:, None])
        )
    losses, logprobs_grad = objective(token_stats(hidden, head, targets).logprobs, everything)
    result = fused_linear_loss(hidden, head, targets, linear(logprobs_grad), weight_grad, entropy_weight)
    return result._replace(losses=losses + entropy_weight * result.entropy if entropy_weight else losses)


def logprobs_with_hidden_grad(hidden: Tensor, head: Head, targets: Tensor) -> LossResult:
    """Run a frozen head so that each row of `hidden_grad` is the gradient of that token's log-probability."""
    return fused_linear_loss(hidden, head, targets, lambda logprobs, rows: (logprobs, torch.ones_like(logprobs)), None)


def _forward(hidden: Tensor, head: Head, targets: Tensor, differentiable: bool) -> tuple[Softmax, Chunk | None]:
    """Compute one chunk's softmax. A shard that is all padding has no chunk, but still joins the all-gather."""
    shard = _shard(head)
    chunk = None
    if shard.valid:
        make_chunk = _CHUNKS[resolve_backend(head.backend, hidden.device)]
        # Padding is cut off rather than masked, so it may hold anything, NaN included.
        weight = head.weight[: shard.valid]
        chunk = make_chunk(hidden, weight, targets.long() - shard.start, float(head.temperature), differentiable)
    partials = empty_partials(len(hidden), hidden.device) if chunk is None else chunk.partials()
    return merge_partials(gather_partials(partials, shard.group)), chunk


def _shard(head: Head) -> VocabShard:
    return head.shard or VocabShard(0, len(head.weight), None)


def _per_token(hidden: Tensor) -> Tensor:
    return hidden.new_empty(len(hidden), dtype=torch.float32)
