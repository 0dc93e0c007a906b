"""Megatron's all-to-all token dispatcher, with each token's rows summed in float32 and in the order of their experts.

Megatron sums them in the model's dtype, on a GPU with atomics: in `unpermute`, and in the backward pass of `permute`.
"""

from typing import Any

import torch
from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor


class Dispatcher(MoEAlltoAllTokenDispatcher):
    """For layers that drop no token and have no shared expert.

    Relies on `dispatch_preprocess` leaving each permuted row's token in `reversed_local_input_permutation_mapping`,
    the input's shape in `hidden_shape`, and the router's output in `probs`.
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
    """[tokens * k, hidden], [tokens, k] -> [tokens, hidden]. On a GPU, the sum makes no float32 copy of its input."""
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
