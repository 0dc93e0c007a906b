"""What all blocks of a model have in common, and the simplest ones. `mixers.py` and `mlps.py` have the others.

A block is plain data, with no PyTorch module in it. It lists its tensors, and knows which parallel sizes it allows and
how much memory it needs. Resharding, the planner and checkpoints ask the blocks, and so know no model family.
`parallel/model/builders.py` turns each type of block into a Megatron module.

The activation counts follow `parallel/model/` tensor by tensor, with a GPU's fused norm and attention.
benchmarks/rehearsal.py checks them against that code.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import ClassVar

import torch

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"
MEGATRON_HEAD = "output_layer.weight"

FLOAT32 = 4  # bytes
VOCAB_MULTIPLE = 64  # vLLM pads the vocabulary to a multiple of this, whatever its TP size


class Split(Enum):
    """How tensor parallelism divides a tensor."""

    NONE = auto()
    ROWS = auto()
    COLUMNS = auto()
    KV_HEADS = auto()  # rows, in whole heads; with more ranks than heads, neighbouring ranks hold the same head
    VOCAB = auto()  # rows, after padding


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of a text model's Hugging Face checkpoint. The blocks of a layer give names relative to that layer.

    Published files may name or stack it differently: see `resharding/file_format.py`.
    """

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
    sections: tuple[int, ...] = ()  # with Split.ROWS, runs of rows that are each split on their own, such as q, k and v


@dataclass(frozen=True)
class PassShape:
    """What a block's activation memory depends on, for one rank's part of a micro-batch."""

    tokens: int  # after the split over CP ranks
    hidden: int
    itemsize: int
    tp: int
    completions: int = 0  # the most that these tokens can belong to
    group_size: int = 1
    prompt_tokens: int = 0  # of the longest prompt
    sequence_tokens: int = 0  # of that prompt with the longest completion
    cp: int = 1
    ep: int = 1
    sequence_parallel: bool = False
    frozen: bool = False  # only LoRA adapters train
    expert_imbalance: float = 1.0  # the busiest EP rank's tokens, as a multiple of an even share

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
    allows_cp: ClassVar[bool] = True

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
    scale: float = 1.0  # multiplies the embeddings, but not a tied head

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
    zero_centered: bool = False  # it multiplies by 1 + weight, in float32

    def tensors(self, width: int, module: str, megatron_module: str) -> list[TensorSpec]:
        name = f"{module}.weight"
        return [TensorSpec(name, (width,), Split.NONE, name, f"{megatron_module}.weight")]

    def saved_bytes(self, shape: PassShape) -> int:
        """Return the size of its input and output, for a norm over the hidden states."""
        return shape.hidden_values * (self.saved_itemsize(shape) + shape.itemsize)

    def saved_itemsize(self, shape: PassShape) -> int:
        """Return the bytes for each value of the input that it saves."""
        return FLOAT32 if self.zero_centered else shape.itemsize


def projection(name: str, shape: tuple[int, int], split: Split, fused_name: str, megatron_name: str) -> TensorSpec:
    """Return the weight of a projection that can have a LoRA adapter."""
    return TensorSpec(name, shape, split, fused_name, megatron_name, allows_lora=True)
