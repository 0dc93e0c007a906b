"""With no KL term, a completion whose advantage is 0 has no loss and no gradient, so no pass need compute it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from hybrid_grpo.runtime.records import Sample

# Metrics that compare the trainer with the sampler. They are means over the tokens that the trainer computed.
COMPARISONS = ("rollout/logprob_gap", "rollout_correction/is_weight_mean")


def without_idle(samples: Sequence[Sample]) -> list[Sample]:
    """The idle ones keep their places, all masked. Take the loss's normalisers from `samples`, not from these."""
    return [sample if sample.advantage else replace(sample, filtered=True) for sample in samples]


def samplers_logprobs(sample: Sample) -> tuple[float, ...]:
    """One per token that has a loss."""
    return tuple(compress(sample.completion.logprobs, sample.loss_mask))


def idle_entropy(samples: Sequence[Sample], computed: Sequence[Sample]) -> float:
    """The summed entropy of the skipped tokens, estimated by the surprise of each at being drawn.

    To leave them out would hide a collapse: it is where entropy is low that a group's rewards are all equal.
    """
    return -sum(sum(samplers_logprobs(sample)) for sample, kept in zip(samples, computed, strict=True) if kept.filtered)
