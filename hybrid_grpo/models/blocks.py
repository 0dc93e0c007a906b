"""The blocks that models are made of.

A block is plain data, with no PyTorch module in it. It lists its tensors, and knows which parallel sizes it allows and
how much memory it needs. Resharding, the planner and checkpoints ask the blocks, and so know no model family.
`parallel/model/builders.py` turns each type of block into a Megatron module.

The activation counts follow `parallel/model/` tensor by tensor, with a GPU's fused norm and attention.
benchmarks/rehearsal.py checks them against that code.
"""

from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import ClassVar

import torch

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
MEGATRON_HEAD = "output_layer.weight"
# Names within a layer. A stack holds its experts' rows one after the other; engines view it as [experts, out, in].
ROUTER, GATE_UP_STACK, DOWN_STACK = "mlp.gate.weight", "mlp.experts.gate_up_proj", "mlp.experts.down_proj"

VOCAB_MULTIPLE = 64  # vLLM pads the vocabulary to a multiple of this, whatever its TP size
GROUPED_MM_MULTIPLE = 8  # a grouped matrix product needs widths that are multiples of this
ROUTER_BYTES = 10  # for each token and expert: the logit and the weight in float32, and the choice twice


class Split(Enum):
    """How tensor parallelism divides a tensor."""

    NONE = auto()
    ROWS = auto()
    COLUMNS = auto()
    KV_HEADS = auto()  # rows, in whole heads; with more ranks than heads, neighbouring ranks hold the same head
    VOCAB = auto()  # rows, after padding


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of a Hugging Face checkpoint. The blocks of a layer give names relative to that layer."""

    name: str
    shape: tuple[int, ...]
    split: Split
    fused_name: str  # the parameter that holds it in vLLM and in the trainer; its parts are stacked by rows, in order
    megatron_name: str  # the parameter that holds it in a stock, unsplit GPTModel with the local layer spec
    layer: int = 0  # the tensor lives on the pipeline stage that has this layer
    dtype: torch.dtype | None = None  # None means the run's --torch_dtype
    allows_lora: bool = False
    kv_heads: int = 1  # the number of heads in its rows, with Split.KV_HEADS
    expert: int | None = None  # the index of the expert that it belongs to
    tied_name: str | None = None  # the name of the copy that the last of several pipeline stages holds


@dataclass(frozen=True)
class PassShape:
    """What a block's activation memory depends on, for one rank's part of a micro-batch."""

    tokens: int  # after the split over CP ranks
    hidden: int
    itemsize: int
    tp: int
    cp: int
    ep: int
    sequence_parallel: bool
    frozen: bool  # only LoRA adapters train
    expert_imbalance: float  # the busiest EP rank's tokens, as a multiple of an even share

    @property
    def hidden_values(self) -> int:
        """The number of hidden-state values that a rank holds between blocks."""
        return self.tokens * self.hidden // (self.tp if self.sequence_parallel else 1)

    @property
    def gathered_bytes(self) -> int:
        """The size of the hidden states once sequence parallelism has gathered them."""
        return self.tokens * self.hidden * self.itemsize


@dataclass(frozen=True)
class Activations:
    """A block's activation memory on one rank, in bytes."""

    saved: int  # for the backward pass
    dropout_masks: int  # also saved, if its LoRA adapters have dropout
    forward: int  # the peak of a forward pass that saves nothing
    backward: int  # what the backward pass needs in addition to `saved`


@dataclass(frozen=True)
class Block:
    """The questions that every block answers. By default, a block allows any parallel sizes."""

    needs_sequence_parallel: ClassVar[bool] = False  # whenever TP is above 1

    def allows_tp(self, size: int) -> bool:
        return True

    def allows_vllm_tp(self, size: int) -> bool:
        return self.allows_tp(size)

    def allows_ep(self, size: int) -> bool:
        return True

    def has_replicated_heads(self, tp: int) -> bool:
        """Return whether several TP ranks hold the same head, and so must sum its gradient."""
        return False

    def describe_sizes(self) -> str:
        """Return the sizes that limit TP, for an error message."""
        return ""

    def find_problem(self, hidden: int) -> str | None:
        """Return why the block can't be trained, as a sentence whose subject is config.json."""
        return None


@dataclass(frozen=True)
class Embedding(Block):
    vocab: int

    def tensors(self, hidden: int, tied: bool) -> list[TensorSpec]:
        shape, megatron_name = (self.vocab, hidden), "embedding.word_embeddings.weight"
        return [TensorSpec(EMBEDDING, shape, Split.VOCAB, EMBEDDING, megatron_name, tied_name=HEAD if tied else None)]

    def allows_vllm_tp(self, size: int) -> bool:
        """Return whether `size` divides the vocabulary as vLLM pads it."""
        padded = self.vocab + -self.vocab % VOCAB_MULTIPLE
        return padded % size == 0

    def describe_sizes(self) -> str:
        return f"vocabulary {self.vocab}"


@dataclass(frozen=True)
class Head(Block):
    """The `lm_head`. A tied head uses the embedding's weight, which a checkpoint holds once."""

    vocab: int
    tied: bool

    def tensors(self, hidden: int) -> list[TensorSpec]:
        return [] if self.tied else [TensorSpec(HEAD, (self.vocab, hidden), Split.VOCAB, HEAD, MEGATRON_HEAD)]


@dataclass(frozen=True)
class Norm(Block):
    """RMSNorm. Its names depend on its place, so its owner gives them."""

    eps: float

    def tensors(self, width: int, module: str, megatron_module: str) -> list[TensorSpec]:
        name = f"{module}.weight"
        return [TensorSpec(name, (width,), Split.NONE, name, f"{megatron_module}.weight")]

    def saved_bytes(self, shape: PassShape) -> int:
        """Return the size of its input and output, for a norm over the hidden states."""
        return 2 * shape.hidden_values * shape.itemsize


@dataclass(frozen=True)
class Attention(Block):
    """Causal grouped-query attention with RoPE."""

    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    qk_norm: Norm | None = None  # over each head of the queries and keys

    def tensors(self, hidden: int) -> list[TensorSpec]:
        output_name, output_shape = "self_attn.o_proj.weight", (hidden, self.heads * self.head_dim)
        tensors = [
            *self._qkv_tensors("weight", (hidden,)),
            _linear(output_name, output_shape, Split.COLUMNS, output_name, "self_attention.linear_proj.weight"),
        ]
        if self.qkv_bias:
            tensors += self._qkv_tensors("bias", ())
        if self.qk_norm:
            tensors += self.qk_norm.tensors(self.head_dim, "self_attn.q_norm", "self_attention.q_layernorm")
            tensors += self.qk_norm.tensors(self.head_dim, "self_attn.k_norm", "self_attention.k_layernorm")
        return tensors

    def allows_tp(self, size: int) -> bool:
        """Return whether the query heads split evenly, and the KV heads either split or replicate evenly."""
        return self.heads % size == 0 and (self.kv_heads % size == 0 or size % self.kv_heads == 0)

    def has_replicated_heads(self, tp: int) -> bool:
        return tp > self.kv_heads

    def describe_sizes(self) -> str:
        return f"{self.heads} attention heads, {self.kv_heads} KV heads"

    def cache_bytes_per_token(self, tp: int, itemsize: int) -> int:
        """Return the KV cache that a token takes on one rank of a sampler."""
        return 2 * self._key_width(tp) * itemsize

    def activations(self, shape: PassShape) -> Activations:
        query = shape.tokens * self.heads // shape.tp * self.head_dim * shape.itemsize
        key = shape.tokens * self._key_width(shape.tp) * shape.itemsize
        projected = query + 2 * key
        normalised = query + key if self.qk_norm else 0
        rotated, output = query + key, query
        # The keys and values of the full packed sequence are gathered and selected, and both have gradients. The kernel
        # also holds the key and value gradients for every query head, and the query gradients in float32.
        backward = 8 * query + shape.cp * (10 * key + 2 * query)
        if shape.cp > 1:  # the gradients are summed in float32
            backward += query + 2 * shape.cp * key
        return Activations(
            saved=projected + normalised + rotated + output,
            dropout_masks=shape.hidden_values + query // shape.itemsize,
            forward=8 * query + 4 * shape.cp * key,  # the partial outputs are merged in float32
            backward=backward,
        )

    def _key_width(self, tp: int) -> int:
        """Return the width of a rank's keys. With more ranks than KV heads, each rank holds one full head."""
        return max(self.kv_heads // tp, 1) * self.head_dim

    def _qkv_tensors(self, leaf: str, columns: tuple[int, ...]) -> list[TensorSpec]:
        query = TensorSpec(
            name=f"self_attn.q_proj.{leaf}",
            shape=(self.heads * self.head_dim, *columns),
            split=Split.ROWS,
            fused_name=f"self_attn.qkv_proj.{leaf}",
            megatron_name=f"self_attention.linear_qkv.{leaf}",
            allows_lora=leaf == "weight",
        )
        key = replace(
            query,
            name=f"self_attn.k_proj.{leaf}",
            shape=(self.kv_heads * self.head_dim, *columns),
            split=Split.KV_HEADS,
            kv_heads=self.kv_heads,
        )
        return [query, key, replace(key, name=f"self_attn.v_proj.{leaf}")]


@dataclass(frozen=True)
class DenseMLP(Block):
    """A SwiGLU MLP."""

    intermediate: int

    vllm_reserves_workspace: ClassVar[bool] = False

    @property
    def active_width(self) -> int:
        """The inner width that one token passes through."""
        return self.intermediate

    def tensors(self, hidden: int) -> list[TensorSpec]:
        gate_up_names = "mlp.gate_up_proj.weight", "mlp.linear_fc1.weight"
        down_names = "mlp.down_proj.weight", "mlp.linear_fc2.weight"
        return [
            _linear("mlp.gate_proj.weight", (self.intermediate, hidden), Split.ROWS, *gate_up_names),
            _linear("mlp.up_proj.weight", (self.intermediate, hidden), Split.ROWS, *gate_up_names),
            _linear("mlp.down_proj.weight", (hidden, self.intermediate), Split.COLUMNS, *down_names),
        ]

    def allows_tp(self, size: int) -> bool:
        return self.intermediate % size == 0

    def describe_sizes(self) -> str:
        return f"MLP width {self.intermediate}"

    def sampler_workspace(self, hidden: int, tp: int) -> int:
        """Return the number of temporary values that a token needs on one rank of a sampler."""
        return 3 * self.intermediate // tp

    def activations(self, shape: PassShape) -> Activations:
        values = shape.tokens * self.intermediate // shape.tp
        inner = values * shape.itemsize
        saved = 3 * inner  # gate, up and their product
        return Activations(saved, dropout_masks=shape.hidden_values + values, forward=saved, backward=2 * inner)


@dataclass(frozen=True)
class Experts(Block):
    """A mixture of SwiGLU experts with a softmax router. LoRA applies to neither."""

    count: int
    per_token: int
    intermediate: int  # of one expert
    renormalized: bool = True  # the chosen experts' weights sum to 1

    needs_sequence_parallel: ClassVar[bool] = True  # so that each token goes to its experts from one rank
    vllm_reserves_workspace: ClassVar[bool] = True  # once, at start-up

    @property
    def active_width(self) -> int:
        """The inner width that one token passes through, over all its experts."""
        return self.per_token * self.intermediate

    def tensors(self, hidden: int) -> list[TensorSpec]:
        tensors = [TensorSpec(ROUTER, (self.count, hidden), Split.NONE, ROUTER, "mlp.router.weight")]
        projections = (
            ("gate_proj", (self.intermediate, hidden), Split.ROWS, GATE_UP_STACK, "linear_fc1"),
            ("up_proj", (self.intermediate, hidden), Split.ROWS, GATE_UP_STACK, "linear_fc1"),
            ("down_proj", (hidden, self.intermediate), Split.COLUMNS, DOWN_STACK, "linear_fc2"),
        )
        for expert in range(self.count):
            for projection, shape, split, stack, linear in projections:
                name = f"mlp.experts.{expert}.{projection}.weight"
                checkpoint_key = f"mlp.experts.experts.{expert}.{linear}.weight"
                tensors.append(TensorSpec(name, shape, split, stack, checkpoint_key, expert=expert))
        return tensors

    def allows_tp(self, size: int) -> bool:
        return self.intermediate % size == 0

    def allows_vllm_tp(self, size: int) -> bool:
        """Return whether vLLM accepts this TP size. It refuses more ranks than experts."""
        return self.allows_tp(size) and size <= self.count

    def allows_ep(self, size: int) -> bool:
        return self.count % size == 0

    def describe_sizes(self) -> str:
        return f"{self.count} experts, MLP width {self.intermediate}"

    def find_problem(self, hidden: int) -> str | None:
        if not 1 <= self.per_token <= self.count:
            return f"sends each token to {self.per_token} of {self.count} experts. Correct those values."
        if self.intermediate % GROUPED_MM_MULTIPLE or hidden % GROUPED_MM_MULTIPLE:
            return (
                f"has experts whose widths are no multiples of {GROUPED_MM_MULTIPLE}, as a grouped matrix product "
                "needs. Use another model."
            )
        return None

    def sampler_workspace(self, hidden: int, tp: int) -> int:
        """Return the number of temporary values that a token needs: two buffers, with a row for each of its experts."""
        inner = self.intermediate // tp
        return self.per_token * (max(hidden, inner) + max(hidden, 2 * inner))

    def activations(self, shape: PassShape) -> Activations:
        """Return the memory of a rank that routes its own tokens, and computes the tokens sent to its experts."""
        own_tokens = shape.tokens // shape.tp
        rows = int(own_tokens * self.per_token * (shape.expert_imbalance if shape.ep > 1 else 1))
        inputs, inner = rows * shape.hidden * shape.itemsize, rows * self.intermediate * shape.itemsize
        router = own_tokens * self.count * ROUTER_BYTES
        # Gate and up, the activation and its product with up are always saved. Frozen experts don't save their inputs.
        saved = router + (4 * inner if shape.frozen else inputs + 5 * inner)
        # Rows are copied as they are sorted by rank, sent, and sorted by expert; and again on their way back.
        dispatch = (4 if shape.ep > 1 else 3) * inputs
        stack_gradient = self.count // shape.ep * 2 * self.intermediate * shape.hidden * shape.itemsize
        backward = dispatch if shape.frozen else max(dispatch, 2 * stack_gradient)
        return Activations(saved, dropout_masks=0, forward=router + dispatch + 4 * inner, backward=backward)


def _linear(name: str, shape: tuple[int, int], split: Split, fused_name: str, megatron_name: str) -> TensorSpec:
    """Return the weight of a projection that can have a LoRA adapter."""
    return TensorSpec(name, shape, split, fused_name, megatron_name, allows_lora=True)
