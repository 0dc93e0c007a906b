"""The model under training: a batch goes in, and the weights take one optimizer step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from hybrid_grpo.algorithm.advantages import COMPARISONS, rollout_logprobs, skipped_entropy, without_zero_advantage
from hybrid_grpo.algorithm.importance import TokenTerms
from hybrid_grpo.algorithm.losses import completion_weights, token_metrics
from hybrid_grpo.algorithm.schedule import chord_mu
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.distributed import progress
from hybrid_grpo.distributed.memory import Phase, explaining_memory
from hybrid_grpo.parallel.balance import MicroBatch, own_micro_batches
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.lm_head import FusedLMHead
from hybrid_grpo.parallel.model.build import PackedGPT
from hybrid_grpo.parallel.model.layers import RowParams
from hybrid_grpo.parallel.optimizer import Optimizer
from hybrid_grpo.parallel.packing import Example, PackedRow
from hybrid_grpo.parallel.router_replay import without_routes
from hybrid_grpo.records import Metrics, Sample, SFTExample, derive_seed

# (the row's index, its final hidden states, the output weight) -> (a loss to back-propagate, a result to keep)
type Finish[T] = Callable[[int, Tensor, Tensor], tuple[Tensor, T]]


@explaining_memory(Phase.PASS)
def run_pass[T](
    model: nn.Module, rows: Sequence[PackedRow], finish: Finish[T], *, backward: bool, step: int = 0
) -> list[T]:
    """One micro-batch per row. Only the last stage gets results. Dropout needs `backward`, and follows from `step`."""

    def forward(indices: Iterator[int], model: nn.Module) -> tuple[Tensor, Callable[[Tensor], tuple[Any, ...]]]:
        progress.advance()
        index = next(indices)
        row, kept = rows[index], []

        def head(*, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Tensor:
            loss, result = finish(index, hidden_states, output_layer.weight if output_weight is None else output_weight)
            kept.append(result)
            return loss

        params = RowParams(row, derive_seed(step, index) if backward else None)
        output = model(row.tokens[None], row.positions[None], None, packed_seq_params=params, output_processor=head)
        # The token count is part of Megatron's protocol; nothing is divided by it.
        return output, lambda loss: (loss, torch.tensor(0, dtype=torch.int), kept[0])

    # Set here whatever it was: a reward plugin may have turned gradients off for the whole process.
    with torch.set_grad_enabled(backward):
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(range(len(rows))),
            model=model,
            num_microbatches=len(rows),
            seq_length=max(len(row.tokens) for row in rows),  # stages tell each other the real lengths
            micro_batch_size=1,
            forward_only=not backward,
        )


type Logprobs = list[tuple[float, ...]]  # for each sample, one per token that has a loss


@dataclass(frozen=True)
class StepResult:
    metrics: Metrics
    samples: Sequence[Sample]  # with the log-probabilities that later steps on them need


@dataclass(frozen=True)
class MicroBatchResult:
    """Of one micro-batch. It stays on the device until the pass is over."""

    shares: dict[str, Tensor]  # a metric is the sum of all micro-batches' shares
    logprobs: Tensor


@dataclass
class Policy:
    """Every rank makes the same calls with the step's whole batch, and gets the same results."""

    grid: ParallelState
    model: PackedGPT
    # Lends the reference for a pass: with LoRA, `model` with its adapters off. Use it before zero_grad().
    reference: Callable[[], AbstractContextManager[PackedGPT]] | None
    head: FusedLMHead
    optimizer: Optimizer
    settings: LossSettings
    micro_batch_tokens: int | None
    max_completion_length: int
    version: int = 0  # steps taken, with those whose update was skipped

    def with_old_logprobs(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Call while the weights are still those that sampled."""
        # With a reference they either go into the reward, before there are advantages, or no sample is idle.
        return _with_old(
            samples, self._logprobs(self.model, samples if self.reference else without_zero_advantage(samples))
        )

    def with_ref_logprobs(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        if self.reference is None or all(sample.ref_logprobs is not None for sample in samples):
            return samples
        with self.reference() as reference:
            logprobs = self._logprobs(reference, without_routes(samples))
        return [replace(sample, ref_logprobs=values) for sample, values in zip(samples, logprobs, strict=True)]

    def train_step(
        self, samples: Sequence[Sample], learning_rate: float, sft_examples: Sequence[SFTExample] = ()
    ) -> StepResult:
        samples = self.with_ref_logprobs(samples)
        computed = samples if self._with_kl else without_zero_advantage(samples)
        compared = {} if _unmasked(computed) else self._spot_check(samples)
        micro_batches = self._micro_batches(computed)
        outcomes = self._backpropagate(samples, computed, micro_batches, sft_examples)
        of_the_idle = {"loss": 0.0, "entropy": skipped_entropy(samples, computed) / max(_unmasked(samples), 1)}
        metrics = self._metrics(outcomes, of_the_idle)
        grad_norm = self.optimizer.step(learning_rate, metrics["loss"])
        self.version += 1
        if samples[0].old_logprobs is None and len(samples[0].steps) > 1:
            # This pass was on-policy, so it has measured the old policy for the steps to come.
            samples = _with_old(samples, self._by_sample(samples, micro_batches, [each.logprobs for each in outcomes]))
        return StepResult(metrics | compared | {"grad_norm": grad_norm, "learning_rate": learning_rate}, samples)

    @property
    def _with_kl(self) -> bool:
        return self.reference is not None and not self.settings.kl_in_reward

    def _spot_check(self, samples: Sequence[Sample]) -> Metrics:
        """For a step that trains on nothing: one completion still shows a sampler whose weights are wrong."""
        candidates = [sample for sample in samples if any(sample.loss_mask)]
        if not candidates:
            return {}
        shortest = [min(candidates, key=lambda sample: len(sample.prompt_ids) + len(sample.ids))]
        terms = TokenTerms.of(shortest, [0.0], [0], False, torch.device("cpu"))
        by_token = token_metrics(torch.tensor(self._logprobs(self.model, shortest)[0]), terms, self.settings)
        return {name: float(values.mean()) for name, values in by_token.items() if name in COMPARISONS}

    def _backpropagate(
        self,
        samples: Sequence[Sample],
        computed: Sequence[Sample],
        micro_batches: Sequence[MicroBatch],
        sft_examples: Sequence[SFTExample],
    ) -> list[MicroBatchResult]:
        """The demonstrations' rows follow the samples' in the same pass."""
        mu = chord_mu(self.settings, self.version) if sft_examples else 0.0
        weights = [(1 - mu) * each for each in completion_weights(samples, self.max_completion_length, self.settings)]
        device = self.grid.world.device
        terms = [TokenTerms.of(samples, weights, micro.indices, self._with_kl, device) for micro in micro_batches]
        rows = [micro.row for micro in micro_batches]
        rows += [micro.row for micro in self._micro_batches(sft_examples, least=0)]
        tokens, compared, supervised_tokens = (max(_unmasked(each), 1) for each in (samples, computed, sft_examples))

        def finish(index: int, hidden: Tensor, weight: Tensor) -> tuple[Tensor, MicroBatchResult]:
            if index < len(terms):
                output = self.head.loss(hidden, weight, rows[index], terms[index])
                by_token = {"entropy": output.entropy, **token_metrics(output.logprobs, terms[index], self.settings)}
                shares = {name: x.sum() / (compared if name in COMPARISONS else tokens) for name, x in by_token.items()}
            else:
                output = self.head.supervised_loss(hidden, weight, rows[index], mu / supervised_tokens)
                shares = {"chord/sft_loss": -output.logprobs.sum() / supervised_tokens}
            shares |= {"loss": output.loss.detach(), "train/tokens": torch.tensor(rows[index].length)}
            return output.loss, MicroBatchResult(shares, output.logprobs)

        self.optimizer.zero_grad()
        return run_pass(self.optimizer.ddp, rows, finish, backward=True, step=self.version)

    def _logprobs(self, model: PackedGPT, samples: Sequence[Sample]) -> Logprobs:
        micro_batches = self._micro_batches(samples)
        rows = [micro.row for micro in micro_batches]

        def finish(index: int, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            logprobs = self.head.logprobs(hidden, weight, rows[index])
            return logprobs.sum(), logprobs

        return self._by_sample(samples, micro_batches, run_pass(model, rows, finish, backward=False))

    def _micro_batches(self, examples: Sequence[Example], least: int = 1) -> list[MicroBatch]:
        return own_micro_batches(examples, self.grid, self.micro_batch_tokens, least)

    def _by_sample(
        self, samples: Sequence[Sample], micro_batches: Sequence[MicroBatch], logprobs: Sequence[Tensor]
    ) -> Logprobs:
        """Only the last stage has `logprobs`."""
        mine: dict[int, tuple[float, ...]] = {}
        for micro, joined in zip(micro_batches, logprobs, strict=False):
            pieces = joined.cpu().split([sum(samples[i].loss_mask) for i in micro.indices])
            mine |= {i: tuple(piece.tolist()) for i, piece in zip(micro.indices, pieces, strict=True)}
        everyone = dict(self._from_replicas(list(mine.items())))
        return [everyone.get(i, ()) for i in range(len(samples))]

    def _metrics(self, outcomes: Sequence[MicroBatchResult], skipped: Metrics) -> Metrics:
        mine = [(name, float(share)) for outcome in outcomes for name, share in outcome.shares.items()]
        totals: Metrics = defaultdict(float, skipped)
        for name, share in self._from_replicas(mine):
            totals[name] += share
        return dict(totals)

    def _from_replicas[T](self, results: list[T]) -> list[T]:
        """The TP and CP ranks of a stage all hold the same results, so one speaks for them."""
        return list(chain(*self.grid.world.gather(results if self.grid.groups.tp_cp.rank() == 0 else [])))


def _with_old(samples: Sequence[Sample], logprobs: Logprobs) -> list[Sample]:
    """A skipped sample gets the sampler's, in case a resume adds a KL term while it still has steps to come."""
    pairs = zip(samples, logprobs, strict=True)
    return [replace(sample, old_logprobs=values or rollout_logprobs(sample)) for sample, values in pairs]


def _unmasked(examples: Sequence[Example]) -> int:
    return sum(sum(example.loss_mask) for example in examples)
