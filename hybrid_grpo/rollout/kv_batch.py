"""Keys and values for a transformers decoder, whose rows can join and leave, and the attention over them.

transformers' own cache is copied whole for every token, and then again for each query head that shares a key.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AttentionInterface

ATTENTION = "hybrid_grpo"  # the `attn_implementation` that the decoder must have
GROWTH = 64  # columns that a full cache gains
# Not cuDNN, which plans anew for every length.
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

# (layer, query, key, value) -> output, each [rows, its heads, tokens, head_dim]
type Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


@dataclass
class KvBatch:
    layers: list[Tensor]  # each [key and value, rows, kv_heads, columns, head_dim], with zeros after a row's tokens
    lengths: list[int]  # the tokens of each row

    @classmethod
    def prefill(cls, decoder: nn.Module, prompt: Tensor) -> tuple["KvBatch", Tensor]:
        """A batch of one prompt [tokens], and its last hidden state [1, hidden]."""
        layers = []

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            layers.append(torch.stack([key, value]))
            key, value = layers[layer].repeat_interleave(query.shape[1] // key.shape[1], dim=2)
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)

        return cls(layers, [len(prompt)]), _last_hidden(decoder, prompt[None], None, attend)

    @classmethod
    def joined(cls, batches: Sequence["KvBatch"]) -> "KvBatch":
        """The rows of all, in order. A batch may be given several times."""
        if len(batches) == 1:
            return batches[0]
        lengths = [length for batch in batches for length in batch.lengths]
        by_layer = zip(*(batch.layers for batch in batches), strict=True)
        return cls([torch.cat([_resized(part, max(lengths)) for part in parts], dim=1) for parts in by_layer], lengths)

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and the columns that only they needed."""
        self.lengths = [self.lengths[row] for row in rows]
        index, columns = torch.tensor(rows, device=self.layers[0].device), max(self.lengths) + GROWTH
        for layer, cache in enumerate(self.layers):
            self.layers[layer] = cache[:, :, :, :columns].index_select(1, index)

    def extend(self, decoder: nn.Module, tokens: Tensor) -> Tensor:
        """Add one token [rows] to every row, and return its hidden state [rows, hidden]."""
        width, positions = max(self.lengths) + 1, tokens.new_tensor(self.lengths)
        rows = torch.arange(len(tokens), device=tokens.device)
        visible = torch.arange(width, device=tokens.device) <= positions.view(-1, 1, 1, 1)
        mask = None if len(set(self.lengths)) == 1 else visible

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if self.layers[layer].shape[3] < width:
                self.layers[layer] = _resized(self.layers[layer], width - 1 + GROWTH)
            cache = self.layers[layer]
            cache[:, rows, :, positions] = torch.stack([key[:, :, 0], value[:, :, 0]], dim=1)
            # The heads that share a key stand where a sequence's queries would, so they read it once.
            grouped = query.reshape(*key.shape[:2], -1, key.shape[3])
            output = F.scaled_dot_product_attention(grouped, cache[0, :, :, :width], cache[1, :, :, :width], mask)
            return output.reshape(query.shape)

        self.lengths = [length + 1 for length in self.lengths]
        return _last_hidden(decoder, tokens[:, None], positions[:, None], attend)


def _resized(cache: Tensor, columns: int) -> Tensor:
    return cache if cache.shape[3] == columns else F.pad(cache, (0, 0, 0, columns - cache.shape[3]))


def _last_hidden(decoder: nn.Module, ids: Tensor, positions: Tensor | None, attend: Attend) -> Tensor:
    with sdpa_kernel(BACKENDS):
        hidden = decoder(ids, position_ids=positions, use_cache=False, attend=attend).last_hidden_state
    return hidden[:, -1].clone()  # a view would keep every position alive


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, attend: Attend, **_: Any
) -> tuple[Tensor, None]:
    """transformers makes no mask for an attention that it doesn't know, and hands on the decoder's keywords."""
    return attend(module.layer_idx, query, key, value).transpose(1, 2), None


AttentionInterface.register(ATTENTION, _attention)
