"""Builds one rank's part of a `ModelSpec` as a Megatron GPTModel.

Megatron 0.21 deprecates GPTModel in favour of HybridModel. Our modules do run in a HybridModel, but moving would remove
none of them, and has these costs:

- HybridModel counts an attention and an MLP as two layers. Layer numbers, router replay and pipeline stages would no
  longer match the Hugging Face model, and recomputation would save two inputs per layer unless it is regrouped.
- It has no `_preprocess`, so the routes and the pad token's gradient would have to go in through hooks.
- Its parameter names differ from those of the GPTModel checkpoints that `convert` reads and writes.

HybridModel's advantage is a config for each layer. Move when a family needs layers that differ in a config value, which
`merge_arguments` refuses, or when Megatron removes GPTModel.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_config import TransformerConfig
from torch import Tensor, nn

from hybrid_grpo.distributed.memory import leave_room_for_nccl
from hybrid_grpo.models.blocks import HEAD, MEGATRON_HEAD
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.models.spec import ModelSpec, local_dtypes
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.megatron_names import unfused
from hybrid_grpo.parallel.model import fp8
from hybrid_grpo.parallel.model.builders import BuildContext, build_block, build_layer, merge_arguments
from hybrid_grpo.parallel.router_replay import packed_routes
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import pipeline_stages, sharded_layout, trainer_shard_specs


class PackedGPT(GPTModel):
    """One rank's part of a model, for packed sequences. It is built with all weights 0."""

    def __init__(self, source: ModelSource, grid: ParallelState, dtype: torch.dtype, recompute: bool) -> None:
        spec, groups = source.spec, grid.groups
        context = BuildContext(grid.transformer_impl, groups.tp.size(), groups.ep.size())
        shard_specs = trainer_shard_specs(spec, grid.world.size, context.tp, groups.pp.size(), context.ep)
        blocks = [build_block(block, context) for block in spec.blocks]
        decoder = TransformerBlockSubmodules(
            layer_specs=[build_layer(spec.layers[index], context) for index in shard_specs[grid.world.rank].layers],
            layer_norm=build_block(spec.final_norm, context).module,
        )
        arguments = merge_arguments(block.model_arguments for block in blocks)
        embedding_scale = arguments.pop("embedding_scale")
        with fp8.without_matrices() if spec.quantization else nullcontext():
            super().__init__(
                _megatron_config(spec, merge_arguments(block.config for block in blocks), grid, dtype, recompute),
                decoder,
                **arguments,
                max_sequence_length=source.config.max_position_embeddings,
                pre_process=grid.is_first_stage,
                post_process=grid.is_last_stage,
                position_embedding_type="none",
                pg_collection=grid.groups,
            )
        pad_id = source.config.pad_token_id
        self.pad_id = None if pad_id is None else pad_id % spec.vocab  # negative ids count from the end
        self._embedding_scale = float(torch.tensor(embedding_scale, dtype=dtype))  # rounded, as in transformers
        self.shard_specs, self._spec = shard_specs, spec
        layout, tensors = sharded_layout(spec, shard_specs), self._local_parameters()
        if spec.quantization:
            tensors |= fp8.allocate(tensors, layout.local_shapes[grid.world.rank], local_dtypes(spec, dtype))
        for tensor in spec.tensors:
            if tensor.dtype and (built := tensors.get(tensor.fused_name)) is not None and built.dtype != tensor.dtype:
                raise NotImplementedError(f"{tensor.name} must be {tensor.dtype}, but its builder made {built.dtype}.")
        for parameter in self.parameters():
            nn.init.zeros_(parameter)  # no file fills the vocabulary's padding
        self.weights = Weights(layout, grid.world.rank, tensors)

    def projections_in(self, weight: Tensor) -> list[tuple[str, int]]:
        """Return the Hugging Face modules that a linear's weight stacks, in order, each with its rows on this rank."""
        layout, rank = self.weights.layout, self.weights.rank
        names = [tensor.name for tensor in self._spec.tensors if self.weights.tensors.get(tensor.fused_name) is weight]
        rows = [sum(shard.box.size[0] for shard in layout.shards[name] if shard.rank == rank) for name in names]
        return [(name.removesuffix(".weight"), count) for name, count in zip(names, rows, strict=True)]

    def load_constants(self, values: Mapping[str, Tensor]) -> None:
        """Copy in the `ModelSpec.constants` of this rank's layers. `values` are by checkpoint name."""
        layers = {layer.layer_number - 1: layer for layer in self.decoder.layers}
        for tensor in self._spec.constants:
            if tensor.layer in layers:
                within_layer = tensor.megatron_name.removeprefix(f"decoder.layers.{tensor.layer}.")
                attrgetter(within_layer)(layers[tensor.layer]).copy_(values[tensor.name])

    def _preprocess(self, *, input_ids: Tensor, position_ids: Tensor, **inputs: Any) -> tuple[Any, ...]:
        """Embed the tokens, and unpack their routes. Relies on GPTModel's `forward` calling this private method."""
        embedded, *rest = super()._preprocess(input_ids=input_ids, position_ids=position_ids, **inputs)
        if self.pre_process and self._embedding_scale != 1:
            embedded = embedded * self._embedding_scale
        if self.pre_process and self.pad_id is not None:
            # transformers gives the pad token's row no gradient from look-ups, even where a template uses that token.
            is_pad = self._sequence_parallel_part((input_ids == self.pad_id).view(-1, 1, 1))
            embedded = torch.where(is_pad, embedded.detach(), embedded)
        if self.pre_process and self.config.recompute_granularity and not embedded.requires_grad:
            # Megatron's recomputation gives no gradient to the adapters in a layer whose input needs none.
            embedded = embedded.detach().requires_grad_(torch.is_grad_enabled())
        params = inputs["packed_seq_params"]
        if (routes := packed_routes(params.packed, self._spec)) is not None:
            params.routes = self._sequence_parallel_part(routes).to(position_ids.device)
        return embedded, *rest

    def _sequence_parallel_part(self, by_token: Tensor) -> Tensor:
        """Return the entries of the tokens whose hidden states this rank holds between layers."""
        return by_token.chunk(self.tp_group.size())[self.tp_group.rank()] if self.config.sequence_parallel else by_token

    def _local_parameters(self) -> dict[str, Tensor]:
        """Return the parameters under the layouts' local names.

        These are the parameters and not their data, which DDP moves into its own buffer.
        """
        fused_names = {tensor.megatron_name: tensor.fused_name for tensor in self._spec.tensors} | {MEGATRON_HEAD: HEAD}
        parameters: dict[str, Tensor] = {}
        for name, parameter in self.named_parameters():
            if not name.startswith("decoder.layers."):
                parameters[fused_names[name]] = parameter
                continue
            local_index, _, rest = name.removeprefix("decoder.layers.").partition(".")
            # Indices restart on each stage; layer_number counts through the model, from 1.
            index = self.decoder.layers[int(local_index)].layer_number - 1
            # A parameter that stock Megatron lacks, such as a stack of experts, already has its local name.
            own_name = f"model.layers.{index}.{rest}"
            parameters[fused_names.get(f"decoder.layers.{index}.{unfused(rest)}", own_name)] = parameter
        return parameters


def _sum_gradients(device: torch.device, model: list[nn.Module], num_tokens: Tensor, **options: Any) -> None:
    leave_room_for_nccl(device)  # this, the gradient's norm and a save are the first to use their process groups
    finalize_model_grads(model, None, **options)


def _megatron_config(
    spec: ModelSpec, block_arguments: dict[str, Any], grid: ParallelState, dtype: torch.dtype, recompute: bool
) -> TransformerConfig:
    """Return Megatron's config: the blocks' arguments, plus the run's dtype, parallelism and recomputation."""
    tp_size, pp_size = grid.groups.tp.size(), grid.groups.pp.size()
    stages = [["decoder"] * len(layers) for layers in pipeline_stages(len(spec.layers), pp_size)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    recomputation = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=len(spec.layers),
        hidden_size=spec.hidden,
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
        **block_arguments,
    )
