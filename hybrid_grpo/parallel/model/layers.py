"""Our norm, MLP and attention, which replace Megatron's where those lack a feature or lay out weights unlike vLLM."""

from collections.abc import Callable, Hashable, Iterable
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
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from hybrid_grpo.models.mixers import Rope
from hybrid_grpo.parallel.context_parallel import AttentionPlan, plan_window_attention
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


def weight_input(linear: Any, inputs: Tensor) -> Tensor:
    """Return what the linear's weight multiplies: the inputs, after the norm that Transformer Engine fuses in."""
    norm = getattr(linear, "layer_norm_weight", None)
    return inputs if norm is None else _rms_norm(inputs, norm, linear.eps, linear.zero_centered_gamma)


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
        return self.linear_fc2(self._activate(gate_up))

    def _activate(self, gate_up: Tensor) -> Tensor:
        return swiglu(gate_up)


class GeluMLP(GatedMLP):
    """Gemma's MLP, with GELU in place of SiLU."""

    def _activate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.gelu(gate, approximate="tanh") * up


class RMSNorm(nn.RMSNorm):
    """Replaces Megatron's local norm, which refuses sequence parallelism and ignores the model's dtype and device."""

    returns_residual = False

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        check_switches(RMSNorm, config, (), normalization="RMSNorm")
        super().__init__(hidden_size, eps, device=device_of(config), dtype=config.params_dtype)
        self._zero_centered = config.layernorm_zero_centered_gamma
        # Tells Megatron to sum this gradient over the TP ranks, each of which saw a part of the sequence.
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def forward(self, x: Tensor) -> Tensor:
        return _rms_norm(x, self.weight, self.eps, self._zero_centered)


def _rms_norm(x: Tensor, weight: Tensor, eps: float | None, zero_centered: bool) -> Tensor:
    if zero_centered:  # in bfloat16, 1 + weight would lose most of a small weight
        return F.rms_norm(x.float(), weight.shape, weight.float() + 1, eps).to(x.dtype)
    return F.rms_norm(x, weight.shape, weight, eps)


class OutputNormLayer(TransformerLayer):
    """A layer that also normalises the outputs of its attention and its MLP, before it adds them to the residual."""

    def __init__(self, config: TransformerConfig, *args: Any, **megatron_options: Any) -> None:
        super().__init__(config, *args, **megatron_options)
        self.mixer_output_norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.mlp_output_norm = RMSNorm(config, config.hidden_size, config.layernorm_epsilon)
        self.self_attention.register_forward_hook(lambda _, __, result: (self.mixer_output_norm(result[0]), None))
        self.mlp.register_forward_hook(lambda _, __, result: (self.mlp_output_norm(result[0]), None))


class MicroBatchParams(PackedSeqParams):
    """What a layer needs to know about a packed sequence. It is the only argument that recomputation keeps as is."""

    def __init__(self, packed: PackedSequence, dropout_seed: int | None) -> None:
        super().__init__()
        self.packed, self.dropout_seed = packed, dropout_seed
        self.routes: Tensor | None = None  # this rank's, set by the model: [tokens, layers, experts per token]
        self._derived: dict[Hashable, Any] = {}

    def derive[T](self, key: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`, which is computed once for all the layers that give this key."""
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]


class PackedCoreAttention(nn.Module):
    """Applies RoPE, and attends over a packed sequence whose completions share their prompts."""

    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: Any,
        *,
        rope: Rope | None = None,
        window: int | None = None,
        scale: float | None = None,
        **megatron_options: Any,
    ) -> None:
        check_switches(PackedCoreAttention, config, ATTENTION_SWITCHES, attention_dropout=0.0)
        super().__init__()
        self._group, self._rope, self._window, self._scale = pg_collection.cp, rope, window, scale
        self._frequencies = torch.tensor(rope.frequencies if rope else ()).to(device_of(config), non_blocking=True)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *_: None, packed_seq_params: MicroBatchParams, **__: Any
    ) -> Tensor:
        """Map [tokens, 1, heads, d] to [tokens, 1, heads * d]."""
        q, k, v, packed = q.squeeze(1), k.squeeze(1), v.squeeze(1), packed_seq_params.packed
        if rope := self._rope:
            cos_sin = packed_seq_params.derive(rope, lambda: self._rope_table(rope, packed.positions))
            q, k = _rotate_start(q, cos_sin), _rotate_start(k, cos_sin)
        plan = packed_seq_params.derive(("window", self._window), lambda: self._plan(packed))
        return packed_attention(q, k, v, plan, self._group, self._scale).view(len(q), 1, -1)

    def _rope_table(self, rope: Rope, positions: Tensor) -> Tensor:
        """Return [tokens, cos | sin]. Megatron's own RoPE would ignore the positions."""
        angles = positions.view(-1, 1).float() * self._frequencies
        return rope.factor * torch.cat([angles.cos(), angles.sin()], dim=-1)

    def _plan(self, packed: PackedSequence) -> AttentionPlan:
        segments, window = packed.segments, self._window
        longest = max(each.length + (0 if each.parent is None else segments[each.parent].length) for each in segments)
        if window is None or longest <= window:
            return packed.attention_plan
        return plan_window_attention(segments, packed.partition, packed.cp_rank, window, packed.tokens.device)


def _rotate_start(heads: Tensor, cos_sin: Tensor) -> Tensor:
    """Apply RoPE to as many values at the start of each head as the table has columns."""
    if (width := cos_sin.shape[1]) == heads.shape[2]:
        return rotate(heads, cos_sin)
    return torch.cat([rotate(heads[..., :width], cos_sin), heads[..., width:]], dim=-1)


class StackedSelfAttention(SelfAttention):
    """Keeps a rank's QKV rows as [q | k | v], like vLLM. Megatron interleaves them by KV head."""

    def __init__(self, config: TransformerConfig, **megatron_options: Any) -> None:
        check_switches(StackedSelfAttention, config, ATTENTION_SWITCHES)
        super().__init__(config, **megatron_options)

    def get_query_key_value_tensors(self, hidden_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        """Return the queries, keys and values, and with `attention_output_gate` also the gate."""
        mixed, _bias = self.linear_qkv(hidden_states)
        heads = mixed.unflatten(-1, (-1, self.hidden_size_per_attention_head))
        kv_heads = self.num_query_groups_per_partition
        query, key, value = heads.split([heads.shape[2] - 2 * kv_heads, kv_heads, kv_heads], dim=2)
        query, *gate = query.unflatten(2, (-1, 2)).unbind(3) if self.config.attention_output_gate else (query,)
        if self.config.qk_layernorm:
            query, key = self.q_layernorm(query), self.k_layernorm(key)
        return query, key, value, *gate

    def _apply_output_gate(self, output: Tensor, gate: Tensor) -> Tensor:
        """Replaces Megatron's private method, whose torch.compile recompiles when the length changes."""
        return output * gate.sigmoid().flatten(2)


def device_of(config: TransformerConfig) -> str | int:
    """Return the device on which a module creates its tensors."""
    return "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
