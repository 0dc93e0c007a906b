"""The output layer: from hidden states to log-probabilities and the loss, without the logits."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region
from torch import Tensor

from hybrid_grpo.algorithm.objectives import LOSS_TYPES, TokenTerms, clipped_surrogate, token_losses
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.parallel.packing import PackedRow
from hybrid_grpo.resharding.model_layouts import vocab_rows
from hybrid_grpo_kernels.backends import resolve_backend
from hybrid_grpo_kernels.objectives import ClippedLoss, Objective, from_function
from hybrid_grpo_kernels.sweep import Head, VocabShard, sweep, token_stats


@dataclass(frozen=True)
class HeadOutput:
    loss: Tensor  # a scalar, to be back-propagated as it is
    logprobs: Tensor  # [completion tokens]
    entropy: Tensor  # [completion tokens]


class FusedHead:
    def __init__(self, grid: Grid, vocab: int, temperature: float, settings: LossSettings) -> None:
        tp = grid.groups.tp
        ids = vocab_rows(vocab, tp.rank(), tp.size())
        self._grid, self._temperature, self._settings = grid, temperature, settings
        self._shard = VocabShard(ids.start, len(ids), tp if tp.size() > 1 else None)
        self._backend = resolve_backend(settings.loss_backend, grid.world.device)

    def logprobs(self, hidden: Tensor, weight: Tensor, row: PackedRow) -> Tensor:
        return token_stats(self._predicting(hidden, row), self._head(weight), row.targets).logprobs

    def loss(self, hidden: Tensor, weight: Tensor, row: PackedRow, terms: TokenTerms) -> HeadOutput:
        inputs = (self._predicting(hidden, row), weight, self._head(weight), row.targets, self._objective(terms))
        return HeadOutput(*_LossIntoMainGrad.apply(*inputs))

    def _head(self, weight: Tensor) -> Head:
        return Head(weight.detach(), self._shard, self._temperature, self._backend)

    def _predicting(self, hidden: Tensor, row: PackedRow) -> Tensor:
        """[row, 1, hidden] -> [completion tokens, hidden]. Backward, this sums the vocabulary shards' gradients."""
        tp = self._grid.groups.tp
        if self._grid.sequence_parallel:
            whole = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True, group=tp)
        else:
            whole = copy_to_tensor_model_parallel_region(hidden, group=tp)
        return whole.squeeze(1)[row.predictors]

    def _objective(self, terms: TokenTerms) -> Objective:
        settings = self._settings
        if self._backend == "triton" and LOSS_TYPES[settings.loss_type].policy_term is clipped_surrogate:
            tensors = (terms.advantages, terms.weights, terms.old_logprobs, terms.ref_logprobs)
            return ClippedLoss(*tensors, settings.epsilon, settings.epsilon, settings.beta)
        return from_function(lambda logprobs, rows: token_losses(logprobs, terms[rows], settings))


class _LossIntoMainGrad(torch.autograd.Function):
    """Computes both gradients with the loss, and adds the weight's straight into DDP's float32 buffer.

    That is right only if the loss is back-propagated unscaled, which the model's Megatron config sees to.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Any, head: Head, targets: Tensor, objective: Objective
    ) -> tuple[Tensor, Tensor, Tensor]:
        result = sweep(hidden, head, targets, objective, weight.main_grad if weight.requires_grad else None)
        ctx.save_for_backward(result.hidden_grad)
        ctx.weight = weight
        ctx.mark_non_differentiable(result.logprobs, result.entropy)
        return result.losses.sum(), result.logprobs, result.entropy

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        weight, placeholder = ctx.weight, None
        if weight.requires_grad:
            # DDP's hook runs only if the weight gets a gradient. As in Megatron's fused layers, it gets a zero
            # that has no storage; a tied weight's `zero_out_wgrad` makes the hook still add the embedding's part.
            weight.grad_added_to_main_grad = True
            placeholder = torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)
        return ctx.saved_tensors[0], placeholder, None, None, None
