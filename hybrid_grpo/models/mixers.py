"""The blocks that mix tokens: attention, and the gated delta net."""

from dataclasses import dataclass, replace
from typing import ClassVar

from hybrid_grpo.models.blocks import FLOAT32, Activations, Block, Norm, PassShape, Split, TensorSpec, projection

CONV_WEIGHT = "conv1d.weight"  # [channels, width] here, and [channels, 1, width] in files
DELTA_CHUNK_TOKENS = 64  # FLA computes the recurrent state once per chunk
DELTA_SCALAR_BYTES = 28  # saved for each token and head: the steps of the decay and of beta, and the norms' scales


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding. It turns the first `2 * len(frequencies)` values of each head."""

    frequencies: tuple[float, ...]  # radians per position
    factor: float = 1.0  # on cos and sin


@dataclass(frozen=True)
class Attention(Block):
    """Causal grouped-query attention."""

    heads: int
    kv_heads: int
    head_dim: int
    qkv_bias: bool = False
    qk_norm: Norm | None = None  # over each head of the queries and keys
    rope: Rope | None = None
    window: int | None = None  # a token attends to this many tokens, itself included
    softmax_scale: float | None = None  # None means 1 / sqrt(head_dim)
    gated: bool = False  # q_proj gives [query | gate] for each head, and sigmoid(gate) multiplies the head's output
    fused_in_files: bool = False  # the checkpoint has one qkv_proj

    def tensors(self, hidden: int) -> list[TensorSpec]:
        output_name, output_shape = "self_attn.o_proj.weight", (hidden, self.heads * self.head_dim)
        tensors = [
            *self._qkv_tensors("weight", (hidden,)),
            projection(output_name, output_shape, Split.COLUMNS, output_name, "self_attention.linear_proj.weight"),
        ]
        if self.qkv_bias:
            tensors += self._qkv_tensors("bias", ())
        if self.qk_norm:
            tensors += self.qk_norm.tensors(self.head_dim, "self_attn.q_norm", "self_attention.q_layernorm")
            tensors += self.qk_norm.tensors(self.head_dim, "self_attn.k_norm", "self_attention.k_layernorm")
        return tensors

    def allows_tp(self, size: int) -> bool:
        """Return whether the query heads split evenly, and the KV heads either split or replicate evenly."""
        may_replicate = size % self.kv_heads == 0 and not self.fused_in_files
        return self.heads % size == 0 and (self.kv_heads % size == 0 or may_replicate)

    def has_replicated_heads(self, tp: int) -> bool:
        return tp > self.kv_heads

    def describe_sizes(self) -> str:
        return f"{self.heads} attention heads, {self.kv_heads} KV heads"

    def cache_bytes_per_token(self, tp: int, itemsize: int) -> int:
        """Return the KV cache that a token takes on one rank of a sampler."""
        return 2 * self._key_width(tp) * itemsize

    def state_bytes(self, tp: int, itemsize: int) -> int:
        return 0

    def activations(self, shape: PassShape) -> Activations:
        query = shape.tokens * self.heads // shape.tp * self.head_dim * shape.itemsize
        key = shape.tokens * self._key_width(shape.tp) * shape.itemsize
        projected = query + 2 * key
        normalised = (query + key) * self.qk_norm.saved_itemsize(shape) // shape.itemsize if self.qk_norm else 0
        gate = 3 * query if self.gated else 0  # its projection, its sigmoid, and the product
        rotated, output = query + key, query
        # The keys and values of the full packed sequence are gathered and selected, and both have gradients. The kernel
        # also holds the key and value gradients for every query head, and the query gradients in float32.
        backward = 8 * query + shape.cp * (10 * key + 2 * query)
        copies = self._window_copies(shape)
        if shape.cp > 1 or copies:  # the gradients are summed in float32
            backward += query + 2 * shape.cp * key
        backward += copies * (4 * key + 2 * query) // shape.tokens
        return Activations(
            saved=projected + normalised + rotated + output + gate,
            dropout_masks=shape.hidden_values + query // shape.itemsize,
            # The partial outputs are merged in float32.
            forward=8 * query + 4 * shape.cp * key + 2 * copies * key // shape.tokens,
            backward=backward,
        )

    def _window_copies(self, shape: PassShape) -> int:
        """Return how many more keys a window selects: each completion has its own copy of its prompt's last ones."""
        if self.window is None or shape.sequence_tokens <= self.window:
            return 0
        by_completions = shape.completions * min(self.window, shape.prompt_tokens)
        chunks = 2 if shape.cp > 1 else 1  # of a completion on one rank
        return chunks * min(by_completions, shape.group_size * shape.tokens * shape.cp)

    def _key_width(self, tp: int) -> int:
        """Return the width of a rank's keys. With more ranks than KV heads, each rank holds one full head."""
        return max(self.kv_heads // tp, 1) * self.head_dim

    def _qkv_tensors(self, leaf: str, columns: tuple[int, ...]) -> list[TensorSpec]:
        query = TensorSpec(
            name=f"self_attn.q_proj.{leaf}",
            shape=((2 if self.gated else 1) * self.heads * self.head_dim, *columns),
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
        if self.fused_in_files:
            sections = query.shape[0], key.shape[0], key.shape[0]
            return [replace(query, name=query.fused_name, shape=(sum(sections), *columns), sections=sections)]
        return [query, key, replace(key, name=f"self_attn.v_proj.{leaf}")]


@dataclass(frozen=True)
class GatedDeltaNet(Block):
    """Qwen3.5's linear attention: a short causal convolution, then a recurrence with one state matrix for each head."""

    key_heads: int
    value_heads: int
    key_dim: int  # of one head
    value_dim: int
    conv_width: int
    eps: float  # of the norm over each head's output

    allows_cp: ClassVar[bool] = False  # the recurrence needs a sequence's tokens in order, on one rank
    window: ClassVar[None] = None

    @property
    def heads(self) -> int:
        return self.key_heads

    @property
    def sections(self) -> tuple[int, int, int]:
        """The widths of q, k and v, which are the convolution's channels."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim

    def tensors(self, hidden: int) -> list[TensorSpec]:
        def tensor(name: str, shape: tuple[int, ...], split: Split, fused_name: str | None = None) -> TensorSpec:
            fused_name = fused_name or name
            names = f"linear_attn.{fused_name}", f"self_attention.{fused_name}"
            return TensorSpec(f"linear_attn.{name}", shape, split, *names, allows_lora="proj" in name)

        channels, values = sum(self.sections), self.sections[2]
        qkv = tensor("in_proj_qkv.weight", (channels, hidden), Split.ROWS, "in_proj_qkvz.weight")
        return [
            replace(qkv, sections=self.sections),
            tensor("in_proj_z.weight", (values, hidden), Split.ROWS, "in_proj_qkvz.weight"),
            tensor("in_proj_b.weight", (self.value_heads, hidden), Split.ROWS, "in_proj_ba.weight"),
            tensor("in_proj_a.weight", (self.value_heads, hidden), Split.ROWS, "in_proj_ba.weight"),
            replace(tensor(CONV_WEIGHT, (channels, self.conv_width), Split.ROWS), sections=self.sections),
            tensor("out_proj.weight", (hidden, values), Split.COLUMNS),
            tensor("A_log", (self.value_heads,), Split.ROWS),
            tensor("dt_bias", (self.value_heads,), Split.ROWS),
            tensor("norm.weight", (self.value_dim,), Split.NONE),
        ]

    def allows_tp(self, size: int) -> bool:
        return self.key_heads % size == 0

    def describe_sizes(self) -> str:
        return f"{self.key_heads} linear-attention key heads"

    def cache_bytes_per_token(self, tp: int, itemsize: int) -> int:
        return 0

    def state_bytes(self, tp: int, itemsize: int) -> int:
        """Return what a sequence of any length takes on a sampler's rank: the state and the convolution's tail."""
        return self._state_bytes(tp) + (self.conv_width - 1) * sum(self.sections) // tp * itemsize

    def activations(self, shape: PassShape) -> Activations:
        channels = shape.tokens * sum(self.sections) // shape.tp * shape.itemsize
        values = shape.tokens * self.sections[2] // shape.tp * shape.itemsize
        heads = shape.tokens * self.value_heads // shape.tp
        within_chunks = heads * DELTA_CHUNK_TOKENS * shape.itemsize  # a square matrix for each chunk and head
        initial_states = shape.completions * self._state_bytes(shape.tp)
        chunks = shape.tokens // DELTA_CHUNK_TOKENS + shape.completions  # a completion's last chunk may be short
        chunk_states = chunks * self._state_bytes(shape.tp) // FLOAT32 * shape.itemsize
        # The projection, the convolution's input, and the rule's inputs; then z, and four steps of the gated norm.
        saved = 3 * channels + 5 * values + within_chunks + heads * DELTA_SCALAR_BYTES + initial_states
        return Activations(
            saved=saved,
            dropout_masks=2 * shape.hidden_values + values // shape.itemsize,
            forward=4 * channels + 3 * values + within_chunks + chunk_states + initial_states,
            backward=3 * values + 2 * chunk_states + initial_states,  # the states are computed again, with gradients
        )

    def _state_bytes(self, tp: int) -> int:
        return self.value_heads // tp * self.key_dim * self.value_dim * FLOAT32
