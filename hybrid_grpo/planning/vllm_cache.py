"""How vLLM divides its cache into blocks, and how many of them sequences hold.

vLLM sorts layers by what they cache: all keys and values, those in a window, or a recurrent state. It cuts each kind
into groups of equally many layers. One block serves one group, and all groups take their blocks from one pool.
tests/planning/test_vllm_cache.py compares this module with a running engine.
"""

from collections import Counter
from dataclasses import dataclass
from math import ceil

from hybrid_grpo.config.engines import VLLM_BLOCK_TOKENS, VLLM_MAX_BATCHED_TOKENS
from hybrid_grpo.models.mixers import DELTA_CHUNK_TOKENS
from hybrid_grpo.models.spec import ModelSpec

BLOCK_TOKENS = 128  # a multiple of the block size of every attention backend
IN_FLIGHT_TOKENS = 2 * VLLM_MAX_BATCHED_TOKENS  # vLLM schedules two steps ahead, and frees none of their blocks
RUNNING_STATES = 2  # a sequence's current state, and its state at the last block boundary for the prefix cache
GROUP_PADDING = 1.5  # vLLM pads all kinds of layers to one count, if the counts differ by less than this factor


@dataclass(frozen=True)
class PagedCache:
    """The layout of vLLM's cache on one rank. All results are in bytes."""

    block_tokens: int
    block_bytes: int
    windows: tuple[int | None, ...]  # of each group of attention layers
    state_groups: int
    on_gpu: bool

    def to_start(self, tokens: int) -> int:
        """Return the least cache with which vLLM starts for this `max_model_len`. It keeps one block for itself."""
        return self.to_admit(tokens) + self.block_bytes

    def to_admit(self, tokens: int) -> int:
        """Return the most that a sequence holds while it is prefilled. A GPU's kernel writes one more state."""
        blocks = sum(
            self._blocks(tokens) if window is None else self._blocks(min(window + IN_FLIGHT_TOKENS, tokens)) + 1
            for window in self.windows
        )
        return (blocks + self.state_groups * (RUNNING_STATES + self.on_gpu)) * self.block_bytes

    def to_decode(self, tokens: int) -> int:
        """Return what a running sequence of this length holds, if it shares nothing."""
        return (self._attention_blocks(tokens) + self.state_groups * RUNNING_STATES) * self.block_bytes

    def for_batch(self, prompts: int, sequences: int, prompt_tokens: int, sequence_tokens: int) -> int:
        """Return the cache for a batch at full length. It holds a prompt's whole blocks and its final state once."""
        common = prompt_tokens - prompt_tokens % self.block_tokens
        own = sequence_tokens - common
        all_tokens = prompts * self._blocks(common) + sequences * self._blocks(own)
        attention = prompts * self._attention_blocks(common) + sequences * self._attention_blocks(own)
        prefilling = sum(window is not None for window in self.windows) * self._blocks(IN_FLIGHT_TOKENS)
        blocks = min(attention + prefilling, len(self.windows) * all_tokens) + self.state_groups * prompts + 1
        return (blocks + self.state_groups * RUNNING_STATES * sequences) * self.block_bytes

    def round_up(self, tokens: int) -> int:
        """Return the length rounded up to whole blocks."""
        return self._blocks(tokens) * self.block_tokens

    def _attention_blocks(self, tokens: int) -> int:
        """Return the blocks for a run of tokens. A window can start and end inside a block."""
        blocks = self._blocks(tokens)
        return sum(blocks if window is None else min(blocks, self._blocks(window) + 1) for window in self.windows)

    def _blocks(self, tokens: int) -> int:
        return ceil(tokens / self.block_tokens)


def paged_cache(spec: ModelSpec, tp: int, itemsize: int, on_gpu: bool) -> PagedCache:
    """Return the layout that vLLM chooses for the model."""
    kinds = Counter[tuple[int, int, int | None]]()
    for layer, indices in spec.distinct_layers.items():
        mixer = layer.mixer
        kinds[mixer.cache_bytes_per_token(tp, itemsize), mixer.state_bytes(tp, itemsize), mixer.window] += len(indices)
    token_bytes, state_bytes = max(kind[0] for kind in kinds), max(kind[1] for kind in kinds)
    block_tokens = BLOCK_TOKENS
    if state_bytes and token_bytes:  # blocks grow until one holds a state, which is then padded to fill it
        multiple = DELTA_CHUNK_TOKENS if on_gpu else VLLM_BLOCK_TOKENS
        block_tokens = ceil(state_bytes / (multiple * token_bytes)) * multiple
    fewest, most = min(kinds.values()), max(kinds.values())
    group_layers = most if most < GROUP_PADDING * fewest else fewest
    groups = [kind for kind, count in kinds.items() for _ in range(ceil(count / group_layers))]
    windows = tuple(window for _, state, window in groups if not state)
    block_bytes = group_layers * max(block_tokens * token_bytes, state_bytes)
    return PagedCache(block_tokens, block_bytes, windows, len(groups) - len(windows), on_gpu)
