"""A model's shape, and its table of tensors."""

from dataclasses import dataclass
from enum import Enum, auto

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Experts:
    """What takes the place of each layer's MLP in a mixture of experts."""

    count: int
    per_token: int
    intermediate: int  # of one expert
    renormalized: bool = True  # the chosen experts' weights sum to 1


@dataclass(frozen=True)
class Dimensions:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool  # the head is the embedding, and the checkpoint holds it once
    experts: Experts | None = None


class Split(Enum):
    """How tensor parallelism divides a tensor."""

    NONE = auto()
    ROWS = auto()
    COLUMNS = auto()
    KV_HEADS = auto()  # rows, in whole heads; with more ranks than heads, neighbouring ranks hold the same head
    VOCAB = auto()  # rows, after padding


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of a Hugging Face checkpoint."""

    name: str
    shape: tuple[int, ...]
    split: Split
    layer: int  # it lives on the pipeline stage that has this layer
    fused_name: str  # the engines' tensor that holds it; those that share one are stacked by rows, in table order
    expert: int | None = None  # the one of its layer's experts that it belongs to


@dataclass(frozen=True)
class Architecture:
    dims: Dimensions
    tensors: tuple[TensorSpec, ...]

    def has(self, suffix: str) -> bool:
        return any(tensor.name.endswith(suffix) for tensor in self.tensors)
