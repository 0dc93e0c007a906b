"""Megatron's mixture-of-experts layer, with stacked experts, and a router that can replay the sampler's routes.

Without Transformer Engine, Megatron's own experts are a Python loop with two parameters for each expert.
"""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from hybrid_grpo.parallel.model.layers import ACTIVATION_SWITCHES, SWIGLU, MicroBatchParams, check_switches, device_of
from hybrid_grpo.parallel.router_replay import OWN_CHOICE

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
DISPATCHER_SWITCHES = ("moe_shared_expert_overlap", "moe_latent_size")
EXPERT_SWITCHES = (*ACTIVATION_SWITCHES, "moe_apply_probs_on_input", "moe_mlp_glu_interleave_size")


class Dispatcher(MoEAlltoAllTokenDispatcher):
    """Megatron's all-to-all dispatcher, but each token's rows are summed in float32, in the order of their experts.

    Megatron sums them in the model's dtype, with atomics on a GPU: in `unpermute`, and in the backward pass of
    `permute`. This class is for layers that drop no token, and don't overlap a shared expert with the exchange.

    Relies on `dispatch_preprocess` leaving each permuted row's token in `reversed_local_input_permutation_mapping`, the
    input's shape in `hidden_shape`, and the router's output in `probs`.
    """

    def dispatch_preprocess(self, hidden_states: Tensor, routing_map: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
        rows, weights = super().dispatch_preprocess(hidden_states.detach(), routing_map, probs)
        token_of_row = self.reversed_local_input_permutation_mapping
        self._rows_of_token = token_of_row.argsort(stable=True).view(-1, self.config.moe_router_topk)
        return _Permute.apply(hidden_states.flatten(0, -2), rows, self._rows_of_token), weights

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        self.probs = None  # or the pass's autograd graph would live until the next pass
        tokens = _Unpermute.apply(rows, self.reversed_local_input_permutation_mapping, self._rows_of_token)
        return tokens.view(self.hidden_shape)


def _sum_by_token(rows: Tensor, rows_of_token: Tensor) -> Tensor:
    """Sum [tokens * k, hidden] to [tokens, hidden]. On a GPU, this makes no float32 copy of its input."""
    return rows[rows_of_token].sum(1, dtype=torch.float32).to(rows.dtype)


class _Permute(torch.autograd.Function):
    """Returns `rows`, which Megatron has copied from `tokens`, and gives `tokens` their gradient."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, rows: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(rows_of_token)
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _sum_by_token(grad, *ctx.saved_tensors), None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, token_of_row: Tensor, rows_of_token: Tensor) -> Tensor:
        ctx.save_for_backward(token_of_row)
        return _sum_by_token(rows, rows_of_token)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class ExpertLayer(MoELayer):
    """Megatron's MoELayer with our dispatcher."""

    def __init__(self, config: TransformerConfig, pg_collection: Any, **megatron_options: Any) -> None:
        check_switches(ExpertLayer, config, DISPATCHER_SWITCHES)
        super().__init__(config, pg_collection=pg_collection, **megatron_options)
        self.to(device_of(config))  # Megatron creates a shared expert's gate on the CPU
        # MoESubmodules has no entry for the dispatcher. Relies on MoELayer looking it up by this name in each pass.
        self.token_dispatcher = Dispatcher(
            self.num_local_experts, self.local_expert_indices, self.config, pg_collection
        )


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
        """Return each token's weights, and whether it goes to each expert. Both are [tokens, experts].

        Replayed routes come with the packed sequence. Megatron's own replay queues them in global state, by pass order.
        """
        logits, routes = logits.flatten(0, 1), packed_seq_params.routes
        ranking = logits if self.selection_bias is None else logits.sigmoid() + self.selection_bias
        chosen = ranking.detach().topk(self.topk).indices
        if routes is not None:
            given = routes[:, self.layer_number - 1]
            chosen = torch.where(given == OWN_CHOICE, chosen, given)
        renormalized = not self.config.moe_router_pre_softmax
        if self.selection_bias is None:
            options = {"use_pre_softmax": not renormalized, "scaling_factor": None if self._scale == 1 else self._scale}
            return topk_routing_with_score_function(logits, self.topk, precomputed_indices=chosen, **options)
        is_chosen = torch.zeros_like(logits, dtype=torch.bool).scatter_(1, chosen, True)
        weights = logits.sigmoid() * is_chosen
        if renormalized:
            weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
        return self._scale * weights, is_chosen


class StackedExperts(nn.Module):
    """A rank's SwiGLU experts, in two weights with vLLM's layout."""

    def __init__(self, count: int, config: TransformerConfig, **megatron_options: Any) -> None:
        check_switches(StackedExperts, config, EXPERT_SWITCHES, **SWIGLU)
        super().__init__()
        hidden, inner = config.hidden_size, config.moe_ffn_hidden_size
        self.gate_up_proj = _stack(count * 2 * inner, hidden, config)
        self.down_proj = _stack(count * hidden, inner, config)

    def forward(self, tokens: Tensor, counts: Tensor, weights: Tensor) -> tuple[Tensor, None]:
        """Apply the experts to `tokens`, which are sorted by expert. `counts`, on the CPU, has each one's number."""
        gate, up = grouped_linear(tokens, self.gate_up_proj, counts).chunk(2, dim=-1)
        inner = F.silu(gate) * up * weights.to(tokens.dtype)[:, None]
        return grouped_linear(inner, self.down_proj, counts), None


def grouped_linear(rows: Tensor, stack: Tensor, counts: Tensor) -> Tensor:
    """Multiply each group of `counts[i]` rows by the transpose of the stack's i-th matrix."""
    matrices = stack.unflatten(0, (len(counts), -1))
    if not len(rows):  # the kernel takes no empty operand, and the stack still needs its gradient
        return F.linear(rows, matrices[0])
    if matrices.requires_grad and not counts.all():
        # On some GPUs the kernel leaves the gradient of an expert without rows unwritten.
        unused = (counts == 0).nonzero().view(-1).to(rows.device, non_blocking=True)
        matrices.register_hook(lambda gradient: gradient.index_fill_(0, unused, 0))
    ends = counts.cumsum(0, dtype=torch.int32).to(rows.device, non_blocking=True)
    return F.grouped_mm(rows, matrices.mT, offs=ends)


def _stack(rows: int, columns: int, config: TransformerConfig) -> nn.Parameter:
    stack = nn.Parameter(torch.empty(rows, columns, dtype=config.params_dtype, device=device_of(config)))
    # Its gradient is summed only over the ranks that hold these experts, and the norm counts it on every TP rank.
    stack.allreduce = False  # type: ignore[attr-defined]
    tensor_parallel.set_tensor_model_parallel_attributes(stack, True, 0, 1)
    return stack
