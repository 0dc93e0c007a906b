"""A transformers KV cache whose rows can join and leave."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from transformers import DynamicCache


@dataclass
class KvBatch:
    """Rows are padded on the left, so that every row's next token lands in the same column."""

    cache: DynamicCache  # each layer: keys and values of [rows, kv_heads, width, head_dim]
    lengths: list[int]  # the tokens of each row; the width is the largest

    @classmethod
    def prefill(cls, decoder: torch.nn.Module, prompt: torch.Tensor) -> tuple["KvBatch", torch.Tensor]:
        """A batch of one prompt [tokens], and its last hidden state [1, hidden]."""
        cache = DynamicCache()
        return cls(cache, [len(prompt)]), _last_hidden(decoder, prompt[None], None, None, cache)

    @classmethod
    def joined(cls, batches: Sequence["KvBatch"]) -> "KvBatch":
        """The rows of all, in order. A batch may be given several times."""
        if len(batches) == 1:
            return batches[0]
        lengths = [length for batch in batches for length in batch.lengths]
        width = max(lengths)

        def stacked(parts: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat([F.pad(part, (0, 0, width - part.shape[2], 0)) for part in parts])

        cache = DynamicCache()
        for index, layers in enumerate(zip(*(batch.cache.layers for batch in batches), strict=True)):
            cache.update(stacked([layer.keys for layer in layers]), stacked([layer.values for layer in layers]), index)
        return cls(cache, lengths)

    def keep(self, rows: list[int]) -> None:
        """Drop the other rows, and the columns that only they used."""
        self.lengths = [self.lengths[row] for row in rows]
        width = max(self.lengths)
        index = torch.tensor(rows, device=self.cache.layers[0].keys.device)
        for layer in self.cache.layers:
            layer.keys, layer.values = layer.keys[index, :, -width:], layer.values[index, :, -width:]

    def extend(self, decoder: torch.nn.Module, tokens: torch.Tensor) -> torch.Tensor:
        """Add one token [rows] to every row, and return its hidden state [rows, hidden]."""
        width = max(self.lengths)
        positions = tokens.new_tensor(self.lengths)[:, None]
        mask = torch.arange(width + 1, device=tokens.device) >= width - positions
        self.lengths = [length + 1 for length in self.lengths]
        return _last_hidden(decoder, tokens[:, None], mask, positions, self.cache)


def _last_hidden(
    decoder: torch.nn.Module,
    ids: torch.Tensor,
    mask: torch.Tensor | None,
    positions: torch.Tensor | None,
    cache: DynamicCache,
) -> torch.Tensor:
    # By position, since transformers renamed the cache's keyword within the versions that we support.
    hidden = decoder(ids, mask, positions, cache, use_cache=True).last_hidden_state
    return hidden[:, -1].clone()  # a view would keep every position alive
