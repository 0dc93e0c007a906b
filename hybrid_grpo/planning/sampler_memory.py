"""What a sampler holds on one GPU besides its weights."""

from dataclasses import dataclass
from math import ceil

from hybrid_grpo.config.engines import VLLM_MAX_BATCHED_TOKENS, VLLM_MAX_SEQUENCES, SamplerSettings
from hybrid_grpo.models.architecture import Dimensions
from hybrid_grpo.planning.cluster import GIB, Cluster

BLOCK_TOKENS = 128  # a multiple of the block size of every attention backend; vLLM keeps one block for itself
LOGIT_COPIES = 4  # in float32: the logits, their scaled copy, the log-probabilities, and the draw's or top-p's scratch
SPARE_SHARE = 0.9  # of the memory that is left once the batch's cache is paid for; the cache takes this too
FEW_SEQUENCES, ROOMY_SEQUENCES = 16, 128
CACHE_STEP = GIB // 4
CPU_CACHE_BYTES = 2 * GIB  # per rank at most, unless one sequence needs more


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
        if experts := dims.experts:  # two buffers with a row for each expert that a token goes to
            mlp = 2 * experts.per_token * max(dims.hidden, 2 * experts.intermediate // tp)
        layer = tokens * (4 * dims.hidden + mlp) * self.itemsize
        return layer + LOGIT_COPIES * 4 * sequences * dims.vocab


class NoLoad(SamplerLoad):
    """A server samples, and holds nothing on the trainer's GPUs."""

    def least_cache(self, tp: int) -> int:
        return 0

    def cache(self, tp: int, room: int, own_bytes: int) -> int:
        return 0

    def workspace(self, tp: int) -> int:
        return 0


def _whole_blocks(tokens: int) -> int:
    return ceil(tokens / BLOCK_TOKENS) * BLOCK_TOKENS
