"""Megatron's mixture-of-experts layer, with stacked experts, fused kernels, and a router that can replay routes.

Without Transformer Engine, Megatron's own experts are a Python loop with two parameters for each expert, and its
dispatcher sorts a tokens x experts mask and cuts the rows into chunks on the host.
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from hybrid_grpo.parallel.model.fp8 import widened
from hybrid_grpo.parallel.model.layers import ACTIVATION_SWITCHES, SWIGLU, MicroBatchParams, check_switches, device_of
from hybrid_grpo.parallel.router_replay import OWN_CHOICE
from hybrid_grpo_kernels.experts import permute, sort_by_expert, unpermute, weighted_swiglu, zero_idle_experts

# Megatron's modules read these switches, and the modules below that replace them don't. Each must keep its default.
ROUTER_SWITCHES = (
    "moe_router_score_function",
    "moe_router_enable_expert_bias",
    "moe_router_topk_scaling_factor",
    "moe_router_num_groups",
    "moe_router_group_topk",
    "moe_expert_capacity_factor",
    "moe_z_loss_coeff",
)
LAYER_SWITCHES = ("moe_shared_expert_overlap", "moe_latent_size")
EXPERT_SWITCHES = (*ACTIVATION_SWITCHES, "moe_apply_probs_on_input", "moe_mlp_glu_interleave_size")


class ExpertLayer(MoELayer):
    """Megatron's MoELayer, which builds the router and the experts, with our own dispatch. It drops no token."""

    def __init__(self, config: TransformerConfig, pg_collection: Any, **megatron_options: Any) -> None:
        check_switches(ExpertLayer, config, LAYER_SWITCHES)
        super().__init__(config, pg_collection=pg_collection, **megatron_options)
        self.to(device_of(config))  # Megatron creates a shared expert's gate on the CPU

    def forward(self, hidden_states: Tensor, *, packed_seq_params: MicroBatchParams, **_: Any) -> tuple[Tensor, None]:
        weights, chosen = self.router(hidden_states, packed_seq_params=packed_seq_params)
        output = self.apply_experts(hidden_states.flatten(0, -2), weights, chosen).view_as(hidden_states)
        return (output + self.shared_experts(hidden_states) if self.use_shared_expert else output), None

    def apply_experts(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Return the weighted sum of each token's experts. `weights` and `chosen` are [tokens, experts per token]."""
        group, own = self.ep_group, self.num_local_experts
        token_rows, ends = sort_by_expert(chosen, self.config.num_moe_experts)
        rows, weights = permute(tokens, weights, token_rows)
        if group.size() == 1:
            return unpermute(self.experts(rows, weights, ends), token_rows)

        sent_counts = ends.diff(prepend=ends.new_zeros(1)).view(-1, own)  # [EP ranks, a rank's experts]
        received_counts = torch.empty_like(sent_counts)
        dist.all_to_all_single(received_counts, sent_counts, group=group)
        sent, received = _split_sizes(sent_counts, received_counts)
        rows, weights = all_to_all(group, rows, received, sent), all_to_all(group, weights, received, sent)

        # The rows arrive sorted by sender, and then by expert. The grouped product needs them sorted by expert.
        expert_of_row = torch.repeat_interleave(received_counts.flatten(), output_size=len(rows)) % own
        sorted_rows, ends = sort_by_expert(expert_of_row[:, None], own)
        rows, weights = permute(rows, weights, sorted_rows)
        rows = self.experts(rows, weights, ends)  # each step rebinds `rows`, which frees its input
        rows = unpermute(rows, sorted_rows)
        rows = all_to_all(group, rows, sent, received)
        return unpermute(rows, token_rows)


def _split_sizes(sent_counts: Tensor, received_counts: Tensor) -> list[list[int]]:
    """Return how many rows go to each EP rank, and how many come from each. This is the layer's only host sync."""
    return torch.stack([sent_counts, received_counts]).sum(2).tolist()


class Router(TopKRouter):
    """A top-k router that uses the sampler's choice of experts where one is given."""

    def __init__(
        self, config: TransformerConfig, *, sigmoid: bool = False, scale: float = 1.0, **megatron_options: Any
    ) -> None:
        check_switches(Router, config, ROUTER_SWITCHES, moe_router_load_balancing_type="none")
        super().__init__(config, **megatron_options)
        self.to(device_of(config))  # Megatron leaves it on the CPU until its first use, and DDP comes before that
        self._scale = scale
        # No buffer, which DDP might broadcast. Megatron's `expert_bias` would change during training.
        self.selection_bias = torch.zeros(self.num_experts, device=device_of(config)) if sigmoid else None

    def routing(self, logits: Tensor, *, packed_seq_params: MicroBatchParams, **_: Any) -> tuple[Tensor, Tensor]:
        """Return each token's weights and its experts. Both are [tokens, experts per token].

        Replayed routes come with the packed sequence. Megatron's own replay queues them in global state, by pass order.
        Relies on Megatron's `forward` returning these as they are; its own are [tokens, experts].
        """
        logits, routes = logits.flatten(0, 1), packed_seq_params.routes
        ranking = logits.detach() if self.selection_bias is None else logits.detach().sigmoid() + self.selection_bias
        chosen = ranking.topk(self.topk).indices
        if routes is not None:
            given = routes[:, self.layer_number - 1]
            chosen = torch.where(given == OWN_CHOICE, chosen, given)
        renormalized = not self.config.moe_router_pre_softmax
        if self.selection_bias is None:
            weights = logits.gather(1, chosen).softmax(1) if renormalized else logits.softmax(1).gather(1, chosen)
        else:
            weights = logits.gather(1, chosen).sigmoid()
            if renormalized:
                weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return (weights if self._scale == 1 else self._scale * weights), chosen


class StackedExperts(nn.Module):
    """A rank's SwiGLU experts, in two weights with vLLM's layout."""

    def __init__(self, count: int, config: TransformerConfig, **megatron_options: Any) -> None:
        check_switches(StackedExperts, config, EXPERT_SWITCHES, **SWIGLU)
        super().__init__()
        hidden, inner = config.hidden_size, config.moe_ffn_hidden_size
        self.gate_up_proj = _stack(count * 2 * inner, hidden, config)
        self.down_proj = _stack(count * hidden, inner, config)

    def forward(self, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        """Apply the experts to `rows`, which are sorted by expert, and multiply each result by its row's weight."""
        inner = weighted_swiglu(grouped_linear(rows, self.gate_up_proj, ends), weights)
        return grouped_linear(inner, self.down_proj, ends)


def grouped_linear(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Multiply the i-th group of rows by the transpose of the stack's i-th matrix. `ends` is int32, on the device."""
    return _GroupedLinear.apply(rows, stack, ends)


class _GroupedLinear(torch.autograd.Function):
    """torch's `grouped_mm`, also where an expert, or every expert, has no rows.

    An FP8 stack is widened in each direction, so that no wide copy waits for the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, ends)
        ctx.stack = stack  # the parameter itself, which has the scales
        return _grouped_mm(rows, widened(stack, rows.dtype).unflatten(0, (len(ends), -1)).mT, ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (rows, ends), stack, grad = ctx.saved_tensors, ctx.stack, grad.contiguous()
        rows_grad = _grouped_mm(grad, widened(stack, grad.dtype).unflatten(0, (len(ends), -1)), ends)
        if rows is None:
            return rows_grad, None, None
        if not len(rows):  # DDP still waits for this gradient
            return rows_grad, torch.zeros_like(stack), None
        stack_grad = F.grouped_mm(grad.T, rows, offs=ends).contiguous()
        zero_idle_experts(stack_grad, ends)  # on some GPUs the product leaves their gradients unwritten
        return rows_grad, stack_grad.view_as(stack), None


def _grouped_mm(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """The kernel takes no empty operand, and a rank's experts may get no rows."""
    return F.grouped_mm(rows, matrices, offs=ends) if len(rows) else rows.new_empty(0, matrices.shape[2])


def _stack(rows: int, columns: int, config: TransformerConfig) -> nn.Parameter:
    stack = nn.Parameter(torch.empty(rows, columns, dtype=config.params_dtype, device=device_of(config)))
    # Its gradient is summed only over the ranks that hold these experts, and the norm counts it on every TP rank.
    stack.allreduce = False  # type: ignore[attr-defined]
    tensor_parallel.set_tensor_model_parallel_attributes(stack, True, 0, 1)
    return stack
