"""The fused lm_head: from hidden states to log-probabilities and the loss, without materializing the logits."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region, gather_from_sequence_parallel_region
from torch import Tensor

from hybrid_grpo.algorithm.importance import LossInputs, couples_tokens
from hybrid_grpo.algorithm.losses import CLIPPED, LOSS_TYPES, clip_range, supervised_losses, token_losses
from hybrid_grpo.config.algorithm import LossSettings
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.packing import PackedSequence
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

type LinearLossFn = Callable[[Tensor, Head, Tensor, Objective, Tensor | None], LossResult]


@dataclass(frozen=True)
class HeadOutput:
    """The results for a full packed sequence, the same on all its TP and CP ranks."""

    loss: Tensor  # a scalar, which must be back-propagated unscaled
    logprobs: Tensor  # [targets]
    entropy: Tensor  # [targets]


class FusedLMHead:
    """Connects the fused kernels to tensor, sequence and context parallelism, and to Megatron's gradient buffer."""

    def __init__(self, parallel: ParallelState, vocab: int, temperature: float, settings: LossSettings) -> None:
        tp = parallel.groups.tp
        ids = vocab_rows(vocab, tp.rank(), tp.size())
        self._parallel, self._temperature, self._settings = parallel, temperature, settings
        self._shard = VocabShard(ids.start, len(ids), tp if tp.size() > 1 else None)
        self._backend = resolve_backend(settings.loss_backend, parallel.world.device)

    def logprobs(self, hidden: Tensor, weight: Tensor, packed: PackedSequence) -> Tensor:
        """Return the log-probabilities of the full sequence's targets, without gradients."""
        stats = token_stats(
            self._select_predictors(hidden, packed), self._make_head(weight, self._temperature), packed.targets
        )
        return self._gather_over_cp(stats.logprobs, packed)

    def loss(
        self, hidden: Tensor, weight: Tensor, packed: PackedSequence, inputs: LossInputs, entropy_weight: float = 0.0
    ) -> HeadOutput:
        """Compute the policy loss, plus `entropy_weight` times each token's entropy.

        `inputs` covers the full sequence's targets.
        """
        if couples_tokens(inputs, self._settings):
            objective, linear_loss = self._make_coupled_objective(inputs, packed), coupled_linear_loss
        else:
            objective, linear_loss = self._make_objective(inputs[packed.target_indices]), fused_linear_loss
        loss_fn = partial(linear_loss, entropy_weight=entropy_weight)
        return self._run_loss(hidden, weight, packed, self._temperature, objective, loss_fn)

    def supervised_loss(
        self, hidden: Tensor, weight: Tensor, packed: PackedSequence, token_weight: float
    ) -> HeadOutput:
        """Compute CHORD's SFT loss. SFT examples were not sampled, so no temperature applies."""
        objective = from_function(lambda logprobs, _: token_weight * supervised_losses(logprobs, self._settings))
        return self._run_loss(hidden, weight, packed, 1.0, objective, fused_linear_loss)

    def _run_loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        packed: PackedSequence,
        temperature: float,
        objective: Objective,
        loss_fn: LinearLossFn,
    ) -> HeadOutput:
        def compute_loss(predictors_hidden: Tensor, weight_grad: Tensor | None) -> LossResult:
            own = loss_fn(
                predictors_hidden, self._make_head(weight, temperature), packed.targets, objective, weight_grad
            )
            logprobs, entropy, losses = self._gather_over_cp(torch.stack(own[:3], dim=1), packed).unbind(1)
            return LossResult(logprobs, entropy, losses, own.hidden_grad)

        return HeadOutput(*_LossIntoMainGrad.apply(self._select_predictors(hidden, packed), weight, compute_loss))

    def _gather_over_cp(self, own: Tensor, packed: PackedSequence) -> Tensor:
        """Gather [own targets, ...] into [targets, ...]. Only one rank has each target, so the sum is exact."""
        cp = self._parallel.groups.cp
        if cp.size() == 1 or not packed.target_count:
            return own
        full = own.new_zeros(packed.target_count, *own.shape[1:]).index_copy_(0, packed.target_indices, own)
        dist.all_reduce(full, group=cp)
        return full

    def _make_head(self, weight: Tensor, temperature: float) -> Head:
        return Head(weight.detach(), self._shard, temperature, self._backend)

    def _select_predictors(self, hidden: Tensor, packed: PackedSequence) -> Tensor:
        """Select the hidden states that predict this rank's targets: [part, 1, hidden] -> [own targets, hidden].

        The backward pass sums the gradients of the vocabulary shards.
        """
        tp = self._parallel.groups.tp
        if self._parallel.sequence_parallel:
            full = gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=True, group=tp)
        else:
            full = copy_to_tensor_model_parallel_region(hidden, group=tp)
        return _SelectPredictors.apply(full.squeeze(1), packed)

    def _make_coupled_objective(self, inputs: LossInputs, packed: PackedSequence) -> Objective:
        """Build the objective for a loss that couples a completion's tokens, which may be on several CP ranks.

        Each rank differentiates the full sequence's loss, and keeps the entries of its own targets.
        """
        full_objective = self._make_objective(inputs)

        def objective(logprobs: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
            losses, gradient = full_objective(self._gather_over_cp(logprobs, packed), slice(None))
            return losses[packed.target_indices], gradient[packed.target_indices]

        return objective

    def _make_objective(self, inputs: LossInputs) -> Objective:
        """Build the objective: the Triton kernel for the plain clipped loss, and autograd for every other loss."""
        settings = self._settings
        if self._backend == "triton" and _is_plain_clip(inputs, settings):
            tensors = (inputs.advantages, inputs.loss_weights, inputs.old_logprobs, inputs.ref_logprobs)
            beta = 0.0 if inputs.ref_logprobs is None else settings.beta
            return ClippedLoss(*tensors, settings.epsilon, clip_range(settings)[1] - 1, beta)
        return from_function(lambda logprobs, rows: token_losses(logprobs, inputs[rows], settings))


def _is_plain_clip(inputs: LossInputs, settings: LossSettings) -> bool:
    """Return whether the loss is the plain clipped one, the only loss that has its own Triton kernel."""
    extras = (settings.delta, settings.rollout_importance_sampling_mode, settings.use_bias_correction_kl)
    return LOSS_TYPES[settings.loss_type].policy_term is CLIPPED and not (
        any(extras) or couples_tokens(inputs, settings)
    )


class _SelectPredictors(torch.autograd.Function):
    """Returns `hidden[packed.predictors]`, and sums in float32 the gradients that a prompt gets from its completions.

    On a GPU, autograd's own backward pass rounds to the model's dtype after each completion.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, packed: PackedSequence) -> Tensor:
        ctx.save_for_backward(packed.predictors, packed.sharing_targets, packed.sharing_slots)
        ctx.shape = hidden.shape
        return hidden[packed.predictors]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        predictors, sharing, slots = ctx.saved_tensors
        parts = grad[sharing].float()
        sums = torch.zeros_like(parts).index_put_((slots,), parts, accumulate=True)
        # For a shared predictor, the first copy leaves an arbitrary one of its gradients. The second writes their sum.
        total = grad.new_zeros(ctx.shape).index_copy_(0, predictors, grad)
        return total.index_copy_(0, predictors[sharing], sums[slots].to(grad.dtype)), None


class _LossIntoMainGrad(torch.autograd.Function):
    """Computes both gradients with the loss, and adds the weight's straight into DDP's float32 buffer.

    That is right only if the loss is back-propagated unscaled, which the model's Megatron config ensures.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Any, loss_fn: Callable[[Tensor, Tensor | None], LossResult]
    ) -> tuple[Tensor, Tensor, Tensor]:
        result = loss_fn(hidden, weight.main_grad if weight.requires_grad else None)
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
