"""Estimates a sampler's memory on one GPU besides its weights: the KV cache, the workspace and CUDA graphs."""

from dataclasses import dataclass
from math import ceil

from hybrid_grpo.config.engines import VLLM_MAX_BATCHED_TOKENS, VLLM_MAX_SEQUENCES, SamplerSettings
from hybrid_grpo.models.blocks import FLOAT32, PassShape
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.planning.hardware import GIB, GRAPH_BYTES_PER_LAYER, Cluster, vllm_communication_bytes
from hybrid_grpo.planning.vllm_cache import PagedCache, paged_cache

LOGIT_COPIES = 4  # in float32: the logits, their scaled copy, the log-probabilities, and scratch for sampling or top-p
STATE_COPIES = 3  # of one layer's recurrent states in a step: the old ones, the update, and the new ones
SPARE_SHARE = 0.9  # of the memory that is left after the batch's cache; the cache takes this too
EVAL_SEQUENCES = 128
CACHE_STEP = GIB // 4
CPU_CACHE_BYTES = 2 * GIB  # per rank at most, unless one sequence needs more
SHORTEST_ROUND_LENGTH = 1024
HIGHER_SEQUENCE_LIMITS = (1024, 768, 512, 384)  # the first is vLLM's own default on an H100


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
    is_lora_server: bool = False  # its requests may come with an adapter or without
    evaluates: bool = False  # besides this batch, it samples validation rows, however many they are
    sequence_limit: int = VLLM_MAX_SEQUENCES  # for a planned --vllm_max_num_seqs

    @property
    def sequence_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def sequences(self, tp: int) -> int:
        """Return the number of the batch's sequences that one sampler runs at once."""
        return min(self._submitted(tp), self.max_num_seqs(tp)) if self.settings.use_vllm else self._submitted(tp)

    def max_num_seqs(self, tp: int) -> int:
        """Return --vllm_max_num_seqs, which sizes vLLM's tables and logits, and decides which graphs it captures."""
        wanted = max(self._submitted(tp), VLLM_MAX_SEQUENCES if self.evaluates else 1)
        return self.settings.vllm_max_num_seqs or min(wanted, self.sequence_limit)

    def higher_limits(self, tp: int) -> list[int]:
        """Return the values of `sequence_limit` with which more of the batch would run at once, highest first."""
        is_planned = self.settings.use_vllm and not (self.settings.vllm_max_num_seqs or self.settings.uses_server)
        return list(HIGHER_SEQUENCE_LIMITS) if is_planned and self._submitted(tp) > self.sequence_limit else []

    def cache_tokens(self, tp: int, cache: int) -> int:
        """Return how many tokens `cache` bytes hold, as sequences of full length with their recurrent states."""
        if not self.settings.use_vllm:
            return cache * self.sequence_tokens // self._sequence_bytes(tp)
        return cache * self._paged(tp).round_up(self.sequence_tokens) // self._sequence_bytes(tp)

    def least_cache(self, tp: int) -> int:
        """Return the smallest cache that works. vLLM starts only if one sequence of full length fits."""
        if not self.settings.use_vllm:
            return self.batch_cache(tp)
        return self._paged(tp).to_start(max(self.sequence_tokens, self.settings.vllm_max_model_len or 0))

    def batch_cache(self, tp: int) -> int:
        """Return the cache for all sequences in flight at full length. vLLM holds a group's prompt once."""
        sequences = self.sequences(tp)
        if not self.settings.use_vllm:
            return sequences * self._sequence_bytes(tp)
        prompts = ceil(sequences / self.group_size)
        batch = self._paged(tp).for_batch(prompts, sequences, self.prompt_tokens, self.sequence_tokens)
        return max(batch, self.least_cache(tp))

    def most_cache(self, tp: int) -> int:
        """Return the largest useful cache. Evaluation can have more sequences in flight than a small batch."""
        return ceil(max(EVAL_SEQUENCES * self._sequence_bytes(tp), self.batch_cache(tp)) / CACHE_STEP) * CACHE_STEP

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
        has_room = cache >= 2 * self._paged(tp).to_admit(rounded)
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
        steps = max(size // CACHE_STEP, min(ceil(batch / CACHE_STEP), room // CACHE_STEP))
        return min(CACHE_STEP * max(steps, ceil(self.least_cache(tp) / CACHE_STEP)), self.most_cache(tp))

    def workspace(self, tp: int) -> int:
        """Return the size of one layer's activations in an engine step, plus the full logits that every rank holds."""
        if self.settings.use_vllm:
            tokens, sequences = VLLM_MAX_BATCHED_TOKENS, self.max_num_seqs(tp)
        else:
            tokens, sequences = self.prompt_tokens, self.sequences(tp)
        mlp = tokens * self._mlp_workspace(tp, reserved=False) * self.itemsize
        if self.spec.quantization:  # a linear's input is copied to FP8. It is at most a third of the MLP's values
            mlp += mlp // (3 * self.itemsize)
        layer = 4 * tokens * self.spec.hidden * self.itemsize + max(mlp, self._recurrent_workspace(tp, tokens))
        return layer + LOGIT_COPIES * 4 * sequences * self.spec.vocab

    def tables(self, tp: int) -> int:
        """Return the size of vLLM's penalty tables and reserved workspace. They sleep with its weights."""
        if not self.settings.use_vllm:
            return 0
        sequences = self.max_num_seqs(tp)
        penalties = 4 * sequences * (self.spec.vocab + ceil(self.spec.vocab / 32))  # int32 counts, and bits
        experts = VLLM_MAX_BATCHED_TOKENS * self._mlp_workspace(tp, reserved=True) * self.itemsize
        state = max(layer.mixer.state_bytes(tp, self.itemsize) for layer in self.spec.distinct_layers)
        return penalties + max(experts, sequences * state)  # one buffer also takes a layer's prefilled states

    def graphs(self) -> int:
        """Return the size of vLLM's CUDA graphs. A server captures each with an adapter and without."""
        sets = 2 if self.is_lora_server else 1
        return sets * len(self.spec.layers) * GRAPH_BYTES_PER_LAYER if self._compiles else 0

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

    def _submitted(self, tp: int) -> int:
        """Return the number of the batch's sequences that one sampler is given."""
        return ceil(self.groups * tp / self.cluster.ranks) * self.group_size

    def _paged(self, tp: int) -> PagedCache:
        return paged_cache(self.spec, tp, self.itemsize, self.cluster.on_gpu)

    def _sequence_bytes(self, tp: int) -> int:
        """Return the cache for a sequence of full length. The transformers sampler keeps the keys outside a window."""
        if self.settings.use_vllm:
            return self._paged(tp).to_decode(self.sequence_tokens)
        keys_and_values = self.sequence_tokens * self.spec.cache_bytes_per_token(tp, self.itemsize)
        return keys_and_values + self.spec.state_bytes(tp, self.itemsize)

    def _recurrent_workspace(self, tp: int, tokens: int) -> int:
        """Return what a recurrent layer needs in a step: the trainer's forward pass, and copies of its states."""
        itemsize = self.itemsize if self.settings.use_vllm else FLOAT32  # in which transformers runs the recurrence
        shape = PassShape(tokens=tokens, hidden=self.spec.hidden, itemsize=itemsize, tp=tp)
        sizes = [
            layer.mixer.activations(shape).forward + STATE_COPIES * self.sequences(tp) * state
            for layer in self.spec.distinct_layers
            if (state := layer.mixer.state_bytes(tp, self.itemsize))
        ]
        return max(sizes, default=0)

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
