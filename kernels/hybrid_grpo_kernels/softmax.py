"""Softmax statistics over parts of the vocabulary, and the PyTorch backend that computes them for a chunk."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hybrid_grpo_kernels.backend import matmul

# Softmax statistics over parts of the vocabulary, and how they add up to the whole.
#
# With z = logits / temperature over one part's columns, its partials are a [4, tokens] fp32 tensor:
#
#     peak     max z
#     mass     sum exp(z - peak)
#     moment   sum exp(z - peak) * (z - peak)
#     chosen   z at the target, or -inf if the target lies in another part


# Stands for the logit of a column that isn't there. It is finite because 0 * -inf would make the moment NaN.
ABSENT = -1e30


class Softmax(NamedTuple):
    """Each is [tokens], over the whole vocabulary."""

    logprobs: Tensor
    entropy: Tensor
    log_normalizer: Tensor


def empty_partials(tokens: int, device: torch.device) -> Tensor:
    """The partials of a part with no columns."""
    partials = torch.zeros((4, tokens), dtype=torch.float32, device=device)
    partials[0].fill_(ABSENT)
    partials[3].fill_(-torch.inf)
    return partials


def gather_partials(partials: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """[4, tokens] -> [ranks, 4, tokens]. Every rank then merges the same numbers in the same order."""
    if group is None or group.size() == 1:
        return partials[None]
    parts = partials.new_empty((group.size(), *partials.shape))
    dist.all_gather(list(parts.unbind()), partials, group=group)
    return parts


def merge_partials(parts: Tensor) -> Softmax:
    """`parts` is [parts, 4, tokens]."""
    peak, mass, moment, chosen = parts[0] if len(parts) == 1 else _combine(*parts.unbind(1))
    log_mass = mass.log()
    return Softmax(chosen - peak - log_mass, log_mass - moment / mass, peak + log_mass)


def _combine(peaks: Tensor, masses: Tensor, moments: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    peak = peaks.amax(0)
    shifts = peaks - peak
    scales = shifts.exp()
    return peak, (scales * masses).sum(0), (scales * (moments + shifts * masses)).sum(0), chosen.amax(0)


class TorchChunk:
    """Implements `sweep.Chunk`. It holds the logits in fp32, whether or not a gradient is wanted."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, columns: Tensor, temperature: float, differentiable: bool
    ) -> None:
        self._logits = matmul(hidden, weight.T).div_(temperature)
        self._columns = columns.clamp(0, len(weight) - 1)[:, None]
        self._owned = (columns >= 0) & (columns < len(weight))
        self._temperature = temperature
        self._dtype = hidden.dtype

    def partials(self) -> Tensor:
        peak = self._logits.amax(1)
        chosen = self._logits.gather(1, self._columns)[:, 0].where(self._owned, -torch.inf)
        terms = (self._logits - peak[:, None]).exp_()
        mass = terms.sum(1)
        # Taking the logarithm again is slower than keeping the exponents, but spares a third copy of the chunk.
        moment = terms.xlogy_(terms).sum(1)
        return torch.stack([peak, mass, moment, chosen])

    def logits_grad(self, log_normalizer: Tensor, logprobs_grad: Tensor) -> Tensor:
        grad = self._logits.sub_(log_normalizer[:, None]).exp_()
        grad.scatter_add_(1, self._columns, -self._owned[:, None].float())
        return grad.mul_(logprobs_grad[:, None] / -self._temperature).to(self._dtype)
