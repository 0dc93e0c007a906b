"""Estimates a sampler's memory on one GPU besides its weights: the KV cache, the workspace and CUDA graphs."""

from dataclasses import dataclass
from math import ceil

from hybrid_grpo.config.engines import VLLM_MAX_BATCHED_TOKENS, VLLM_MAX_SEQUENCES, SamplerSettings
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.planning.hardware import GIB, GRAPH_BYTES_PER_LAYER, Cluster, vllm_communication_bytes

BLOCK_TOKENS = 128  # a multiple of the block size of every attention backend; vLLM keeps one block for itself
LOGIT_COPIES = 4  # in float32: the logits, their scaled copy, the log-probabilities, and scratch for sampling or top-p
SPARE_SHARE = 0.9  # of the memory that is left after the batch's cache; the cache takes this too
WANTED_SEQUENCES, EVAL_SEQUENCES = 16, 128
CACHE_STEP = GIB // 4
CPU_CACHE_BYTES = 2 * GIB  # per rank at most, unless one sequence needs more
SHORTEST_ROUND_LENGTH = 1024


@dataclass(frozen=True)
class SamplerLoad:
    """A batch to sample, and the bytes per rank that it needs. `tp` is always the sampler's TP size."""

    settings: SamplerSettings
    spec: ModelSpec
    cluster: Cluster
    itemsize: int
    prompt_tokens: int
    completion_tokens: int
    groups: int
    group_size: int
    has_lora: bool = False

    @property
    def sequence_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def sequences(self, tp: int) -> int:
        """Return the number of sequences in flight on one sampler."""
        waiting = ceil(self.groups * tp / self.cluster.ranks) * self.group_size
        return min(waiting, VLLM_MAX_SEQUENCES) if self.settings.use_vllm else waiting

    def token_bytes(self, tp: int) -> int:
        """Return the KV cache that one token takes on a rank."""
        return self.spec.cache_bytes_per_token(tp, self.itemsize)

    def least_cache(self, tp: int) -> int:
        """Return the smallest cache that works. vLLM starts only if one sequence of full length fits."""
        if not self.settings.use_vllm:
            return self.batch_cache(tp)
        longest = max(self.sequence_tokens, self.settings.vllm_max_model_len or 0)
        return (_round_up_to_blocks(longest) + BLOCK_TOKENS) * self.token_bytes(tp)

    def batch_cache(self, tp: int) -> int:
        """Return the cache for all sequences in flight at full length. vLLM holds a group's prompt once."""
        sequences = self.sequences(tp)
        if not self.settings.use_vllm:
            return sequences * self.sequence_tokens * self.token_bytes(tp)
        common = self.prompt_tokens - self.prompt_tokens % BLOCK_TOKENS
        tokens = ceil(sequences / self.group_size) * common + sequences * _round_up_to_blocks(
            self.sequence_tokens - common
        )
        return max((tokens + BLOCK_TOKENS) * self.token_bytes(tp), self.least_cache(tp))

    def most_cache(self, tp: int) -> int:
        """Return the largest useful cache. Evaluation can have more sequences in flight than a small batch."""
        for_evaluation = EVAL_SEQUENCES * _round_up_to_blocks(self.sequence_tokens) * self.token_bytes(tp)
        return ceil(max(for_evaluation, self.batch_cache(tp)) / CACHE_STEP) * CACHE_STEP

    def wanted_cache(self, tp: int) -> int:
        """Return the cache size below which sampling slows down."""
        return max(self.batch_cache(tp), WANTED_SEQUENCES * self.least_cache(tp))

    def max_model_len(self, tp: int, cache: int, positions: int | None) -> int:
        """Return the length to give vLLM, rounded up to a power of two where the model's `positions` are known.

        The length is in the key of vLLM's compile cache, so an exact one would make every dataset compile anew.
        """
        if given := self.settings.vllm_max_model_len:
            return given
        if positions is None or not self._compiles:
            return self.sequence_tokens
        rounded = min(max(1 << (self.sequence_tokens - 1).bit_length(), SHORTEST_ROUND_LENGTH), positions)
        # vLLM refuses a cache under one sequence. Two leave room for error where vLLM sizes the cache from its share.
        has_room = cache >= 2 * _round_up_to_blocks(rounded) * self.token_bytes(tp)
        return rounded if has_room else self.sequence_tokens

    def cache(self, tp: int, room: int, own_bytes: int) -> int:
        """Return the cache size to use, given `room` bytes free for it and `own_bytes` in use by the sampler."""
        settings, batch = self.settings, self.batch_cache(tp)
        if not settings.use_vllm:
            return batch
        if settings.vllm_kv_cache_gb:
            return int(settings.vllm_kv_cache_gb * GIB)
        if not self.cluster.on_gpu:
            return max(min(batch, CPU_CACHE_BYTES), self.least_cache(tp))
        if settings.vllm_gpu_memory_utilization:
            return max(int(settings.vllm_gpu_memory_utilization * self.cluster.gpu_bytes) - own_bytes, 0)
        size = min(room, batch + int(SPARE_SHARE * max(room - batch, 0)))
        rounded = min(size // CACHE_STEP * CACHE_STEP, self.most_cache(tp))
        return max(rounded, min(batch, room), self.least_cache(tp))

    def workspace(self, tp: int) -> int:
        """Return the size of one layer's activations in an engine step, plus the full logits that every rank holds."""
        if self.settings.use_vllm:
            tokens, sequences = VLLM_MAX_BATCHED_TOKENS, VLLM_MAX_SEQUENCES
        else:
            tokens, sequences = self.prompt_tokens, self.sequences(tp)
        layer = tokens * (4 * self.spec.hidden + self._mlp_workspace(tp, reserved=False)) * self.itemsize
        return layer + LOGIT_COPIES * 4 * sequences * self.spec.vocab

    def tables(self, tp: int) -> int:
        """Return the size of vLLM's penalty tables and experts' workspace. They sleep with its weights."""
        if not self.settings.use_vllm:
            return 0
        penalties = 4 * VLLM_MAX_SEQUENCES * (self.spec.vocab + ceil(self.spec.vocab / 32))  # int32 counts, and bits
        return penalties + VLLM_MAX_BATCHED_TOKENS * self._mlp_workspace(tp, reserved=True) * self.itemsize

    def graphs(self) -> int:
        """Return the size of vLLM's CUDA graphs. With LoRA it captures each with an adapter and without."""
        return (2 if self.has_lora else 1) * len(self.spec.layers) * GRAPH_BYTES_PER_LAYER if self._compiles else 0

    def communication(self, tp: int) -> int:
        """Return the size of vLLM's communicators."""
        return vllm_communication_bytes(self.spec, tp) if self.settings.use_vllm else 0

    def own_bytes(self, tp: int, weights: int) -> int:
        """Return what vLLM takes out of its share before the cache. Its communicators exist before it measures."""
        return weights + self.workspace(tp) + self.tables(tp) + self.graphs()

    @property
    def _compiles(self) -> bool:
        settings = self.settings
        runs_here = bool(settings.use_vllm) and not settings.uses_server
        return runs_here and self.cluster.on_gpu and not settings.vllm_enforce_eager

    def _mlp_workspace(self, tp: int, reserved: bool) -> int:
        """Return the most values per token that an MLP needs: in vLLM's reserved workspace, or else outside it."""
        sizes = [
            layer.mlp.sampler_workspace(self.spec.hidden, tp)
            for layer in self.spec.distinct_layers
            if (bool(self.settings.use_vllm) and layer.mlp.vllm_reserves_workspace) == reserved
        ]
        return max(sizes, default=0)


class NoLoad(SamplerLoad):
    """The load when a server samples: nothing on the trainer's GPUs."""

    def least_cache(self, tp: int) -> int:
        return 0

    def cache(self, tp: int, room: int, own_bytes: int) -> int:
        return 0

    def workspace(self, tp: int) -> int:
        return 0

    def tables(self, tp: int) -> int:
        return 0

    def communication(self, tp: int) -> int:
        return 0


def _round_up_to_blocks(tokens: int) -> int:
    return ceil(tokens / BLOCK_TOKENS) * BLOCK_TOKENS
