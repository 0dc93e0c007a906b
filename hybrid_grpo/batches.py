"""A generation, all that is sampled at once: from scored groups to the batches of the steps that train on it."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from statistics import fmean
from typing import Protocol

from hybrid_grpo.algorithm.advantages import advantages, rollout_logprobs
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.records import Batch, Metrics, Sample, ScoredGroup, samples_of
from hybrid_grpo.reporting.metrics import dataset_metrics, group_metrics


class Measurer(Protocol):
    """The policy's forward passes."""

    def with_old_logprobs(self, samples: Sequence[Sample]) -> Sequence[Sample]: ...

    def with_ref_logprobs(self, samples: Sequence[Sample]) -> Sequence[Sample]: ...


def into_batches(groups: Sequence[ScoredGroup], first_step: int, policy: Measurer, settings: Settings) -> list[Batch]:
    """The batches take their turns, and then again for each further iteration."""
    size, iterations = settings.batch.global_batch_size, settings.batch.num_iterations
    assert size
    samples = _with_advantages(groups, policy, settings)
    drifts = [_drift(sample) for sample in samples] if settings.loss.kl_in_reward else []
    if settings.loss.overlong_filter:
        samples = [_filtered(each) if each.completion.finish_reason == "length" else each for each in samples]
    # The first batch's own training pass measures its old policy, unless dropout disturbs that pass.
    on_policy = 0 if settings.model.lora_dropout and iterations > 1 else size
    if samples[on_policy:] and samples[0].old_logprobs is None:
        samples = [*samples[:on_policy], *policy.with_old_logprobs(samples[on_policy:])]

    count, batches = len(samples) // size, []
    for index, members in enumerate(batched(samples, size)):
        steps = tuple(range(first_step + index, first_step + count * iterations, count))
        ids = {sample.group for sample in members}
        metrics = reward_metrics([group for group in groups if group.group.id in ids], settings)
        if drifts:
            metrics["kl"] = fmean(drifts[index * size : (index + 1) * size])
            if "reward" in metrics:
                metrics["reward"] -= settings.loss.beta * metrics["kl"]
        batches.append(Batch(tuple(replace(sample, steps=steps) for sample in members), metrics))
    return batches


def reward_metrics(groups: Sequence[ScoredGroup], settings: Settings) -> Metrics:
    return group_metrics(groups) | (dataset_metrics(groups) if len(settings.data.dataset) > 1 else {})


def _with_advantages(groups: Sequence[ScoredGroup], policy: Measurer, settings: Settings) -> list[Sample]:
    samples: Sequence[Sample] = samples_of(groups)
    scores = [sample.score for sample in samples]
    if settings.batch.async_generate:
        samples = [_with_samplers_logprobs(sample) for sample in samples]
    elif settings.loss.kl_in_reward:
        samples = policy.with_old_logprobs(samples)
    if settings.loss.kl_in_reward:
        samples = policy.with_ref_logprobs(samples)
        scores = [
            score if score.total is None else replace(score, total=score.total - settings.loss.beta * _drift(sample))
            for sample, score in zip(samples, scores, strict=True)
        ]
    weights = settings.rewards.reward_weights or [1.0] * len(scores[0].rewards)
    values = advantages(list(batched(scores, settings.batch.num_generations)), weights, settings.loss)
    return [replace(sample, advantage=value) for sample, value in zip(samples, values, strict=True)]


def _with_samplers_logprobs(sample: Sample) -> Sample:
    """The trainer no longer has the weights that sampled it."""
    return replace(sample, old_logprobs=rollout_logprobs(sample), old_is_rollout=True)


def _drift(sample: Sample) -> float:
    """An estimate of the whole completion's KL from the reference."""
    assert sample.old_logprobs is not None and sample.ref_logprobs is not None
    return sum(old - ref for old, ref in zip(sample.old_logprobs, sample.ref_logprobs, strict=True))


def _filtered(sample: Sample) -> Sample:
    """Log-probabilities that were taken go with the tokens."""
    nothing = None if sample.old_logprobs is None else ()
    return replace(sample, filtered=True, old_logprobs=nothing, ref_logprobs=nothing)
