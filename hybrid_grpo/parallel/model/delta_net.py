"""The gated delta net, over a packed sequence whose completions share their prompts.

The recurrence runs twice: over all prompts, and then over all completions, each from its prompt's final state. On a GPU
it and the convolution are fla-core's kernels. Megatron's own layer can't start from a state, and has one input
projection where vLLM has two.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, set_tensor_model_parallel_attributes
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from hybrid_grpo.errors import UserError
from hybrid_grpo.models import mixers
from hybrid_grpo.parallel.context_parallel import Segment
from hybrid_grpo.parallel.model.layers import MicroBatchParams, device_of


@dataclass(frozen=True)
class Launch:
    """The segments of one call of the recurrence: all prompts, or all completions."""

    tokens: Tensor  # their tokens' indices in the packed sequence
    conv_rows: Tensor  # the same tokens' rows in the convolution's output
    cu_seqlens: Tensor
    cu_seqlens_cpu: Tensor  # so that FLA needn't read the lengths back from the GPU
    parents: Tensor | None  # for each completion, its prompt's number in the first launch


@dataclass(frozen=True)
class DeltaNetPlan:
    """The indices that all delta net layers need for one packed sequence.

    The convolution's input has each segment after the `width - 1` tokens that precede it, or after zeros. So one plain
    causal convolution gives every segment's result.
    """

    conv_input: Tensor  # for each row, a token's index in the packed sequence
    is_zero: Tensor  # [rows, 1]: the rows that lie before the start of a sequence
    launches: tuple[Launch, ...]
    packed_order: Tensor  # puts the launches' concatenated outputs back in the packed sequence's order

    @classmethod
    def of(cls, segments: Sequence[Segment], width: int, device: torch.device) -> "DeltaNetPlan":
        own = [range(*ends) for ends in pairwise(accumulate((segment.length for segment in segments), initial=0))]
        rows, conv_rows = list[int](), list[range]()
        for segment, tokens in zip(segments, own, strict=True):
            before = [-1] * width + ([] if segment.parent is None else list(own[segment.parent][-width:]))
            rows += before[len(before) - width + 1 :]
            conv_rows.append(range(len(rows), len(rows) + len(tokens)))
            rows += tokens
        prompts = [index for index, segment in enumerate(segments) if segment.parent is None]
        completions = [index for index, segment in enumerate(segments) if segment.parent is not None]

        def indices(runs: Sequence[Sequence[int]]) -> Tensor:
            return torch.tensor([index for run in runs for index in run], dtype=torch.int64, device=device)

        def launch(members: list[int], parents: Tensor | None) -> Launch:
            ends = torch.tensor([0, *accumulate(len(own[index]) for index in members)], device="cpu")
            places = (indices([runs[index] for index in members]) for runs in (own, conv_rows))
            return Launch(next(places), next(places), ends.to(device), ends, parents)

        launches = [launch(prompts, None)]
        if completions:
            numbers = {prompt: number for number, prompt in enumerate(prompts)}
            launches.append(launch(completions, indices([[numbers[segments[i].parent or 0] for i in completions]])))
        sources = indices([rows])
        order = torch.cat([each.tokens for each in launches]).argsort()
        return cls(sources.clamp(min=0), (sources < 0)[:, None], tuple(launches), order)


class GatedDeltaNet(nn.Module):
    """Goes into a Megatron layer's `self_attention` slot. TP splits it by heads, and its weights have vLLM's layout."""

    def __init__(self, config: TransformerConfig, *, block: mixers.GatedDeltaNet, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        tp, hidden, values = pg_collection.tp, config.hidden_size, block.sections[2]
        if not config.use_cpu_initialization:
            prepare_fla()
        self._block, self._sections = block, [width // tp.size() for width in block.sections]
        common = {"config": config, "init_method": config.init_method, "bias": False, "tp_group": tp}
        self.in_proj_qkvz = ColumnParallelLinear(hidden, sum(block.sections) + values, **common)
        self.in_proj_ba = ColumnParallelLinear(hidden, 2 * block.value_heads, **common)
        self.out_proj = RowParallelLinear(values, hidden, input_is_parallel=True, skip_bias_add=True, **common)

        def split_by_heads(*shape: int) -> nn.Parameter:
            parameter = nn.Parameter(torch.empty(shape, dtype=config.params_dtype, device=device_of(config)))
            set_tensor_model_parallel_attributes(parameter, True, 0, 1)
            return parameter

        self.conv1d = nn.ParameterDict({"weight": split_by_heads(sum(self._sections), block.conv_width)})
        self.A_log, self.dt_bias = (split_by_heads(block.value_heads // tp.size()) for _ in range(2))
        self.norm = nn.RMSNorm(block.value_dim, block.eps, device=device_of(config), dtype=config.params_dtype)
        self.norm.weight.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]  # all heads share it

    def forward(self, hidden: Tensor, *, packed_seq_params: MicroBatchParams, **_: Any) -> tuple[Tensor, None]:
        """Map [tokens, 1, hidden] to the same shape, with no bias."""
        block, segments = self._block, packed_seq_params.packed.segments
        plan = packed_seq_params.derive(block, lambda: DeltaNetPlan.of(segments, block.conv_width, hidden.device))
        qkv, z = self.in_proj_qkvz(hidden)[0].squeeze(1).split([sum(self._sections), self._sections[2]], dim=1)
        b, a = self.in_proj_ba(hidden)[0].squeeze(1).chunk(2, dim=1)
        log_decay, beta = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias), b.sigmoid()
        output = mix_tokens(plan, qkv, self.conv1d["weight"], log_decay, beta, block.key_dim, block.value_dim)
        return self.out_proj((self.norm(output).flatten(1) * F.silu(z)).unsqueeze(1))


def mix_tokens(
    plan: DeltaNetPlan, qkv: Tensor, conv_weight: Tensor, log_decay: Tensor, beta: Tensor, key_dim: int, value_dim: int
) -> Tensor:
    """Run the convolution and the recurrence over `qkv` [tokens, channels]. Returns [tokens, value heads, d]."""
    mixed = causal_conv(qkv.index_select(0, plan.conv_input).masked_fill_(plan.is_zero, 0), conv_weight)
    values = beta.shape[1] * value_dim
    keys = (mixed.shape[1] - values) // 2
    q, k, v = mixed.split([keys, keys, values], dim=1)
    q, k, v = q.unflatten(1, (-1, key_dim)), k.unflatten(1, (-1, key_dim)), v.unflatten(1, (-1, value_dim))
    outputs, states = list[Tensor](), None
    for launch in plan.launches:
        inputs = [x.index_select(0, launch.conv_rows) for x in (q, k, v)]
        inputs += [x.index_select(0, launch.tokens) for x in (log_decay, beta)]
        initial = None if states is None or launch.parents is None else states.index_select(0, launch.parents)
        output, states = delta_rule(inputs, launch, initial)
        outputs.append(output)
    return torch.cat(outputs).index_select(0, plan.packed_order)


def prepare_fla() -> None:
    """Keep FLA to its Triton kernels, and raise a UserError now if it would refuse the first backward pass."""
    from fla import utils

    # vLLM installs TileLang, and on Hopper FLA would then compile one backward kernel with nvcc.
    os.environ.setdefault("FLA_TILELANG", "0")
    if utils.IS_NVIDIA_HOPPER and not utils.TRITON_ABOVE_3_7_1:
        raise UserError(
            f"On a Hopper GPU, Triton {version('triton')} computes wrong gradients for this model's linear attention. "
            "Install Triton 3.7.1 or later, with the torch that goes with it."
        )


def uses_fla(tensor: Tensor) -> bool:
    """Return whether FLA's kernels compute on this tensor, and not plain PyTorch."""
    return tensor.device.type == "cuda"


def causal_conv(rows: Tensor, weight: Tensor) -> Tensor:
    """Return the SiLU of a causal convolution of `rows` [tokens, channels] with `weight` [channels, width]."""
    if uses_fla(rows):
        from fla.modules.causal_conv1d import causal_conv1d

        return causal_conv1d(rows[None], weight, activation="silu")[0][0]
    return F.silu(F.conv1d(F.pad(rows.T, (weight.shape[1] - 1, 0)), weight[:, None], groups=len(weight))).T


def delta_rule(inputs: Sequence[Tensor], launch: Launch, initial: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Run the recurrence over each segment of a launch. Returns the output and, for prompts, the final states.

    `inputs` are q, k and v as [tokens, heads, d], and the log of the decay and beta as [tokens, value heads].
    """
    options = {"output_final_state": initial is None, "use_qk_l2norm_in_kernel": True}
    if uses_fla(inputs[0]):
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        ends = {"cu_seqlens": launch.cu_seqlens, "cu_seqlens_cpu": launch.cu_seqlens_cpu}
        output, states = chunk_gated_delta_rule(*(x[None] for x in inputs), initial_state=initial, **ends, **options)
        return output[0], states
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    results = [
        torch_chunk_gated_delta_rule(
            *(x[None, start:end] for x in inputs),
            initial_state=None if initial is None else initial[i, None],
            **options,
        )
        for i, (start, end) in enumerate(pairwise(launch.cu_seqlens_cpu.tolist()))
    ]
    outputs, final = zip(*results, strict=True)
    return torch.cat(outputs, dim=1)[0], torch.cat(final) if initial is None else None
