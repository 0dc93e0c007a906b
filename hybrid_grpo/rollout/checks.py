"""What both samplers refuse."""

import math

from hybrid_grpo.rollout.sampler import Response


def require_idle(in_flight: int) -> None:
    if in_flight:
        raise RuntimeError(f"The sampler's weights changed with {in_flight} requests in flight.")


def require_finite(response: Response) -> Response:
    """An argmax over NaN still names a token, so only the log-probabilities show such a fault."""
    if not all(map(math.isfinite, response.logprobs)):
        raise RuntimeError(
            f"Request {response.request_id} has a log-probability that is not finite: "
            "the sampler's weights have diverged, or some were never written."
        )
    return response
