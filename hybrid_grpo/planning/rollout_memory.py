"""What a sampler holds on one GPU besides its weights."""

from dataclasses import dataclass
from math import ceil

from hybrid_grpo.config.engines import VLLM_MAX_BATCHED_TOKENS, VLLM_MAX_SEQUENCES, SamplerSettings
from hybrid_grpo.models.spec import Dimensions
from hybrid_grpo.planning.hardware import GIB, GRAPH_BYTES_PER_LAYER, Cluster, vllm_communication_bytes

BLOCK_TOKENS = 128  # a multiple of the block size of every attention backend; vLLM keeps one block for itself
LOGIT_COPIES = 4  # in float32: the logits, their scaled copy, the log-probabilities, and the draw's or top-p's scratch
SPARE_SHARE = 0.9  # of the memory that is left once the batch's cache is paid for; the cache takes this too
FEW_SEQUENCES, ROOMY_SEQUENCES = 16, 128
CACHE_STEP = GIB // 4
CPU_CACHE_BYTES = 2 * GIB  # per rank at most, unless one sequence needs more
SHORTEST_ROUND_LENGTH = 1024


@dataclass(frozen=True)
class SamplerLoad:
    """A batch to sample. `tp` is always the sampler's."""

    settings: SamplerSettings
    dims: Dimensions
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
        """In flight on one sampler."""
        waiting = ceil(self.groups * tp / self.cluster.ranks) * self.group_size
        return min(waiting, VLLM_MAX_SEQUENCES) if self.settings.use_vllm else waiting

    def token_bytes(self, tp: int) -> int:
        """With more ranks than KV heads, each rank caches a whole head."""
        dims = self.dims
        return 2 * dims.layers * max(dims.kv_heads // tp, 1) * dims.head_dim * self.itemsize

    def least_cache(self, tp: int) -> int:
        """vLLM starts only if it can hold one sequence of its full length."""
        if not self.settings.use_vllm:
            return self.batch_cache(tp)
        longest = max(self.sequence_tokens, self.settings.vllm_max_model_len or 0)
        return (_whole_blocks(longest) + BLOCK_TOKENS) * self.token_bytes(tp)

    def batch_cache(self, tp: int) -> int:
        """For every sequence in flight at full length. vLLM's prefix cache holds a group's prompt once."""
        sequences = self.sequences(tp)
        if not self.settings.use_vllm:
            return sequences * self.sequence_tokens * self.token_bytes(tp)
        common = self.prompt_tokens - self.prompt_tokens % BLOCK_TOKENS
        tokens = ceil(sequences / self.group_size) * common + sequences * _whole_blocks(self.sequence_tokens - common)
        return max((tokens + BLOCK_TOKENS) * self.token_bytes(tp), self.least_cache(tp))

    def most_cache(self, tp: int) -> int:
        """Evaluation can keep more sequences in flight than a small batch does."""
        roomy = ROOMY_SEQUENCES * _whole_blocks(self.sequence_tokens) * self.token_bytes(tp)
        return ceil(max(roomy, self.batch_cache(tp)) / CACHE_STEP) * CACHE_STEP

    def wanted_cache(self, tp: int) -> int:
        """With less, sampling is slower."""
        return max(self.batch_cache(tp), FEW_SEQUENCES * self.least_cache(tp))

    def max_model_len(self, tp: int, cache: int, positions: int | None) -> int:
        """Returns the length to give vLLM, rounded up to a power of two where the model's `positions` are known.

        The length is in the key of vLLM's compile cache, so an exact one would make every dataset compile anew.
        """
        if given := self.settings.vllm_max_model_len:
            return given
        if positions is None or not self._compiles:
            return self.sequence_tokens
        rounded = min(max(1 << (self.sequence_tokens - 1).bit_length(), SHORTEST_ROUND_LENGTH), positions)
        # vLLM refuses a cache under one sequence. Two leave room for error where vLLM sizes the cache from its share.
        has_room = cache >= 2 * _whole_blocks(rounded) * self.token_bytes(tp)
        return rounded if has_room else self.sequence_tokens

    def cache(self, tp: int, room: int, own_bytes: int) -> int:
        """The cache to use where `room` is left for it, beside `own_bytes` of the sampler's own."""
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
        round_figure = min(size // CACHE_STEP * CACHE_STEP, self.most_cache(tp))
        return max(round_figure, min(batch, room), self.least_cache(tp))

    def workspace(self, tp: int) -> int:
        """One layer's activations for an engine step, and the whole vocabulary's logits on every rank."""
        dims, vllm = self.dims, self.settings.use_vllm
        tokens, sequences = (
            (VLLM_MAX_BATCHED_TOKENS, VLLM_MAX_SEQUENCES) if vllm else (self.prompt_tokens, self.sequences(tp))
        )
        mlp = 3 * dims.intermediate // tp
        if dims.experts:
            mlp = 0 if vllm else self._expert_values(tp)  # vLLM's are among its tables
        layer = tokens * (4 * dims.hidden + mlp) * self.itemsize
        return layer + LOGIT_COPIES * 4 * sequences * dims.vocab

    def tables(self, tp: int) -> int:
        """Returns the size of vLLM's penalty tables and experts' workspace. They sleep with its weights."""
        if not self.settings.use_vllm:
            return 0
        penalties = 4 * VLLM_MAX_SEQUENCES * (self.dims.vocab + ceil(self.dims.vocab / 32))  # int32 counts, and bits
        return penalties + VLLM_MAX_BATCHED_TOKENS * self._expert_values(tp) * self.itemsize

    def graphs(self) -> int:
        """Returns the size of vLLM's CUDA graphs. With LoRA it captures each with an adapter and without."""
        return (2 if self.has_lora else 1) * self.dims.layers * GRAPH_BYTES_PER_LAYER if self._compiles else 0

    def communication(self, tp: int) -> int:
        return vllm_communication_bytes(self.dims, tp) if self.settings.use_vllm else 0

    def own_bytes(self, tp: int, weights: int) -> int:
        """Returns what vLLM takes out of its share before the cache. Its communicators exist before it measures."""
        return weights + self.workspace(tp) + self.tables(tp) + self.graphs()

    @property
    def _compiles(self) -> bool:
        settings = self.settings
        runs_here = bool(settings.use_vllm) and not settings.uses_server
        return runs_here and self.cluster.on_gpu and not settings.vllm_enforce_eager

    def _expert_values(self, tp: int) -> int:
        """For one token: two buffers, with a row for each expert that the token goes to."""
        if (experts := self.dims.experts) is None:
            return 0
        hidden, inner = self.dims.hidden, experts.intermediate // tp
        return experts.per_token * (max(hidden, inner) + max(hidden, 2 * inner))


class NoLoad(SamplerLoad):
    """A server samples, and holds nothing on the trainer's GPUs."""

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


def _whole_blocks(tokens: int) -> int:
    return ceil(tokens / BLOCK_TOKENS) * BLOCK_TOKENS
