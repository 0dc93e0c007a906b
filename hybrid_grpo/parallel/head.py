"""The output layer: from hidden states to log-probabilities and the loss, without the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region
from torch import Tensor

from hybrid_grpo.algorithm.objectives import CLIPPED, LOSS_TYPES, clip_range, supervised_losses, token_losses
from hybrid_grpo.algorithm.ratios import TokenTerms, couples_tokens
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.parallel.grid import Grid
from hybrid_grpo.parallel.packing import PackedRow
from hybrid_grpo.resharding.model_layouts import vocab_rows
from hybrid_grpo_kernels.backends import resolve_backend
from hybrid_grpo_kernels.objectives import ClippedLoss, Objective, from_function
from hybrid_grpo_kernels.sweep import Head, SweepResult, VocabShard, coupled_sweep, sweep, token_stats


@dataclass(frozen=True)
class HeadOutput:
    loss: Tensor  # a scalar, to be back-propagated as it is
    logprobs: Tensor  # [targets]
    entropy: Tensor  # [targets]


class FusedHead:
    def __init__(self, grid: Grid, vocab: int, temperature: float, settings: LossSettings) -> None:
        tp = grid.groups.tp
        ids = vocab_rows(vocab, tp.rank(), tp.size())
        self._grid, self._temperature, self._settings = grid, temperature, settings
        self._shard = VocabShard(ids.start, len(ids), tp if tp.size() > 1 else None)
        self._backend = resolve_backend(settings.loss_backend, grid.world.device)

    def logprobs(self, hidden: Tensor, weight: Tensor, row: PackedRow) -> Tensor:
        return token_stats(self._predicting(hidden, row), self._head(weight, self._temperature), row.targets).logprobs

    def loss(self, hidden: Tensor, weight: Tensor, row: PackedRow, terms: TokenTerms) -> HeadOutput:
        run = coupled_sweep if couples_tokens(terms, self._settings) else sweep
        inputs = (self._predicting(hidden, row), weight, self._head(weight, self._temperature), row.targets)
        return HeadOutput(*_LossIntoMainGrad.apply(*inputs, self._objective(terms), run))

    def supervised_loss(self, hidden: Tensor, weight: Tensor, row: PackedRow, token_weight: float) -> HeadOutput:
        """Demonstrations were not sampled, so no temperature applies."""
        objective = from_function(lambda logprobs, _: token_weight * supervised_losses(logprobs, self._settings))
        inputs = (self._predicting(hidden, row), weight, self._head(weight, 1.0), row.targets)
        return HeadOutput(*_LossIntoMainGrad.apply(*inputs, objective, sweep))

    def _head(self, weight: Tensor, temperature: float) -> Head:
        return Head(weight.detach(), self._shard, temperature, self._backend)

    def _predicting(self, hidden: Tensor, row: PackedRow) -> Tensor:
        """[row, 1, hidden] -> [targets, hidden]. Backward, this sums the vocabulary shards' gradients."""
        tp = self._grid.groups.tp
        if self._grid.sequence_parallel:
            whole = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True, group=tp)
        else:
            whole = copy_to_tensor_model_parallel_region(hidden, group=tp)
        return whole.squeeze(1)[row.predictors]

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


class _LossIntoMainGrad(torch.autograd.Function):
    """Computes both gradients with the loss, and adds the weight's straight into DDP's float32 buffer.

    That is right only if the loss is back-propagated unscaled, which the model's Megatron config sees to.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Any,
        head: Head,
        targets: Tensor,
        objective: Objective,
        run: Callable[..., SweepResult],
    ) -> tuple[Tensor, Tensor, Tensor]:
        result = run(hidden, head, targets, objective, weight.main_grad if weight.requires_grad else None)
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
        return ctx.saved_tensors[0], placeholder, None, None, None, None
