"""The planner's inputs: the job (`Workload`), one way to run it (`Candidate`), and what a rank holds of a model."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import ceil, prod

from hybrid_grpo.algorithm.schedule import groups_in_flight, prompts_per_step
from hybrid_grpo.config.engines import VLLM_MAX_SEQUENCES, ParallelDims
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.blocks import TensorSpec
from hybrid_grpo.models.fp8 import FP8
from hybrid_grpo.models.lora import ALL_LINEAR, Lora, slot_rank
from hybrid_grpo.models.spec import ModelSpec, TensorTable, parameter_count
from hybrid_grpo.planning.cards import Card
from hybrid_grpo.planning.defaults import longest_completion
from hybrid_grpo.planning.hardware import Cluster, card_of
from hybrid_grpo.planning.reward_models import RewardModels
from hybrid_grpo.planning.rollout_memory import NoLoad, SamplerLoad
from hybrid_grpo.resharding.model_layouts import ShardSpec, local_shapes_of, pipeline_stages, same_slices

ITEMSIZES = {"bfloat16": 2, "float32": 4}


class Shards:
    """Counts the parameters of a model, or of its adapters, that one rank holds. With `itemsize`, it counts bytes.

    Experts are counted separately, for speed: they are most of the tensors, and they divide evenly.
    """

    def __init__(self, table: TensorTable, num_layers: int, itemsize: int | None = None) -> None:
        def size_of(tensor: TensorSpec) -> int:
            return 1 if itemsize is None else tensor.dtype.itemsize if tensor.dtype else itemsize

        self._dense = defaultdict[int, list[TensorSpec]](list)  # by the size of a value
        self._experts_by_layer = [0] * num_layers
        for tensor in table.tensors:
            if tensor.expert is None:
                self._dense[size_of(tensor)].append(tensor)
            else:
                self._experts_by_layer[tensor.layer] += size_of(tensor) * prod(tensor.shape)
        self._dense_counts: dict[tuple[int, int, int], int] = {}
        self.whole = parameter_count(table)  # always in parameters, as in a checkpoint: no padding or replicas

    def on_sampler(self, tp: int) -> int:
        """Return the count on a rank of vLLM, which divides the experts over its TP ranks."""
        return self.dense(ParallelDims(tp), 0) + sum(self._experts_by_layer) // tp

    def on_trainer(self, mesh: ParallelDims, stage: int) -> int:
        """Return the count on a rank of a pipeline stage. It is the same on all ranks of that stage."""
        return self.dense(mesh, stage) + self.experts(mesh, stage)

    def dense(self, mesh: ParallelDims, stage: int) -> int:
        if (key := (mesh.tp, mesh.pp, stage)) not in self._dense_counts:
            shard_spec = ShardSpec(0, mesh.tp, self._layers(mesh, stage), mesh.pp > 1 and stage == mesh.pp - 1)
            self._dense_counts[key] = sum(
                size * sum(map(prod, local_shapes_of(tensors, shard_spec).values()))
                for size, tensors in self._dense.items()
            )
        return self._dense_counts[key]

    def experts(self, mesh: ParallelDims, stage: int) -> int:
        layers = self._layers(mesh, stage)
        return sum(self._experts_by_layer[layers.start : layers.stop]) // mesh.ep

    def _layers(self, mesh: ParallelDims, stage: int) -> range:
        return pipeline_stages(len(self._experts_by_layer), mesh.pp)[stage]


@lru_cache(maxsize=8)
def shards_of(spec: ModelSpec, lora: Lora | None = None) -> Shards:
    """Return the counts for the model, or for `lora` if given. Cached, since a refusal plans one model many times."""
    return Shards(lora or spec, len(spec.layers))


@lru_cache(maxsize=8)
def bytes_of(spec: ModelSpec, itemsize: int) -> Shards:
    """Return the bytes of the model's weights, with FP8's scales. `itemsize` is that of the run's dtype."""
    return Shards(spec, len(spec.layers), itemsize)


@dataclass(frozen=True, kw_only=True)
class Candidate(ParallelDims):
    """One set of the planner's choices, except for the size of the KV cache."""

    sampler_tp: int
    shared: bool  # whether a GPU holds the weights once, and so never offloads them
    sequence_parallel: bool
    recompute: bool
    micro_batch_tokens: int
    sleep_level: int
    offload_model: bool
    offload_optimizer: bool
    remote: bool = False  # a server samples

    @property
    def flags(self) -> dict[str, int | bool]:
        return {
            "tensor_model_parallel_size": self.tp,
            "pipeline_model_parallel_size": self.pp,
            "context_parallel_size": self.cp,
            "expert_model_parallel_size": self.ep,
            **({} if self.remote else {"vllm_tensor_parallel_size": self.sampler_tp}),
            "sequence_parallel": self.sequence_parallel,
            "gradient_checkpointing": self.recompute,
            "micro_batch_tokens": self.micro_batch_tokens,
            "sleep_level": self.sleep_level,
            "offload_model": self.offload_model,
            "offload_optimizer": self.offload_optimizer,
        }


@dataclass(frozen=True)
class Workload:
    """A job to plan: its settings, its model and its hardware."""

    settings: Settings  # with its defaults, and None for what the planner is to choose
    spec: ModelSpec
    cluster: Cluster
    prompt_tokens: int  # of the longest prompt
    rewards: RewardModels
    sequence_limit: int = VLLM_MAX_SEQUENCES  # for a planned --vllm_max_num_seqs
    mean_prompt_tokens: int | None = None  # known only with the data

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[str(self.settings.model.torch_dtype)]

    @property
    def sequence_tokens(self) -> int:
        return self.prompt_tokens + self.settings.completion_tokens

    @property
    def usual_prompt_tokens(self) -> int:
        """The prompt length that a step's time is estimated for."""
        return min(self.mean_prompt_tokens or self.prompt_tokens, self.prompt_tokens)

    @property
    def has_reference(self) -> bool:
        """Whether the KL term needs its own weights. With LoRA, the reference is the model without adapters."""
        return self.settings.loss.beta > 0 and (self.lora is None or self.settings.model.ref_model is not None)

    @cached_property
    def card(self) -> Card:
        return card_of(self.settings.hardware)

    @cached_property
    def lora(self) -> Lora | None:
        return Lora.of(self.settings.model, self.spec)

    @cached_property
    def base(self) -> Shards:
        return shards_of(self.spec)

    @cached_property
    def base_bytes(self) -> Shards:
        return bytes_of(self.spec, self.itemsize)

    @cached_property
    def reference_bytes(self) -> Shards:
        """--quant_method doesn't apply to a separate reference model."""
        return bytes_of(self.spec.as_stored, self.itemsize)

    @cached_property
    def _fp8_tensors(self) -> list[TensorSpec]:
        """The FP8 weights outside the experts, of one layer of each kind."""
        firsts = {indices[0] for indices in self.spec.distinct_layers.values()}
        return [one for one in self.spec.tensors if one.dtype == FP8 and one.expert is None and one.layer in firsts]

    @cached_property
    def trained(self) -> Shards:
        return shards_of(self.spec, self.lora) if self.lora else self.base

    @cached_property
    def served(self) -> Shards | None:
        """The sampler's copy of the adapters. vLLM makes room for whole fused layers, so this counts every layer."""
        model = self.settings.model
        if self.settings.sampler.uses_server:
            return None
        if self.lora and self.settings.sampler.use_vllm:
            model = model.model_copy(update={"lora_rank": slot_rank(model.lora_rank), "target_modules": (ALL_LINEAR,)})
        lora = Lora.of(model, self.spec)
        return shards_of(self.spec, lora) if lora else None

    @cached_property
    def sampler(self) -> SamplerLoad:
        settings, cluster = self.settings, self.cluster
        completion, group_size = longest_completion(settings)[0], settings.batch.num_generations
        sizes = self.prompt_tokens, completion, groups_in_flight(settings.batch, cluster.ranks), group_size
        load = NoLoad if settings.sampler.uses_server else SamplerLoad
        return load(
            settings.sampler,
            self.spec,
            cluster,
            self.itemsize,
            *sizes,
            evaluates=settings.evaluation.eval_temperature is not None,  # filled in for a run that evaluates
            sequence_limit=self.sequence_limit,
        )

    @cached_property
    def groups(self) -> int:
        """The number of groups in a step's batch."""
        return prompts_per_step(self.settings.batch, self.cluster.ranks)

    def shares(self, mesh: ParallelDims, sampler_tp: int) -> bool:
        """Return whether a GPU holds the weights only once with this layout."""
        remote = self.settings.sampler.uses_server
        return remote or same_slices(mesh.tp, mesh.pp, sampler_tp, self.spec.experts, mesh.ep)

    def widened_bytes(self, mesh: ParallelDims) -> int:
        """Return the size of a rank's largest FP8 tensor in the run's dtype. One is widened at a time."""
        spec = self.spec
        if not spec.quantization:
            return 0
        shard_spec = ShardSpec(0, mesh.tp, range(len(spec.layers)), False)
        sizes = [*map(prod, local_shapes_of(self._fp8_tensors, shard_spec).values())]
        if spec.experts:  # the gate and up projections of all the rank's experts are one tensor
            sizes.append(spec.experts.count // mesh.ep * 2 * spec.experts.intermediate * spec.hidden)
        return max(sizes) * self.itemsize

    def replicas(self, mesh: ParallelDims) -> int:
        return self.cluster.ranks // mesh.replica_ranks

    def replica_groups(self, mesh: ParallelDims) -> int:
        return ceil(self.groups / self.replicas(mesh))

    def replica_tokens(self, mesh: ParallelDims) -> int:
        """Return the most tokens that one DP replica trains on in a step. A group's prompt counts once."""
        completions = self.settings.batch.num_generations * self.settings.completion_tokens
        return self.replica_groups(mesh) * (self.prompt_tokens + completions)
