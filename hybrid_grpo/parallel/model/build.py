"""One rank's part of a Hugging Face model, as a Megatron GPTModel."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from hybrid_grpo.distributed.memory import leave_room_for_nccl
from hybrid_grpo.models.config import rotary_frequencies
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.megatron_names import LAYER_NAMES, OUTER_NAMES, unfused
from hybrid_grpo.parallel.model.layers import block_spec
from hybrid_grpo.parallel.model.moe import expert_options, with_experts
from hybrid_grpo.parallel.router_replay import row_routes
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import padded_vocab, pipeline_stages, sharded_layout, trainer_shard_specs


class PackedGPT(GPTModel):
    """Takes each token's position from `position_ids`, which GPTModel's RoPE ignores. Built with all weights 0."""

    def __init__(self, source: ModelSource, grid: ParallelState, dtype: torch.dtype, recompute: bool) -> None:
        dims, tp_size = source.architecture.dims, grid.groups.tp.size()
        shard_specs = trainer_shard_specs(dims, grid.world.size, tp_size, grid.groups.pp.size(), grid.groups.ep.size())
        config = _megatron_config(source, grid, dtype, recompute)
        block = block_spec(config, len(shard_specs[grid.world.rank].layers))
        super().__init__(
            config,
            with_experts(block) if dims.experts else block,
            vocab_size=padded_vocab(dims.vocab, tp_size),
            max_sequence_length=source.config.max_position_embeddings,
            pre_process=grid.is_first_stage,
            post_process=grid.is_last_stage,
            share_embeddings_and_output_weights=dims.tied,
            position_embedding_type="none",
            pg_collection=grid.groups,
        )
        pad_id = source.config.pad_token_id
        self.pad_id = None if pad_id is None else pad_id % dims.vocab  # negative ids count from the end
        frequencies, self._rope_scale = rotary_frequencies(source.config)
        self.frequencies = frequencies.to(grid.world.device)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)  # no file fills the vocabulary's padding
        # Parameters, not their data: DDP moves that into its own buffer.
        tensors = {self._local_name(name): parameter for name, parameter in self.named_parameters()}
        self.weights = Weights(sharded_layout(source.architecture, shard_specs), grid.world.rank, tensors)
        self.shard_specs, self._table, self._dims = shard_specs, source.architecture.tensors, dims

    def projections_in(self, weight: Tensor) -> list[tuple[str, int]]:
        """The Hugging Face modules whose rows a linear's weight stacks, in order, with how many this rank holds."""
        layout, rank = self.weights.layout, self.weights.rank
        return [
            (tensor.name.removesuffix(".weight"), layout.shard_of(tensor.name, rank).box.size[0])
            for tensor in self._table
            if self.weights.tensors.get(tensor.fused_name) is weight
        ]

    def _preprocess(self, *, input_ids: Tensor, position_ids: Tensor, **inputs: Any) -> tuple[Any, ...]:
        """Private in GPTModel, whose forward gives each layer the second item: RoPE's [row, cos | sin]."""
        embedded, _, *rest = super()._preprocess(input_ids=input_ids, position_ids=position_ids, **inputs)
        if self.pre_process and self.pad_id is not None:
            # transformers gives the pad token's row no gradient from look-ups, even where a template uses that token.
            is_pad = self._between_layers((input_ids == self.pad_id).view(-1, 1, 1))
            embedded = torch.where(is_pad, embedded.detach(), embedded)
        if self.pre_process and self.config.recompute_granularity and not embedded.requires_grad:
            # Megatron's recomputation gives no gradient to the adapters in a layer whose input needs none.
            embedded = embedded.detach().requires_grad_(torch.is_grad_enabled())
        params = inputs["packed_seq_params"]
        if (routes := row_routes(params.row, self._dims)) is not None:
            params.routes = self._between_layers(routes).to(position_ids.device)
        angles = position_ids.view(-1, 1).float() * self.frequencies
        return embedded, self._rope_scale * torch.cat([angles.cos(), angles.sin()], dim=-1), *rest

    def _between_layers(self, by_token: Tensor) -> Tensor:
        """The entries of the tokens whose hidden states this rank holds there."""
        return by_token.chunk(self.tp_group.size())[self.tp_group.rank()] if self.config.sequence_parallel else by_token

    def _local_name(self, name: str) -> str:
        if name in OUTER_NAMES:
            return OUTER_NAMES[name]
        index, _, rest = name.removeprefix("decoder.layers.").partition(".")
        module, _, leaf = unfused(rest).rpartition(".")
        # Indices restart on each stage; layer_number counts through the model, from 1.
        return f"model.layers.{self.decoder.layers[int(index)].layer_number - 1}.{LAYER_NAMES[module]}.{leaf}"


def _sum_gradients(device: torch.device, model: list[nn.Module], num_tokens: Tensor, **options: Any) -> None:
    leave_room_for_nccl(device)  # this, the gradient's norm and a save are the first to use their process groups
    finalize_model_grads(model, None, **options)


def _megatron_config(
    source: ModelSource, grid: ParallelState, dtype: torch.dtype, recompute: bool
) -> TransformerConfig:
    dims, tp_size, pp_size = source.architecture.dims, grid.groups.tp.size(), grid.groups.pp.size()
    stages = [["decoder"] * len(layers) for layers in pipeline_stages(dims.layers, pp_size)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    recomputation = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=dims.layers,
        hidden_size=dims.hidden,
        ffn_hidden_size=dims.intermediate,
        num_attention_heads=dims.heads,
        num_query_groups=max(dims.kv_heads, tp_size),  # with more ranks than KV heads, each rank holds a whole copy
        kv_channels=dims.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=source.config.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        add_qkv_bias=source.architecture.has("q_proj.bias"),
        qk_layernorm=source.architecture.has("q_norm.weight"),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        transformer_impl=grid.transformer_impl,
        bf16=dtype == torch.bfloat16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        perform_initialization=False,
        use_cpu_initialization=grid.world.device.type == "cpu",
        tensor_model_parallel_size=tp_size,
        sequence_parallel=grid.sequence_parallel,
        pipeline_model_parallel_size=pp_size,
        pipeline_model_parallel_layout=stages if pp_size > 1 else None,
        variable_seq_lengths=True,
        # With these two, Megatron only sums gradients: the loss's weights already hold the normaliser.
        calculate_per_token_loss=True,
        finalize_model_grads_func=partial(_sum_gradients, grid.world.device),
        **(recomputation if recompute else {}),
        **(expert_options(dims.experts, grid) if dims.experts else {}),
    )
