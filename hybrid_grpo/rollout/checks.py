"""What both samplers refuse."""

import math
from collections.abc import Mapping

import torch

from hybrid_grpo.rollout.sampler import Response


def require_idle(in_flight: int, action: str) -> None:
    if in_flight:
        raise RuntimeError(f"The sampler can't {action} with {in_flight} requests in flight.")


def require_shared(trainers: Mapping[str, torch.Tensor], samplers: Mapping[str, torch.Tensor]) -> None:
    """Rebinding a parameter's `data` on either side leaves two copies, of which the sampler's goes stale in silence."""
    if apart := [name for name, tensor in samplers.items() if tensor.data_ptr() != trainers[name].data_ptr()]:
        raise RuntimeError(
            f"The trainer and the sampler hold {apart[0]} at different addresses ({len(apart)} tensors in all). "
            "Shared weights must never move."
        )


def require_finite(response: Response) -> Response:
    """An argmax over NaN still names a token, so only the log-probabilities show such a fault."""
    if not all(map(math.isfinite, response.logprobs)):
        raise RuntimeError(
            f"Request {response.request_id} has a log-probability that is not finite: "
            "the sampler's weights have diverged, or some were never written."
        )
    return response
