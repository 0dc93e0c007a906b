"""Softmax statistics over parts of the vocabulary, how they merge, and the PyTorch backend that computes them.

With z = logits / temperature over one part's columns, the part's "partials" are a [4, tokens] fp32 tensor:

    max_logit       max z
    sum_exp         sum exp(z - max_logit)
    sum_exp_logit   sum exp(z - max_logit) * (z - max_logit), for the entropy
    target_logit    z at the target, or -inf if the target is in another part
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hybrid_grpo_kernels.backend import matmul

# The logit of a column beyond the vocabulary. It is finite, because 0 * -inf would make sum_exp_logit NaN.
MASKED_LOGIT = -1e30


class Softmax(NamedTuple):
    """Results over the full vocabulary, each of shape [tokens]."""

    logprobs: Tensor
    entropy: Tensor
    log_normalizer: Tensor


def empty_partials(tokens: int, device: torch.device) -> Tensor:
    """Return the partials of a part with no columns."""
    partials = torch.zeros((4, tokens), dtype=torch.float32, device=device)
    partials[0].fill_(MASKED_LOGIT)
    partials[3].fill_(-torch.inf)
    return partials


def gather_partials(partials: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """All-gather [4, tokens] into [ranks, 4, tokens]. Every rank then merges the same numbers in the same order."""
    if group is None or group.size() == 1:
        return partials[None]
    parts = partials.new_empty((group.size(), *partials.shape))
    dist.all_gather(list(parts.unbind()), partials, group=group)
    return parts


def merge_partials(parts: Tensor) -> Softmax:
    """Merge the partials [parts, 4, tokens] into the softmax over the full vocabulary."""
    max_logit, sum_exp, sum_exp_logit, target_logit = parts[0] if len(parts) == 1 else _combine(*parts.unbind(1))
    log_sum_exp = sum_exp.log()
    return Softmax(
        target_logit - max_logit - log_sum_exp, log_sum_exp - sum_exp_logit / sum_exp, max_logit + log_sum_exp
    )


def _combine(
    max_logits: Tensor, sum_exps: Tensor, sum_exp_logits: Tensor, target_logit: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    max_logit = max_logits.amax(0)
    shifts = max_logits - max_logit
    scales = shifts.exp()
    return (
        max_logit,
        (scales * sum_exps).sum(0),
        (scales * (sum_exp_logits + shifts * sum_exps)).sum(0),
        target_logit.amax(0),
    )


class TorchChunk:
    """Implements `fused_loss.Chunk`. It holds the logits in fp32, whether or not a gradient is wanted."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, columns: Tensor, temperature: float, differentiable: bool
    ) -> None:
        self._logits = matmul(hidden, weight.T).div_(temperature)
        self._columns = columns.clamp(0, len(weight) - 1)[:, None]
        self._owned = (columns >= 0) & (columns < len(weight))
        self._temperature = temperature
        self._dtype = hidden.dtype

    def partials(self) -> Tensor:
        max_logit = self._logits.amax(1)
        target_logit = self._logits.gather(1, self._columns)[:, 0].where(self._owned, -torch.inf)
        exp_logits = (self._logits - max_logit[:, None]).exp_()
        sum_exp = exp_logits.sum(1)
        # Taking the logarithm again is slower than keeping the exponents, but spares a third copy of the chunk.
        sum_exp_logit = exp_logits.xlogy_(exp_logits).sum(1)
        return torch.stack([max_logit, sum_exp, sum_exp_logit, target_logit])

    def logits_grad(self, softmax: Softmax, logprobs_grad: Tensor, entropy_grad: float) -> Tensor:
        logprobs = self._logits.sub_(softmax.log_normalizer[:, None])
        # Made first, since the next line overwrites the log-probabilities.
        entropy_term = logprobs + softmax.entropy[:, None] if entropy_grad else None
        grad = logprobs.exp_()
        if entropy_term is not None:
            entropy_term.mul_(grad)
        grad.scatter_add_(1, self._columns, -self._owned[:, None].float())
        grad.mul_(logprobs_grad[:, None] / -self._temperature)
        if entropy_term is not None:
            grad.sub_(entropy_term, alpha=entropy_grad / self._temperature)
        return grad.to(self._dtype)
