"""The model under training: a batch goes in, and the weights take one optimizer step."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import batched

import torch
from torch import Tensor

from hybrid_grpo.algorithm.batching import share
from hybrid_grpo.algorithm.objectives import LOSS_TYPES, TokenTerms, is_clipped, kl_estimate
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.parallel.head import FusedHead, HeadOutput
from hybrid_grpo.parallel.model import PackedGPT
from hybrid_grpo.parallel.optimizer import Optimizer
from hybrid_grpo.parallel.packing import PackedRow, pack
from hybrid_grpo.parallel.passes import run_pass
from hybrid_grpo.runtime.records import Metrics, Sample

SUMMED_METRICS = ("loss", "train/tokens")  # the others are means over completion tokens


@dataclass(frozen=True)
class MicroBatch:
    row: PackedRow
    advantages: Tensor  # these three are [completion tokens]
    weights: Tensor
    rollout_logprobs: Tensor


@dataclass
class Policy:
    grid: Grid
    model: PackedGPT
    # Lends the reference for a pass: with LoRA, `model` with its adapters off. Use it before zero_grad().
    reference: Callable[[], AbstractContextManager[PackedGPT]] | None
    head: FusedHead
    optimizer: Optimizer
    settings: LossSettings
    micro_batch_size: int  # completions
    max_completion_length: int
    version: int = 0  # optimizer steps taken

    def update(self, batch: Sequence[Sample], learning_rate: float) -> Metrics:
        """Every rank passes the step's whole batch, and gets the same metrics."""
        micro_batches = self._micro_batches(batch)
        references = self._reference_logprobs([micro.row for micro in micro_batches])

        def finish(index: int, hidden: Tensor, weight: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            micro = micro_batches[index]
            # The batch was sampled from these very weights, so the old policy needs no pass.
            terms = TokenTerms(micro.advantages, micro.weights, None, references[index] if references else None)
            output = self.head.loss(hidden, weight, micro.row, terms)
            return output.loss, self._sums(micro, terms, output)

        self.optimizer.zero_grad()
        rows = [micro.row for micro in micro_batches]
        sums = run_pass(self.optimizer.ddp, rows, finish, backward=True, step=self.version)
        grad_norm = self.optimizer.step(learning_rate)
        self.version += 1
        return {**self._metrics(sums, batch), "grad_norm": grad_norm, "learning_rate": learning_rate}

    def _micro_batches(self, batch: Sequence[Sample]) -> list[MicroBatch]:
        """This replica's share. With none it still runs one empty row, to take part in the collectives."""
        lengths = [len(sample.completion.ids) for sample in batch]
        weights = LOSS_TYPES[self.settings.loss_type].weights(lengths, self.max_completion_length)
        mine = share(range(len(batch)), self.grid.groups.dp.rank(), self.grid.groups.dp.size())
        return [
            self._micro_batch([batch[i] for i in indices], [weights[i] for i in indices])
            for indices in list(batched(mine, self.micro_batch_size)) or [()]
        ]

    def _micro_batch(self, samples: Sequence[Sample], weights: Sequence[float]) -> MicroBatch:
        device = self.grid.world.device
        row = pack(samples, self.grid.groups.tp.size() if self.grid.sequence_parallel else 1, device)
        per_token = [
            (sample.advantage, weight, logprob)
            for sample, weight in zip(samples, weights, strict=True)
            for logprob in sample.completion.logprobs
        ]
        return MicroBatch(row, *torch.tensor(per_token, dtype=torch.float32, device=device).view(-1, 3).T.contiguous())

    def _reference_logprobs(self, rows: Sequence[PackedRow]) -> list[Tensor]:
        def finish(index: int, hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
            logprobs = self.head.logprobs(hidden, weight, rows[index])
            return logprobs.sum(), logprobs

        if self.reference is None:
            return []
        with self.reference() as reference:
            return run_pass(reference, rows, finish, backward=False)

    def _sums(self, micro: MicroBatch, terms: TokenTerms, output: HeadOutput) -> dict[str, Tensor]:
        sums = {
            "loss": output.loss.detach(),
            "train/tokens": torch.tensor(len(micro.row.tokens)),
            "entropy": output.entropy.sum(),
            "clip_ratio/region_mean": is_clipped(output.logprobs, terms, self.settings).sum(),
            "rollout/logprob_gap": (output.logprobs - micro.rollout_logprobs).abs().sum(),
        }
        if terms.ref_logprobs is not None:
            sums["kl"] = kl_estimate(output.logprobs, terms.ref_logprobs).sum()
        return sums

    def _metrics(self, sums: Sequence[dict[str, Tensor]], batch: Sequence[Sample]) -> Metrics:
        # The last stage's TP ranks all hold the same sums.
        mine = {name: float(sum(part[name] for part in sums)) for name in sums[0]} if sums else {}
        replicas = [found for found in self.grid.world.gather(mine if self.grid.groups.tp.rank() == 0 else {}) if found]
        tokens = sum(len(sample.completion.ids) for sample in batch)
        return {
            name: sum(replica[name] for replica in replicas) / (1 if name in SUMMED_METRICS else tokens)
            for name in replicas[0]
        }
