"""The output layer: from hidden states to log-probabilities and the loss, without the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region
from torch import Tensor

from hybrid_grpo.algorithm.importance import TokenTerms, couples_tokens
from hybrid_grpo.algorithm.losses import CLIPPED, LOSS_TYPES, clip_range, supervised_losses, token_losses
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.packing import PackedRow
from hybrid_grpo.resharding.model_layouts import vocab_rows
from hybrid_grpo_kernels.backend import resolve_backend
from hybrid_grpo_kernels.fused_loss import (
    Head,
    LossResult,
    VocabShard,
    coupled_linear_loss,
    fused_linear_loss,
    token_stats,
)
from hybrid_grpo_kernels.objectives import ClippedLoss, Objective, from_function

type Sweep = Callable[[Tensor, Head, Tensor, Objective, Tensor | None], LossResult]


@dataclass(frozen=True)
class HeadOutput:
    """Of the whole row, on each of the ranks that share it."""

    loss: Tensor  # a scalar, to be back-propagated as it is
    logprobs: Tensor  # [targets]
    entropy: Tensor  # [targets]


class FusedLMHead:
    def __init__(self, grid: ParallelState, vocab: int, temperature: float, settings: LossSettings) -> None:
        tp = grid.groups.tp
        ids = vocab_rows(vocab, tp.rank(), tp.size())
        self._grid, self._temperature, self._settings = grid, temperature, settings
        self._shard = VocabShard(ids.start, len(ids), tp if tp.size() > 1 else None)
        self._backend = resolve_backend(settings.loss_backend, grid.world.device)

    def logprobs(self, hidden: Tensor, weight: Tensor, row: PackedRow) -> Tensor:
        stats = token_stats(self._predicting(hidden, row), self._head(weight, self._temperature), row.targets)
        return self._whole(stats.logprobs, row)

    def loss(self, hidden: Tensor, weight: Tensor, row: PackedRow, terms: TokenTerms) -> HeadOutput:
        """`terms` are the whole row's."""
        if couples_tokens(terms, self._settings):
            return self._loss(hidden, weight, row, self._temperature, self._coupled(terms, row), coupled_linear_loss)
        return self._loss(
            hidden, weight, row, self._temperature, self._objective(terms[row.target_indices]), fused_linear_loss
        )

    def supervised_loss(self, hidden: Tensor, weight: Tensor, row: PackedRow, token_weight: float) -> HeadOutput:
        """Demonstrations were not sampled, so no temperature applies."""
        objective = from_function(lambda logprobs, _: token_weight * supervised_losses(logprobs, self._settings))
        return self._loss(hidden, weight, row, 1.0, objective, fused_linear_loss)

    def _loss(
        self, hidden: Tensor, weight: Tensor, row: PackedRow, temperature: float, objective: Objective, run: Sweep
    ) -> HeadOutput:
        def sweep_part(predicting: Tensor, weight_grad: Tensor | None) -> LossResult:
            own = run(predicting, self._head(weight, temperature), row.targets, objective, weight_grad)
            logprobs, entropy, losses = self._whole(torch.stack(own[:3], dim=1), row).unbind(1)
            return LossResult(logprobs, entropy, losses, own.hidden_grad)

        return HeadOutput(*_LossIntoMainGrad.apply(self._predicting(hidden, row), weight, sweep_part))

    def _whole(self, own: Tensor, row: PackedRow) -> Tensor:
        """[own targets, ...] -> [targets, ...]. Each target is one rank's, so the sum is exact."""
        cp = self._grid.groups.cp
        if cp.size() == 1 or not row.target_count:
            return own
        whole = own.new_zeros(row.target_count, *own.shape[1:]).index_copy_(0, row.target_indices, own)
        dist.all_reduce(whole, group=cp)
        return whole

    def _head(self, weight: Tensor, temperature: float) -> Head:
        return Head(weight.detach(), self._shard, temperature, self._backend)

    def _predicting(self, hidden: Tensor, row: PackedRow) -> Tensor:
        """[part, 1, hidden] -> [own targets, hidden]. Backward, this sums the vocabulary shards' gradients."""
        tp = self._grid.groups.tp
        if self._grid.sequence_parallel:
            whole = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True, group=tp)
        else:
            whole = copy_to_tensor_model_parallel_region(hidden, group=tp)
        return _SelectPredictors.apply(whole.squeeze(1), row)

    def _coupled(self, terms: TokenTerms, row: PackedRow) -> Objective:
        """A completion's tokens are on several ranks. Each differentiates the whole row's loss, and keeps its share."""
        of_the_row = self._objective(terms)

        def objective(logprobs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            losses, gradient = of_the_row(self._whole(logprobs, row), slice(None))
            return losses[row.target_indices], gradient[row.target_indices]

        return objective

    def _objective(self, terms: TokenTerms) -> Objective:
        settings = self._settings
        if self._backend == "triton" and _is_plain_clip(terms, settings):
            tensors = (terms.advantages, terms.weights, terms.old_logprobs, terms.ref_logprobs)
            beta = 0.0 if terms.ref_logprobs is None else settings.beta
            return ClippedLoss(*tensors, settings.epsilon, clip_range(settings)[1] - 1, beta)
        return from_function(lambda logprobs, rows: token_losses(logprobs, terms[rows], settings))


def _is_plain_clip(terms: TokenTerms, settings: LossSettings) -> bool:
    """Whether this is the one loss that has a Triton kernel of its own."""
    extras = (settings.delta, settings.rollout_importance_sampling_mode, settings.use_bias_correction_kl)
    return LOSS_TYPES[settings.loss_type].policy_term is CLIPPED and not (
        any(extras) or couples_tokens(terms, settings)
    )


class _SelectPredictors(torch.autograd.Function):
    """Returns `hidden[row.predictors]`, and sums in float32 the gradients that a prompt gets from its completions.

    On a GPU, autograd's own backward pass rounds to the model's dtype after each completion.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, row: PackedRow) -> Tensor:
        ctx.save_for_backward(row.predictors, row.sharing_targets, row.sharing_slots)
        ctx.shape = hidden.shape
        return hidden[row.predictors]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        predictors, sharing, slots = ctx.saved_tensors
        parts = grad[sharing].float()
        sums = torch.zeros_like(parts).index_put_((slots,), parts, accumulate=True)
        # The first copy leaves any one of a shared predictor's parts, and the second replaces it by their sum.
        total = grad.new_zeros(ctx.shape).index_copy_(0, predictors, grad)
        return total.index_copy_(0, predictors[sharing], sums[slots].to(grad.dtype)), None


class _LossIntoMainGrad(torch.autograd.Function):
    """Computes both gradients with the loss, and adds the weight's straight into DDP's float32 buffer.

    That is right only if the loss is back-propagated unscaled, which the model's Megatron config sees to.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Any, run: Callable[[Tensor, Tensor | None], LossResult]
    ) -> tuple[Tensor, Tensor, Tensor]:
        result = run(hidden, weight.main_grad if weight.requires_grad else None)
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
        return ctx.saved_tensors[0], placeholder, None
