"""Importance ratios: of the policy to the old policy, and of the old policy to the sampler."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.distributed.holders import rollout_logprobs
from hybrid_grpo.records import Sample

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossInputs:
    """The loss's inputs for each unmasked token, other than its current log-probability."""

    lengths: tuple[int, ...]  # of the completions that the tokens belong to, one after the other
    advantages: Tensor  # [tokens], like the tensors below
    loss_weights: Tensor
    rollout_logprobs: Tensor
    old_logprobs: Tensor | None  # None on-policy, where they equal the current log-probabilities
    ref_logprobs: Tensor | None  # None where the loss has no KL term
    old_is_rollout: bool = False  # whether `old_logprobs` came from the sampler instead of the trainer

    @classmethod
    def of(
        cls,
        batch: Sequence[Sample],
        weights: Sequence[float],
        indices: Sequence[int],
        with_kl: bool,
        device: torch.device,
    ) -> "LossInputs":
        """Build the inputs for the samples at `indices` of a step's batch."""
        samples = [batch[i] for i in indices]
        lengths = tuple(sample.loss_tokens for sample in samples)

        def concatenate(parts: Iterable[Sequence[float] | None]) -> Tensor:
            return torch.tensor(np.concatenate([(), *(part or () for part in parts)], dtype=np.float32), device=device)

        def repeat(values: Sequence[float]) -> Tensor:
            return torch.tensor(np.array(values, np.float32).repeat(np.array(lengths, np.int64)), device=device)

        return cls(
            lengths,
            repeat([sample.advantage for sample in samples]),
            repeat([weights[i] for i in indices]),
            concatenate(map(rollout_logprobs, samples)),
            None if batch[0].old_logprobs is None else concatenate(sample.old_logprobs for sample in samples),
            concatenate(sample.ref_logprobs for sample in samples) if with_kl else None,
            batch[0].old_is_rollout,
        )

    def __getitem__(self, tokens: slice | Tensor) -> "LossInputs":
        """Select some tokens. `lengths` is not updated, so use this only for a loss that doesn't couple tokens."""
        old, ref = (None if values is None else values[tokens] for values in (self.old_logprobs, self.ref_logprobs))
        parts = self.advantages[tokens], self.loss_weights[tokens], self.rollout_logprobs[tokens]
        return LossInputs(self.lengths, *parts, old, ref, self.old_is_rollout)

    def old(self, logprobs: Tensor) -> Tensor:
        """Return the old policy's log-probabilities, given the current policy's."""
        return logprobs.detach() if self.old_logprobs is None else self.old_logprobs

    def per_completion(self, reduce: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """Reduce `values` over each completion, and repeat the result for each of its tokens.

        This uses no atomic adds, so the ranks of a TP group get bit-identical results.
        """
        if not self.lengths:
            return values
        return torch.cat([reduce(part).expand_as(part) for part in values.split(list(self.lengths))])


@dataclass(frozen=True)
class Correction:
    """One value of --rollout_importance_sampling_mode."""

    reduce: Callable[[Tensor], Tensor] | None  # token log-ratios -> the completion's log-ratio; None for token level
    masks_outliers: bool  # a weight that is out of bounds becomes 0, instead of being clamped
    keeps_token_weights: bool = False  # the completion's weight only decides the mask


CORRECTIONS = {
    "token_truncate": Correction(None, masks_outliers=False),
    "token_mask": Correction(None, masks_outliers=True),
    "sequence_truncate": Correction(torch.mean, masks_outliers=False),
    "sequence_mask": Correction(torch.mean, masks_outliers=True, keeps_token_weights=True),
    "sequence_product_truncate": Correction(torch.sum, masks_outliers=False),  # these two are TRL's sequence modes
    "sequence_product_mask": Correction(torch.sum, masks_outliers=True),
}


def couples_tokens(inputs: LossInputs, settings: LossSettings) -> bool:
    """Return whether a token's gradient depends on the other tokens of its completion."""
    mode = settings.rollout_importance_sampling_mode
    if mode and CORRECTIONS[mode].reduce:
        return True
    # On-policy, every ratio is 1. If a completion's tokens are also weighted equally, the sequence-level ratio has the
    # same gradient as the token-level ratios.
    return settings.importance_sampling_level != "token" and bool(mode or inputs.old_logprobs is not None)


def policy_ratios(logprobs: Tensor, inputs: LossInputs, settings: LossSettings) -> Tensor:
    """Return each token's ratio of the policy to the old policy, at --importance_sampling_level."""
    log_ratios, level = logprobs - inputs.old(logprobs), settings.importance_sampling_level
    if level == "token" or not couples_tokens(inputs, settings):
        return log_ratios.exp()
    means = inputs.per_completion(torch.mean, log_ratios)
    return (means if level == "sequence" else means.detach() + (logprobs - logprobs.detach())).exp()


def rollout_weights(logprobs: Tensor, inputs: LossInputs, settings: LossSettings) -> Tensor:
    """Return each token's importance weight of the old policy to the sampler. The weights have no gradient."""
    assert settings.rollout_importance_sampling_mode
    correction = CORRECTIONS[settings.rollout_importance_sampling_mode]
    low, high = settings.rollout_importance_sampling_floor, settings.rollout_importance_sampling_threshold
    log_ratios = (inputs.old(logprobs) - inputs.rollout_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    weights = (inputs.per_completion(correction.reduce, log_ratios) if correction.reduce else log_ratios).exp()
    if not correction.masks_outliers:
        return weights.clamp(low, high)
    kept_weights = log_ratios.exp() if correction.keeps_token_weights else weights
    return torch.where((low <= weights) & (weights <= high), kept_weights, 0.0)
