"""The model under training: a batch goes in, and the weights take one optimizer step."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from hybrid_grpo.algorithm.idle import COMPARISONS, idle_entropy, samplers_logprobs, without_idle
from hybrid_grpo.algorithm.objectives import completion_weights, token_metrics
from hybrid_grpo.algorithm.ratios import TokenTerms
from hybrid_grpo.algorithm.schedule import chord_mu
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.parallel.head import FusedHead
from hybrid_grpo.parallel.micro_batches import MicroBatch, own_micro_batches
from hybrid_grpo.parallel.model import PackedGPT
from hybrid_grpo.parallel.optimizer import Optimizer
from hybrid_grpo.parallel.packing import Example
from hybrid_grpo.parallel.passes import run_pass
from hybrid_grpo.parallel.router_replay import without_routes
from hybrid_grpo.runtime.records import Demonstration, Metrics, Sample

type Logprobs = list[tuple[float, ...]]  # for each sample, one per token that has a loss


@dataclass(frozen=True)
class Update:
    metrics: Metrics
    samples: Sequence[Sample]  # with the log-probabilities that later steps on them need


@dataclass(frozen=True)
class Outcome:
    """Of one micro-batch. It stays on the device until the pass is over."""

    shares: dict[str, Tensor]  # a metric is the sum of all micro-batches' shares
    logprobs: Tensor


@dataclass
class Policy:
    """Every rank makes the same calls with the step's whole batch, and gets the same results."""

    grid: Grid
    model: PackedGPT
    # Lends the reference for a pass: with LoRA, `model` with its adapters off. Use it before zero_grad().
    reference: Callable[[], AbstractContextManager[PackedGPT]] | None
    head: FusedHead
    optimizer: Optimizer
    settings: LossSettings
    micro_batch_tokens: int | None
    max_completion_length: int
    version: int = 0  # steps taken, with those whose update was skipped

    def with_old_logprobs(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Call while the weights are still those that sampled."""
        # With a reference they either go into the reward, before there are advantages, or no sample is idle.
        return _with_old(samples, self._logprobs(self.model, samples if self.reference else without_idle(samples)))

    def with_ref_logprobs(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        if self.reference is None or all(sample.ref_logprobs is not None for sample in samples):
            return samples
        with self.reference() as reference:
            logprobs = self._logprobs(reference, without_routes(samples))
        return [replace(sample, ref_logprobs=values) for sample, values in zip(samples, logprobs, strict=True)]

    def update(
        self, samples: Sequence[Sample], learning_rate: float, demonstrations: Sequence[Demonstration] = ()
    ) -> Update:
        samples = self.with_ref_logprobs(samples)
        computed = samples if self._with_kl else without_idle(samples)
        compared = {} if _unmasked(computed) else self._spot_check(samples)
        micro_batches = self._micro_batches(computed)
        outcomes = self._backpropagate(samples, computed, micro_batches, demonstrations)
        of_the_idle = {"loss": 0.0, "entropy": idle_entropy(samples, computed) / max(_unmasked(samples), 1)}
        metrics = self._metrics(outcomes, of_the_idle)
        grad_norm = self.optimizer.step(learning_rate, metrics["loss"])
        self.version += 1
        if samples[0].old_logprobs is None and len(samples[0].steps) > 1:
            # This pass was on-policy, so it has measured the old policy for the steps to come.
            samples = _with_old(samples, self._by_sample(samples, micro_batches, [each.logprobs for each in outcomes]))
        return Update(metrics | compared | {"grad_norm": grad_norm, "learning_rate": learning_rate}, samples)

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
        demonstrations: Sequence[Demonstration],
    ) -> list[Outcome]:
        """The demonstrations' rows follow the samples' in the same pass."""
        mu = chord_mu(self.settings, self.version) if demonstrations else 0.0
        weights = [(1 - mu) * each for each in completion_weights(samples, self.max_completion_length, self.settings)]
        device = self.grid.world.device
        terms = [TokenTerms.of(samples, weights, micro.indices, self._with_kl, device) for micro in micro_batches]
        rows = [micro.row for micro in micro_batches]
        rows += [micro.row for micro in self._micro_batches(demonstrations, least=0)]
        tokens, compared, supervised_tokens = (max(_unmasked(each), 1) for each in (samples, computed, demonstrations))

        def finish(index: int, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Outcome]:
            if index < len(terms):
                output = self.head.loss(hidden, weight, rows[index], terms[index])
                by_token = {"entropy": output.entropy, **token_metrics(output.logprobs, terms[index], self.settings)}
                shares = {name: x.sum() / (compared if name in COMPARISONS else tokens) for name, x in by_token.items()}
            else:
                output = self.head.supervised_loss(hidden, weight, rows[index], mu / supervised_tokens)
                shares = {"chord/sft_loss": -output.logprobs.sum() / supervised_tokens}
            shares |= {"loss": output.loss.detach(), "train/tokens": torch.tensor(rows[index].length)}
            return output.loss, Outcome(shares, output.logprobs)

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

    def _metrics(self, outcomes: Sequence[Outcome], skipped: Metrics) -> Metrics:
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
    return [replace(sample, old_logprobs=values or samplers_logprobs(sample)) for sample, values in pairs]


def _unmasked(examples: Sequence[Example]) -> int:
    return sum(sum(example.loss_mask) for example in examples)
