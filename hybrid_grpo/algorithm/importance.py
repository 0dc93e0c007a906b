"""Importance ratios: of the policy to the old policy, and of the old policy to the sampler."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.records import Sample

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class TokenTerms:
    """What the loss knows of each token besides its log-probability. Masked tokens are not among them."""

    lengths: tuple[int, ...]  # of the completions that the tokens belong to, one after the other
    advantages: Tensor  # this and the rest are [tokens]
    weights: Tensor
    rollout_logprobs: Tensor
    old_logprobs: Tensor | None  # None on-policy, where they are the current ones
    ref_logprobs: Tensor | None  # None where the loss has no KL term
    old_is_rollout: bool = False

    @classmethod
    def of(
        cls,
        batch: Sequence[Sample],
        weights: Sequence[float],
        indices: Sequence[int],
        with_kl: bool,
        device: torch.device,
    ) -> "TokenTerms":
        """For the samples at `indices` of a step's batch."""
        samples = [batch[i] for i in indices]
        lengths = tuple(sum(sample.loss_mask) for sample in samples)

        def joined(parts: Iterable[Iterable[float] | None]) -> Tensor:
            return torch.tensor([value for part in parts for value in part or ()], dtype=torch.float32, device=device)

        return cls(
            lengths,
            joined([sample.advantage] * length for sample, length in zip(samples, lengths, strict=True)),
            joined([weights[i]] * length for i, length in zip(indices, lengths, strict=True)),
            joined(compress(sample.completion.logprobs, sample.loss_mask) for sample in samples),
            None if batch[0].old_logprobs is None else joined(sample.old_logprobs for sample in samples),
            joined(sample.ref_logprobs for sample in samples) if with_kl else None,
            batch[0].old_is_rollout,
        )

    def __getitem__(self, rows: slice | Tensor) -> "TokenTerms":
        """`lengths` stays, so only a loss that doesn't couple tokens can take a part."""
        old, ref = (None if values is None else values[rows] for values in (self.old_logprobs, self.ref_logprobs))
        parts = self.advantages[rows], self.weights[rows], self.rollout_logprobs[rows]
        return TokenTerms(self.lengths, *parts, old, ref, self.old_is_rollout)

    def old(self, logprobs: Tensor) -> Tensor:
        return logprobs.detach() if self.old_logprobs is None else self.old_logprobs

    def per_completion(self, reduce: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """Gives each token its completion's result. No atomic adds, so the ranks of a TP group get the same bits."""
        if not self.lengths:
            return values
        return torch.cat([reduce(part).expand_as(part) for part in values.split(list(self.lengths))])


@dataclass(frozen=True)
class Correction:
    """A --rollout_importance_sampling_mode."""

    reduce: Callable[[Tensor], Tensor] | None  # from a completion's log-ratios to its own; None judges each token
    masks: bool  # a weight out of bounds becomes 0, and not the bound
    keeps_token_weights: bool = False  # the completion's weight only decides the mask


CORRECTIONS = {
    "token_truncate": Correction(None, masks=False),
    "token_mask": Correction(None, masks=True),
    "sequence_truncate": Correction(torch.mean, masks=False),
    "sequence_mask": Correction(torch.mean, masks=True, keeps_token_weights=True),
    "sequence_product_truncate": Correction(torch.sum, masks=False),  # these two are TRL's sequence modes
    "sequence_product_mask": Correction(torch.sum, masks=True),
}


def couples_tokens(terms: TokenTerms, settings: LossSettings) -> bool:
    """Whether a token's gradient depends on the other tokens of its completion."""
    mode = settings.rollout_importance_sampling_mode
    if mode and CORRECTIONS[mode].reduce:
        return True
    # On-policy every ratio is 1, and a completion's has the gradient of its tokens' if those count equally.
    return settings.importance_sampling_level != "token" and bool(mode or terms.old_logprobs is not None)


def policy_ratios(logprobs: Tensor, terms: TokenTerms, settings: LossSettings) -> Tensor:
    log_ratios, level = logprobs - terms.old(logprobs), settings.importance_sampling_level
    if level == "token" or not couples_tokens(terms, settings):
        return log_ratios.exp()
    means = terms.per_completion(torch.mean, log_ratios)
    return (means if level == "sequence" else means.detach() + (logprobs - logprobs.detach())).exp()


def rollout_weights(logprobs: Tensor, terms: TokenTerms, settings: LossSettings) -> Tensor:
    """They have no gradient."""
    assert settings.rollout_importance_sampling_mode
    correction = CORRECTIONS[settings.rollout_importance_sampling_mode]
    low, high = settings.rollout_importance_sampling_floor, settings.rollout_importance_sampling_threshold
    log_ratios = (terms.old(logprobs) - terms.rollout_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    judged = (terms.per_completion(correction.reduce, log_ratios) if correction.reduce else log_ratios).exp()
    if not correction.masks:
        return judged.clamp(low, high)
    kept = log_ratios.exp() if correction.keeps_token_weights else judged
    return torch.where((low <= judged) & (judged <= high), kept, 0.0)
