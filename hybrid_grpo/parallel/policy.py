"""The model under training: computes log-probabilities, and takes one optimizer step on a batch."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from hybrid_grpo.algorithm.advantages import SAMPLER_COMPARISON_METRICS, mask_zero_advantage, skipped_entropy
from hybrid_grpo.algorithm.importance import LossInputs
from hybrid_grpo.algorithm.losses import completion_weights, token_metrics
from hybrid_grpo.algorithm.schedule import chord_mu
from hybrid_grpo.arrays import Array
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.distributed import progress
from hybrid_grpo.distributed.holders import rollout_logprobs, store_logprobs, summaries_of
from hybrid_grpo.distributed.memory import Phase, explain_oom
from hybrid_grpo.parallel.balance import MicroBatch, make_micro_batches
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.lm_head import FusedLMHead
from hybrid_grpo.parallel.model.build import PackedGPT
from hybrid_grpo.parallel.model.layers import MicroBatchParams
from hybrid_grpo.parallel.model.linear import keep_stacked_factors
from hybrid_grpo.parallel.optimizer import Optimizer
from hybrid_grpo.parallel.packing import PackedSequence
from hybrid_grpo.parallel.pipeline import schedule_arguments
from hybrid_grpo.parallel.router_replay import without_routes
from hybrid_grpo.records import Metrics, Sample, SFTExample, derive_seed

# (the micro-batch's index, its final hidden states, the lm_head's weight) -> (the loss, a result to return)
type HeadFn[T] = Callable[[int, Tensor, Tensor], tuple[Tensor, T]]
type Logprobs = list[Sequence[float]]  # for each sample, one per token that has a loss


@explain_oom(Phase.FORWARD_BACKWARD)
def run_micro_batches[T](
    model: nn.Module, packed: Sequence[PackedSequence], head_fn: HeadFn[T], *, backward: bool, step: int = 0
) -> list[T]:
    """Run Megatron's pipeline schedule, with each packed sequence as one micro-batch.

    Returns the results of `head_fn` on the last pipeline stage, and nothing on the others. Dropout is applied only with
    `backward`, and is seeded by `step`.
    """

    def forward(indices: Iterator[int], model: nn.Module) -> tuple[Tensor, Callable[[Tensor], tuple[Any, ...]]]:
        progress.advance()
        index = next(indices)
        sequence, results = packed[index], []

        def head(*, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Tensor:
            weight = output_layer.weight if output_weight is None else output_weight
            loss, result = head_fn(index, hidden_states, weight)
            results.append(result)
            return loss

        params = MicroBatchParams(sequence, derive_seed(step, index) if backward else None)
        output = model(
            sequence.tokens[None], sequence.positions[None], None, packed_seq_params=params, output_processor=head
        )
        # Megatron requires a token count. `_sum_gradients` ignores it, as the loss weights already normalise.
        return output, lambda loss: (loss, torch.tensor(0, dtype=torch.int), results[0])

    # Set explicitly, because a reward plugin may have turned gradients off for the whole process.
    with torch.set_grad_enabled(backward), keep_stacked_factors():
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(range(len(packed))),
            model=model,
            num_microbatches=len(packed),
            seq_length=max(len(sequence.tokens) for sequence in packed),
            micro_batch_size=1,
            forward_only=not backward,
            **schedule_arguments(model, [len(sequence.tokens) for sequence in packed]),
        )


@dataclass(frozen=True)
class StepResult:
    metrics: Metrics
    samples: Sequence[Sample]  # with the log-probabilities that later steps on them need


@dataclass(frozen=True)
class MicroBatchResult:
    """The output of one micro-batch. It stays on the device until all micro-batches have run."""

    partial_metrics: dict[str, Tensor]  # summed over all micro-batches, these give the step's metrics
    logprobs: Tensor


@dataclass
class Policy:
    """The model under training, with its optimizer and its reference model.

    Every rank makes the same calls with the step's global batch, and gets the same metrics. A sample's tokens and
    log-probabilities stay with its holder between the calls.
    """

    parallel: ParallelState
    model: PackedGPT
    # A context that provides the reference model: with LoRA, `model` with its adapters off.
    # Enter it before the training pass: with --offload_model, it frees the gradient buffers to make room.
    reference: Callable[[], AbstractContextManager[PackedGPT]] | None
    head: FusedLMHead
    optimizer: Optimizer
    settings: LossSettings
    micro_batch_tokens: int | None
    max_completion_length: int
    version: int = 0  # steps taken, including steps whose update was skipped

    def with_old_logprobs(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Return the samples with `old_logprobs` set. Call this before the weights that sampled them are updated."""
        # Zero-advantage samples can be skipped only without a reference model. With one, the KL term needs every
        # sample's log-probabilities, whether it goes into the reward or into the loss.
        masked_samples = samples if self.reference or self.settings.entropy_coef else mask_zero_advantage(samples)
        return _set_old_logprobs(samples, self._logprobs(self.model, masked_samples))

    def with_ref_logprobs(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Return the samples with `ref_logprobs` set, if there is a reference model."""
        if self.reference is None or all(sample.ref_logprobs is not None for sample in samples):
            return samples
        with self.reference() as reference:
            logprobs = self._logprobs(reference, without_routes(samples))
        return [replace(sample, ref_logprobs=values) for sample, values in zip(samples, logprobs, strict=True)]

    def train_step(
        self, samples: Sequence[Sample], learning_rate: float, sft_examples: Sequence[SFTExample] = ()
    ) -> StepResult:
        """Run the forward and backward passes over the batch, and take one optimizer step.

        Samples whose advantage is 0 have no gradient without a KL or entropy term, and are then not computed.
        """
        samples = self.with_ref_logprobs(samples)
        masked_samples = samples if self._has_kl_loss or self.settings.entropy_coef else mask_zero_advantage(samples)
        comparison = {} if _count_loss_tokens(masked_samples) else self._compare_with_sampler(samples)
        micro_batches = self._make_micro_batches(masked_samples)
        results = self._forward_backward(samples, masked_samples, micro_batches, sft_examples)
        skipped_metrics = {
            "loss": 0.0,
            "entropy": skipped_entropy(samples, masked_samples) / max(_count_loss_tokens(samples), 1),
        }
        metrics = self._reduce_metrics(results, skipped_metrics)
        grad_norm = self.optimizer.step(learning_rate, metrics["loss"])
        self.version += 1
        if samples[0].old_logprobs is None and len(samples[0].steps) > 1:
            # This step was on-policy, so its log-probabilities are the old policy's for later steps on this batch.
            logprobs = self._gather_logprobs(samples, micro_batches, [result.logprobs for result in results])
            samples = _set_old_logprobs(samples, logprobs)
        return StepResult(metrics | comparison | {"grad_norm": grad_norm, "learning_rate": learning_rate}, samples)

    @property
    def _has_kl_loss(self) -> bool:
        return self.reference is not None and not self.settings.kl_in_reward

    def _compare_with_sampler(self, samples: Sequence[Sample]) -> Metrics:
        """Return the metrics that compare the trainer with the sampler, computed on the shortest sample.

        This is for a step that skips all its samples. One sample is enough to reveal wrong weights in the sampler.
        """
        candidates = [sample for sample in samples if sample.loss_tokens]
        if not candidates:
            return {}
        lengths = [
            summary.prompt.tokens + len(each.ids)
            for each, summary in zip(candidates, summaries_of(candidates), strict=True)
        ]
        shortest = [candidates[lengths.index(min(lengths))]]
        logprobs, metrics = self._logprobs(self.model, shortest)[0], {}
        holder = shortest[0].completion.holder or 0
        if holder == self.parallel.world.rank:
            inputs = LossInputs.of(shortest, [0.0], [0], False, torch.device("cpu"))
            by_token = token_metrics(torch.tensor(logprobs), inputs, self.settings)
            metrics = {name: float(by_token[name].mean()) for name in SAMPLER_COMPARISON_METRICS if name in by_token}
        return self.parallel.world.gather(metrics)[holder]

    def _forward_backward(
        self,
        samples: Sequence[Sample],
        masked_samples: Sequence[Sample],
        micro_batches: Sequence[MicroBatch[Sample]],
        sft_examples: Sequence[SFTExample],
    ) -> list[MicroBatchResult]:
        """Accumulate the step's gradients. CHORD's SFT micro-batches follow the samples' in the same schedule."""
        mu = chord_mu(self.settings, self.version) if sft_examples else 0.0
        loss_weights = completion_weights(samples, self.max_completion_length, self.settings)
        loss_weights = [(1 - mu) * weight for weight in loss_weights]
        device = self.parallel.world.device
        fetched = list(samples)
        for micro in micro_batches:
            for index, sample in zip(micro.indices, micro.examples, strict=True):
                fetched[index] = sample
        inputs = [
            LossInputs.of(fetched, loss_weights, micro.indices, self._has_kl_loss, device) for micro in micro_batches
        ]
        packed = [micro.packed for micro in micro_batches]
        packed += [micro.packed for micro in self._make_micro_batches(sft_examples, min_count=0)]
        all_tokens = max(_count_loss_tokens(samples), 1)
        computed_tokens = max(_count_loss_tokens(masked_samples), 1)
        sft_tokens = max(_count_loss_tokens(sft_examples), 1)
        entropy_weight = -(1 - mu) * self.settings.entropy_coef / all_tokens  # a mean over tokens, for any loss type

        def head_fn(index: int, hidden: Tensor, lm_head_weight: Tensor) -> tuple[Tensor, MicroBatchResult]:
            if index < len(inputs):
                output = self.head.loss(hidden, lm_head_weight, packed[index], inputs[index], entropy_weight)
                by_token = {"entropy": output.entropy, **token_metrics(output.logprobs, inputs[index], self.settings)}
                partial_metrics = {
                    name: values.sum() / (computed_tokens if name in SAMPLER_COMPARISON_METRICS else all_tokens)
                    for name, values in by_token.items()
                }
            else:
                output = self.head.supervised_loss(hidden, lm_head_weight, packed[index], mu / sft_tokens)
                partial_metrics = {"chord/sft_loss": -output.logprobs.sum() / sft_tokens}
            partial_metrics |= {"loss": output.loss.detach(), "train/tokens": torch.tensor(packed[index].length)}
            return output.loss, MicroBatchResult(partial_metrics, output.logprobs)

        self.optimizer.zero_grad()
        return run_micro_batches(self.optimizer.ddp, packed, head_fn, backward=True, step=self.version)

    def _logprobs(self, model: PackedGPT, samples: Sequence[Sample]) -> Logprobs:
        """Compute the samples' log-probabilities under `model`, without gradients."""
        micro_batches = make_micro_batches(samples, self.parallel, self.micro_batch_tokens, for_loss=False)
        packed = [micro.packed for micro in micro_batches]

        def head_fn(index: int, hidden: Tensor, lm_head_weight: Tensor) -> tuple[Tensor, Tensor]:
            logprobs = self.head.logprobs(hidden, lm_head_weight, packed[index])
            return logprobs.sum(), logprobs

        return self._gather_logprobs(samples, micro_batches, run_micro_batches(model, packed, head_fn, backward=False))

    def _make_micro_batches[T: (Sample, SFTExample)](
        self, examples: Sequence[T], min_count: int = 1
    ) -> list[MicroBatch[T]]:
        return make_micro_batches(examples, self.parallel, self.micro_batch_tokens, min_count)

    def _gather_logprobs(
        self, samples: Sequence[Sample], micro_batches: Sequence[MicroBatch[Sample]], logprobs: Sequence[Tensor]
    ) -> Logprobs:
        """Return every sample's log-probabilities. `logprobs` is empty except on the last stage."""
        sends = self.parallel.groups.tp_cp.rank() == 0  # the TP and CP ranks of a stage hold the same ones
        computed = _split_logprobs(micro_batches, logprobs) if sends else {}
        return store_logprobs(self.parallel.world, samples, computed)

    def _reduce_metrics(self, results: Sequence[MicroBatchResult], skipped: Metrics) -> Metrics:
        """Sum the metrics over all micro-batches of all replicas, starting from those of the skipped samples."""
        local = [(name, float(value)) for result in results for name, value in result.partial_metrics.items()]
        totals: Metrics = defaultdict(float, skipped)
        for name, value in self._gather_from_replicas(local):
            totals[name] += value
        return dict(totals)

    def _gather_from_replicas[T](self, results: list[T]) -> list[T]:
        """Concatenate all replicas' results. The TP and CP ranks of a stage hold the same ones, so only one sends."""
        return list(chain(*self.parallel.world.gather(results if self.parallel.groups.tp_cp.rank() == 0 else [])))


def _split_logprobs(micro_batches: Sequence[MicroBatch[Sample]], logprobs: Sequence[Tensor]) -> dict[int, Array]:
    """Split each micro-batch's log-probabilities, and return them by the index of their sample."""
    found: dict[int, Array] = {}
    for micro, joined in zip(micro_batches, logprobs, strict=False):
        pieces = joined.cpu().split([sample.loss_tokens for sample in micro.examples])
        for index, piece in zip(micro.indices, pieces, strict=True):
            found[index] = Array("f", bytes(4 * len(piece)))
            torch.frombuffer(found[index], dtype=torch.float32).copy_(piece)
    return found


def _set_old_logprobs(samples: Sequence[Sample], logprobs: Logprobs) -> list[Sample]:
    """Return the samples with `logprobs` as their `old_logprobs`.

    A skipped sample gets the sampler's log-probabilities, in case a resumed run adds a KL term before its last step.
    """
    pairs = zip(samples, logprobs, strict=True)
    return [replace(sample, old_logprobs=values or rollout_logprobs(sample)) for sample, values in pairs]


def _count_loss_tokens(examples: Sequence[Sample | SFTExample]) -> int:
    return sum(example.loss_tokens for example in examples)
