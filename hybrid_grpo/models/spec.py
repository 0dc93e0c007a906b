"""`ModelSpec`: a model as a list of layers, each made of blocks. A family builds one from the Hugging Face config."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Protocol

import torch

from hybrid_grpo.models.blocks import Activations, Block, Embedding, Head, Norm, PassShape, TensorSpec
from hybrid_grpo.models.fp8 import SCALES, Fp8
from hybrid_grpo.models.mixers import Attention, GatedDeltaNet
from hybrid_grpo.models.mlps import DenseMLP, Experts


class TensorTable(Protocol):
    """Anything that lists checkpoint tensors, and so has layouts: a `ModelSpec`, or a model's `Lora` adapters."""

    @property
    def tensors(self) -> tuple[TensorSpec, ...]: ...


@dataclass(frozen=True)
class Layer:
    """A pre-norm decoder layer: x += mixer(input_norm(x)), then x += mlp(mlp_norm(x))."""

    input_norm: Norm
    mixer: Attention | GatedDeltaNet  # the block that mixes tokens
    mlp_norm: Norm
    mlp: DenseMLP | Experts
    output_norm: Norm | None = None  # Gemma's two more norms, on the outputs of the mixer and of the MLP

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.input_norm, self.mixer, self.mlp_norm, self.mlp

    def tensors(self, hidden: int) -> list[TensorSpec]:
        """Return the layer's tensors, with names relative to the layer.

        The order decides the order in checkpoint files: the mixer's biases and norms come last.
        """
        mixer = self.mixer.tensors(hidden)
        mlp_norm = "pre_feedforward_layernorm" if self.output_norm else "post_attention_layernorm"
        tensors = [
            *self.input_norm.tensors(hidden, "input_layernorm", "input_layernorm"),
            *(tensor for tensor in mixer if len(tensor.shape) > 1),
            *self.mlp_norm.tensors(hidden, mlp_norm, "pre_mlp_layernorm"),
            *self.mlp.tensors(hidden),
            *(tensor for tensor in mixer if len(tensor.shape) == 1),
        ]
        if self.output_norm:
            tensors += self.output_norm.tensors(hidden, "post_attention_layernorm", "mixer_output_norm")
            tensors += self.output_norm.tensors(hidden, "post_feedforward_layernorm", "mlp_output_norm")
        return tensors

    def activations(self, shape: PassShape) -> Activations:
        """Return the activation memory of the layer's blocks together."""
        mixer, mlp = self.mixer.activations(shape), self.mlp.activations(shape)
        hidden = shape.hidden_values * shape.itemsize
        norms = self.input_norm.saved_bytes(shape) + self.mlp_norm.saved_bytes(shape)
        output_norms = 2 * shape.hidden_values * self.output_norm.saved_itemsize(shape) if self.output_norm else 0
        return Activations(
            saved=norms + output_norms + mixer.saved + mlp.saved,
            dropout_masks=mixer.dropout_masks + mlp.dropout_masks,
            forward=4 * hidden + max(shape.gathered_bytes + mlp.forward, mixer.forward),
            # When the backward pass reaches the mixer, what the MLP and the output norms saved is already free.
            backward=2 * hidden + max(shape.gathered_bytes + mlp.backward, mixer.backward - mlp.saved - output_norms),
        )


@dataclass(frozen=True)
class ModelSpec:
    """A decoder-only language model. Its layers may differ from each other."""

    hidden: int
    embedding: Embedding
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Head
    is_multimodal: bool = False  # the checkpoint is of a vision-language model, and this is its `model.language_model`
    carried: tuple[str, ...] = ()  # prefixes of tensors that are not used, but are copied into each saved model
    quantization: Fp8 | None = None

    @property
    def vocab(self) -> int:
        return self.embedding.vocab

    @property
    def tied(self) -> bool:
        return self.head.tied

    @cached_property
    def unquantized(self) -> "ModelSpec":
        """The same model with all weights in the run's dtype."""
        return replace(self, quantization=None) if self.quantization else self

    @property
    def as_stored(self) -> "ModelSpec":
        """The model as its files hold it, which is before --quant_method."""
        return self if self.quantization and self.quantization.in_blocks else self.unquantized

    @cached_property
    def distinct_layers(self) -> dict[Layer, list[int]]:
        """Each distinct layer, with the indices at which it occurs."""
        indices = defaultdict(list)
        for index, layer in enumerate(self.layers):
            indices[layer].append(index)
        return dict(indices)

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """Each distinct block."""
        quantization = [self.quantization] if self.quantization else []
        in_layers = [block for layer in self.distinct_layers for block in layer.blocks]
        return tuple(dict.fromkeys([*in_layers, self.embedding, self.final_norm, self.head, *quantization]))

    @cached_property
    def experts(self) -> Experts | None:
        """The block of the layers that have experts, or None for a dense model.

        EP and router replay need the same block in all those layers.
        """
        found = [block for block in self.blocks if isinstance(block, Experts)]
        if len(found) > 1:
            raise NotImplementedError(f"All layers with experts must have the same experts, but there are {found}.")
        return found[0] if found else None

    @property
    def needs_sequence_parallel(self) -> bool:
        return any(block.needs_sequence_parallel for block in self.blocks)

    @cached_property
    def tensors(self) -> tuple[TensorSpec, ...]:
        """Every weight of the model's Hugging Face checkpoint, and in FP8 also the scales."""
        tensors = self.embedding.tensors(self.hidden, self.tied)
        relative = {layer: [*map(self._limit_lora, layer.tensors(self.hidden))] for layer in self.distinct_layers}
        if self.quantization:
            relative = {layer: [*self.quantization.quantize(own)] for layer, own in relative.items()}
        for index, layer in enumerate(self.layers):
            tensors += [_place_in_layer(tensor, index) for tensor in relative[layer]]
        after_layers = [
            *self.final_norm.tensors(self.hidden, "model.norm", "decoder.final_layernorm"),
            *self.head.tensors(self.hidden),
        ]
        return (*tensors, *(replace(tensor, layer=len(self.layers) - 1) for tensor in after_layers))

    @cached_property
    def constants(self) -> tuple[TensorSpec, ...]:
        """Small float32 tensors that are never trained. Every rank reads them from the model's files."""
        layers = enumerate(self.layers)
        return tuple(_place_in_layer(tensor, index) for index, layer in layers for tensor in layer.mlp.constants())

    def state_bytes(self, tp: int, itemsize: int) -> int:
        """Return the recurrent state that a sequence takes on one rank of a sampler, over all layers."""
        return sum(layer.mixer.state_bytes(tp, itemsize) for layer in self.layers)

    def cache_bytes_per_token(self, tp: int, itemsize: int) -> int:
        """Return the KV cache that a token takes on one rank of a sampler, over all layers."""
        return sum(
            len(indices) * layer.mixer.cache_bytes_per_token(tp, itemsize)
            for layer, indices in self.distinct_layers.items()
        )

    def _limit_lora(self, tensor: TensorSpec) -> TensorSpec:
        """Allow no adapter on any MLP of a model with experts. PEFT would take its name to mean the experts."""
        is_mlp = tensor.allows_lora and tensor.name.startswith("mlp.")
        return replace(tensor, allows_lora=False) if self.experts and is_mlp else tensor


def parameter_count(table: TensorTable) -> int:
    return sum(prod(tensor.shape) for tensor in table.tensors if not tensor.name.endswith(SCALES))


def local_dtypes(table: TensorTable, dtype: torch.dtype) -> dict[str, torch.dtype]:
    """Return the dtype of each of the trainer's and vLLM's tensors, by local name. `dtype` is the run's."""
    return {name: each.dtype or dtype for each in table.tensors for name in (each.fused_name, each.tied_name) if name}


def _place_in_layer(tensor: TensorSpec, index: int) -> TensorSpec:
    """Return the tensor with its full names, as part of the layer at `index`."""
    return replace(
        tensor,
        name=f"model.layers.{index}.{tensor.name}",
        fused_name=f"model.layers.{index}.{tensor.fused_name}",
        megatron_name=f"decoder.layers.{index}.{tensor.megatron_name}",
        layer=index,
    )
