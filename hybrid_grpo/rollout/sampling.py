"""Samples a token as a pure function of its scores, its request's seed and its position."""

from collections.abc import Sequence

import torch

from hybrid_grpo.records import derive_seed


def sample_tokens(scores: torch.Tensor, seeds: Sequence[int | None], positions: Sequence[int]) -> torch.Tensor:
    """Sample one token per row of `scores` [rows, vocab] from softmax(scores). A row with no seed is greedy.

    This uses Gumbel-max, where rounding changes the result only in a near tie. With an inverse CDF, rounding shifts
    every boundary in the vocabulary, so a request's tokens would depend on what it is batched with.
    """
    generator = torch.Generator(scores.device)
    # float32 uniforms are too coarse near 1 to give a rare token its chance.
    uniform = torch.empty_like(scores, dtype=torch.float64)
    for row, seed, position in zip(uniform, seeds, positions, strict=True):
        if seed is None:
            row.fill_(0.5)
        else:
            row.uniform_(generator=generator.manual_seed(derive_seed(seed, position)))
    return uniform.log_().neg_().log_().neg_().add_(scores).argmax(-1)


def apply_top_k_top_p(scores: torch.Tensor, top_k: Sequence[int], top_p: Sequence[float]) -> torch.Tensor:
    """Return `scores` [rows, vocab] with -inf outside each row's top k, and then outside the top p of the rest."""
    if not any(top_k) and min(top_p) == 1:
        return scores
    vocab = scores.shape[-1]
    ranked = scores.sort(descending=True).values
    counts = torch.tensor([min(k or vocab, vocab) for k in top_k], device=scores.device)
    ranked.masked_fill_(ranked < ranked.gather(-1, counts[:, None] - 1), -torch.inf)
    probabilities = ranked.softmax(-1)
    # A rounded sum can reach 1 early, so rows with top_p = 1 get an infinite limit.
    limits = ranked.new_tensor([p if p < 1 else torch.inf for p in top_p])
    inside = (probabilities.cumsum(-1) - probabilities < limits[:, None]).sum(-1).clamp(min=1).minimum(counts)
    return scores.masked_fill(scores < ranked.gather(-1, inside[:, None] - 1), -torch.inf)
