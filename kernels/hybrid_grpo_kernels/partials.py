"""Softmax statistics over parts of the vocabulary, and how they add up to the whole.

With z = logits / temperature over one part's columns, its partials are a [4, tokens] fp32 tensor:

    peak     max z
    mass     sum exp(z - peak)
    moment   sum exp(z - peak) * (z - peak)
    chosen   z at the target, or -inf if the target lies in another part
"""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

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
