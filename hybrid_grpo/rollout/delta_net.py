"""The gated delta net's convolution and recurrence from saved states, for the samplers that run on PyTorch alone."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class DeltaState(NamedTuple):
    """What a batch of sequences carries from one token to the next, in one layer."""

    tail: Tensor  # [rows, width - 1, channels]: the last inputs of the convolution
    matrix: Tensor  # [rows, value heads, key_dim, value_dim], in float32


def continue_delta_net(layer: Any, qkv: Tensor, b: Tensor, a: Tensor, state: DeltaState) -> tuple[Tensor, DeltaState]:
    """Return the recurrence's output [rows, tokens, value heads, value_dim], and the state after these tokens.

    `layer` is transformers' or vLLM's, whose parameters have the same names. The inputs are [rows, tokens, width].
    """
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    tokens, (heads, key_dim, value_dim), weight = qkv.shape[1], state.matrix.shape[1:], layer.conv1d.weight
    window = torch.cat([state.tail, qkv], dim=1)
    mixed = F.silu(F.conv1d(window.mT, weight, groups=len(weight))).mT
    keys = (len(weight) - heads * value_dim) // 2
    q, k, v = mixed.split([keys, keys, heads * value_dim], dim=2)
    q, k = (x.unflatten(2, (-1, key_dim)).repeat_interleave(heads * key_dim // keys, dim=2) for x in (q, k))
    rule = qwen.torch_recurrent_gated_delta_rule if tokens == 1 else qwen.torch_chunk_gated_delta_rule
    output, matrix = rule(
        q,
        k,
        v.unflatten(2, (heads, value_dim)),
        g=-layer.A_log.float().exp() * F.softplus(a.float() + layer.dt_bias),
        beta=b.sigmoid(),
        initial_state=state.matrix,
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    return output, DeltaState(window[:, tokens:].clone(), matrix)
