"""Token log-probabilities and losses without full logits."""

from hybrid_grpo_kernels.logprobs import token_logprobs

__all__ = ["token_logprobs"]
