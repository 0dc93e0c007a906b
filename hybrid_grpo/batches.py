"""Turns a generation's scored groups into the batches that optimizer steps train on."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from statistics import fmean
from typing import TYPE_CHECKING

from hybrid_grpo.algorithm.advantages import advantages
from hybrid_grpo.config.resolved import ResolvedSettings
from hybrid_grpo.distributed.holders import rollout_logprobs, total
from hybrid_grpo.records import Batch, Metrics, Sample, ScoredGroup, samples_of
from hybrid_grpo.reporting.metrics import dataset_metrics, group_metrics, rewards_by_data_source

if TYPE_CHECKING:
    from hybrid_grpo.parallel.policy import Policy


def samples_with_advantages(
    groups: Sequence[ScoredGroup], policy: "Policy", settings: ResolvedSettings
) -> list[Sample]:
    """Return a sample with its advantage for each completion. --kl_in_reward takes the KL off the reward first."""
    samples: Sequence[Sample] = samples_of(groups)
    scores = [sample.score for sample in samples]
    if settings.batch.async_generate or settings.batch.partial_rollouts:  # the weights that sampled these are gone
        samples = [replace(sample, old_logprobs=rollout_logprobs(sample), old_is_rollout=True) for sample in samples]
    elif settings.loss.kl_in_reward:
        samples = policy.with_old_logprobs(samples)
    if settings.loss.kl_in_reward:
        samples = policy.with_ref_logprobs(samples)
        scores = [
            score if score.total is None else replace(score, total=score.total - settings.loss.beta * _kl(sample))
            for sample, score in zip(samples, scores, strict=True)
        ]
    weights = settings.rewards.weights(len(scores[0].rewards))
    values = advantages(list(batched(scores, settings.batch.num_generations)), weights, settings.loss)
    return [replace(sample, advantage=value) for sample, value in zip(samples, values, strict=True)]


def make_batches(
    samples: Sequence[Sample],
    groups: Sequence[ScoredGroup],
    first_step: int,
    policy: "Policy",
    settings: ResolvedSettings,
) -> list[Batch]:
    """Cut the samples into batches, and give each batch its steps, its old log-probabilities and its reward metrics.

    The batches are trained on in order, and then again for each further one of --num_iterations.
    """
    size, iterations = settings.batch.global_batch_size, settings.batch.num_iterations
    kls = [_kl(sample) for sample in samples] if settings.loss.kl_in_reward else []
    if settings.loss.overlong_filter:
        samples = [_mask_out(each) if each.completion.finish_reason == "length" else each for each in samples]
    # The first batch's training pass gives its old log-probabilities for free, unless dropout disturbs that pass.
    first_needing_old_pass = 0 if settings.model.lora_dropout and iterations > 1 else size
    if samples[first_needing_old_pass:] and samples[0].old_logprobs is None:
        samples = [*samples[:first_needing_old_pass], *policy.with_old_logprobs(samples[first_needing_old_pass:])]

    count, batches = len(samples) // size, []
    for index, members in enumerate(batched(samples, size)):
        steps = tuple(range(first_step + index, first_step + count * iterations, count))
        ids = {sample.group for sample in members}
        metrics = reward_metrics([scored for scored in groups if scored.group.id in ids], settings)
        if kls:
            metrics["kl"] = fmean(kls[index * size : (index + 1) * size])
            if "reward" in metrics:
                metrics["reward"] -= settings.loss.beta * metrics["kl"]
        batches.append(Batch(tuple(replace(sample, steps=steps) for sample in members), metrics))
    return batches


def reward_metrics(groups: Sequence[ScoredGroup], settings: ResolvedSettings) -> Metrics:
    """Return the groups' reward and length metrics, also by data source, and by dataset if there are several."""
    by_dataset = dataset_metrics(groups) if len(settings.data.dataset) > 1 else {}
    return group_metrics(groups) | by_dataset | rewards_by_data_source(groups)


def _kl(sample: Sample) -> float:
    """Estimate the completion's KL divergence from the reference, summed over its tokens."""
    assert sample.old_logprobs is not None and sample.ref_logprobs is not None
    return total(sample.old_logprobs) - total(sample.ref_logprobs)


def _mask_out(sample: Sample) -> Sample:
    """Exclude all of a sample's tokens from the loss, and drop the log-probabilities that they had."""
    logprobs = None if sample.old_logprobs is None else ()
    return replace(sample, filtered=True, old_logprobs=logprobs, ref_logprobs=logprobs)
