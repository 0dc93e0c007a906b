"""Our norm, MLP and attention, which replace Megatron's where those lack a feature or lay out weights unlike vLLM."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.extensions.transformer_engine import (
    TELayerNormColumnParallelLinear,
    TERowParallelLinear,
)
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, layers
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from hybrid_grpo.parallel.extensions import APEX, extension
from hybrid_grpo.parallel.model.attention import packed_attention
from hybrid_grpo.parallel.packing import PackedSequence
from hybrid_grpo_kernels.backend import add_matmul
from hybrid_grpo_kernels.rope import rotate
from hybrid_grpo_kernels.swiglu import swiglu

# Each kind of linear, and its switch for adding the weight's gradient straight into DDP's buffer. They are looked up by
# type(): without Transformer Engine, Megatron's wrappers of its layers are no classes.
FUSION_SWITCHES = {
    ColumnParallelLinear: "gradient_accumulation_fusion",
    RowParallelLinear: "gradient_accumulation_fusion",
    TELayerNormColumnParallelLinear: "fuse_wgrad_accumulation",
    TERowParallelLinear: "fuse_wgrad_accumulation",
}


# Megatron's modules read these switches, and the modules below that replace them don't. Each must keep its default.
NORM_SWITCHES = ("layernorm_zero_centered_gamma",)
ACTIVATION_SWITCHES = (
    "activation_func_clamp_value",
    "activation_func_tanh_clamp_scale",
    "activation_func_tanh_clamp_scale_linear",
    "activation_func_fp8_input_store",
    "glu_linear_offset",
)
ATTENTION_SWITCHES = (
    "window_size",
    "softmax_scale",
    "softmax_type",
    "attn_logit_softcapping",
    "apply_query_key_layer_scaling",
    "attention_output_gate",
    "qk_l2_norm",
    "qk_clip",
    "no_rope_freq",
    "rotary_interleaved",
    "multi_latent_attention",
)
SWIGLU = {"gated_linear_unit": True, "activation_func": F.silu, "add_bias_linear": False}


def check_switches(module: type, config: TransformerConfig, defaults: Iterable[str], **required: object) -> None:
    """Raise if `config` asks for something that `module` would ignore.

    The switches in `defaults` must have Megatron's default values, and those in `required` the given values.
    """
    for name, value in ({name: getattr(TransformerConfig, name) for name in defaults} | required).items():
        if (found := getattr(config, name)) != value:
            raise NotImplementedError(f"{module.__name__} doesn't implement {name} = {found!r}, only {value!r}.")


def is_linear(module: nn.Module) -> bool:
    return type(module) in FUSION_SWITCHES


def splits_inputs(linear: nn.Module) -> bool:
    """Return whether the linear layer is row-parallel."""
    return type(linear) in (RowParallelLinear, TERowParallelLinear)


def weight_input(linear: nn.Module, inputs: Tensor) -> Tensor:
    """Return what the linear's weight multiplies. A fused norm doesn't expose its output, so it is recomputed."""
    norm = getattr(linear, "layer_norm_weight", None)
    return inputs if norm is None else F.rms_norm(inputs, norm.shape, norm, linear.eps)  # type: ignore[arg-type]


def fuse_gradient_accumulation(model: nn.Module) -> None:
    """Make each linear layer add its weight gradient straight into DDP's float32 buffer.

    The gradient is then neither stored nor rounded to bfloat16. Megatron's own switch refuses to work without apex,
    whose kernel may round float32. Relies on Megatron's local linears calling that kernel through the name replaced
    here.
    """
    if not (extension(APEX).is_active and next(model.parameters()).dtype == torch.bfloat16):
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate)
    for linear in filter(is_linear, model.modules()):
        setattr(linear, FUSION_SWITCHES[type(linear)], True)


def _accumulate(inputs: Tensor, output_grad: Tensor, total: Tensor) -> None:
    add_matmul(total, output_grad.T, inputs)


class GatedMLP(MLP):
    """SwiGLU with our kernel. Megatron's fusion uses torch.compile, which recompiles when the length changes."""

    def __init__(self, config: TransformerConfig, **megatron_options: Any) -> None:
        check_switches(GatedMLP, config, ACTIVATION_SWITCHES, **SWIGLU)
        super().__init__(config, **megatron_options)

    def forward(self, hidden_states: Tensor, **_: Any) -> tuple[Tensor, Tensor | None]:
        gate_up, _no_bias = self.linear_fc1(hidden_states)
        return self.linear_fc2(swiglu(gate_up))


class RMSNorm(nn.RMSNorm):
    """Replaces Megatron's local norm, which refuses sequence parallelism and ignores the model's dtype and device."""

    returns_residual = False

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        check_switches(RMSNorm, config, NORM_SWITCHES, normalization="RMSNorm")
        device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
        super().__init__(hidden_size, eps, device=device, dtype=config.params_dtype)
        # Tells Megatron to sum this gradient over the TP ranks, each of which saw a part of the sequence.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class MicroBatchParams(PackedSeqParams):
    """What a layer needs to know about a packed sequence. It is the only argument that recomputation keeps as is."""

    def __init__(self, packed: PackedSequence, dropout_seed: int | None) -> None:
        super().__init__()
        self.packed, self.dropout_seed = packed, dropout_seed
        self.routes: Tensor | None = None  # this rank's, set by the model: [tokens, layers, experts per token]


class PackedCoreAttention(nn.Module):
    """Applies RoPE, and attends over a packed sequence whose completions share their prompts."""

    def __init__(self, config: TransformerConfig, pg_collection: Any, **megatron_options: Any) -> None:
        check_switches(PackedCoreAttention, config, ATTENTION_SWITCHES, attention_dropout=0.0)
        super().__init__()
        self._group = pg_collection.cp

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *_: None,
        attention_bias: Tensor,
        packed_seq_params: MicroBatchParams,
        **__: Any,
    ) -> Tensor:
        """Map [tokens, 1, heads, d] to [tokens, 1, heads * d]. `attention_bias` carries RoPE's cosines and sines."""
        q, k = (rotate(x.squeeze(1), attention_bias) for x in (q, k))
        output = packed_attention(q, k, v.squeeze(1), packed_seq_params.packed.attention_plan, self._group)
        return output.view(len(q), 1, -1)


class StackedSelfAttention(SelfAttention):
    """Keeps a rank's QKV rows as [q | k | v], like vLLM. Megatron interleaves them by KV head."""

    def __init__(self, config: TransformerConfig, **megatron_options: Any) -> None:
        check_switches(StackedSelfAttention, config, ATTENTION_SWITCHES)
        super().__init__(config, **megatron_options)

    def forward(self, *args: Any, rotary_pos_emb: Tensor, **options: Any) -> Any:
        """Pass RoPE's table to the core attention as its bias, the only tensor that Megatron passes on unchanged."""
        return super().forward(*args, **options | {"attention_bias": rotary_pos_emb})

    def get_query_key_value_tensors(self, hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor, Tensor]:
        mixed, _bias = self.linear_qkv(hidden_states)
        heads = mixed.unflatten(-1, (-1, self.hidden_size_per_attention_head))
        kv_heads = self.num_query_groups_per_partition
        query, key, value = heads.split([self.num_attention_heads_per_partition, kv_heads, kv_heads], dim=2)
        if self.config.qk_layernorm:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        return query, key, value
