"""What is to run, one way to run it, and how many parameters a rank then holds."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import ceil, prod

from hybrid_grpo.algorithm.schedule import prompts_per_generation, prompts_per_step
from hybrid_grpo.config.engines import ParallelDims
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.lora import ALL_LINEAR, Lora, slot_rank
from hybrid_grpo.models.spec import Architecture, Dimensions
from hybrid_grpo.planning.hardware import Cluster
from hybrid_grpo.planning.reward_models import RewardModels
from hybrid_grpo.planning.rollout_memory import NoLoad, SamplerLoad
from hybrid_grpo.resharding.model_layouts import ShardSpec, pipeline_stages, same_slices, sharded_layout


class Shards:
    """Experts are counted apart: they are most of a table, every layer has the same, and they divide evenly."""

    def __init__(self, table: Architecture) -> None:
        self._dims = table.dims
        self._dense = Architecture(table.dims, tuple(tensor for tensor in table.tensors if tensor.expert is None))
        self._experts = sum(prod(tensor.shape) for tensor in table.tensors if tensor.expert is not None)
        self._counted: dict[tuple[int, int, int], int] = {}
        # In a checkpoint: no padding, and no copies.
        self.whole = self._experts + sum(prod(tensor.shape) for tensor in self._dense.tensors)

    def on_sampler(self, tp: int) -> int:
        """vLLM splits each expert over its TP ranks."""
        return self.dense(ParallelDims(tp), 0) + self._experts // tp

    def on_trainer(self, mesh: ParallelDims, stage: int) -> int:
        """All the ranks of a stage hold equally many."""
        return self.dense(mesh, stage) + self.experts(mesh, stage)

    def dense(self, mesh: ParallelDims, stage: int) -> int:
        if (key := (mesh.tp, mesh.pp, stage)) not in self._counted:
            shard_spec = ShardSpec(0, mesh.tp, self._layers(mesh, stage), mesh.pp > 1 and stage == mesh.pp - 1)
            self._counted[key] = sum(map(prod, sharded_layout(self._dense, [shard_spec]).local_shapes[0].values()))
        return self._counted[key]

    def experts(self, mesh: ParallelDims, stage: int) -> int:
        return self._experts and self._experts // self._dims.layers * len(self._layers(mesh, stage)) // mesh.ep

    def _layers(self, mesh: ParallelDims, stage: int) -> range:
        return pipeline_stages(self._dims.layers, mesh.pp)[stage]


@lru_cache(maxsize=8)
def shards_of(table: Architecture) -> Shards:
    """Advice plans one model many times over."""
    return Shards(table)


ITEMSIZES = {"bfloat16": 2, "float32": 4}


@dataclass(frozen=True, kw_only=True)
class Candidate(ParallelDims):
    """The planner's choices, but for the KV cache's size."""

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
    settings: Settings  # with its defaults, and None for what the planner is to choose
    architecture: Architecture
    cluster: Cluster
    prompt_tokens: int  # of the longest
    rewards: RewardModels

    @property
    def dims(self) -> Dimensions:
        return self.architecture.dims

    @property
    def itemsize(self) -> int:
        return ITEMSIZES[str(self.settings.model.torch_dtype)]

    @property
    def sequence_tokens(self) -> int:
        return self.prompt_tokens + self.settings.completion_tokens

    @property
    def has_reference(self) -> bool:
        """Whether the KL term needs weights of its own. Otherwise it turns the adapters off."""
        return self.settings.loss.beta > 0 and (self.lora is None or self.settings.model.ref_model is not None)

    @cached_property
    def normalises_heads(self) -> bool:
        return self.architecture.has("q_norm.weight")

    @cached_property
    def lora(self) -> Lora | None:
        return Lora.of(self.settings.model, self.architecture)

    @cached_property
    def base(self) -> Shards:
        return shards_of(self.architecture)

    @cached_property
    def trained(self) -> Shards:
        return shards_of(self.lora.table) if self.lora else self.base

    @cached_property
    def served(self) -> Shards | None:
        """The sampler's copy of the adapters. vLLM makes room for whole fused layers, so this counts every layer."""
        model = self.settings.model
        if self.settings.sampler.uses_server:
            return None
        if self.lora and self.settings.sampler.use_vllm:
            model = model.model_copy(update={"lora_rank": slot_rank(model.lora_rank), "target_modules": (ALL_LINEAR,)})
        lora = Lora.of(model, self.architecture)
        return shards_of(lora.table) if lora else None

    @cached_property
    def sampler(self) -> SamplerLoad:
        settings, cluster = self.settings, self.cluster
        completion, group_size = settings.completion_tokens, settings.batch.num_generations
        sizes = self.prompt_tokens, completion, prompts_per_generation(settings.batch, cluster.ranks), group_size
        load = NoLoad if settings.sampler.uses_server else SamplerLoad
        return load(settings.sampler, self.dims, cluster, self.itemsize, *sizes, has_lora=self.lora is not None)

    @cached_property
    def groups(self) -> int:
        """In a step's batch."""
        return prompts_per_step(self.settings.batch, self.cluster.ranks)

    def shares(self, mesh: ParallelDims, sampler_tp: int) -> bool:
        remote = self.settings.sampler.uses_server
        return remote or same_slices(mesh.tp, mesh.pp, sampler_tp, self.dims.experts, mesh.ep)

    def replicas(self, mesh: ParallelDims) -> int:
        return self.cluster.ranks // mesh.replica_ranks

    def replica_groups(self, mesh: ParallelDims) -> int:
        return ceil(self.groups / self.replicas(mesh))

    def replica_tokens(self, mesh: ParallelDims) -> int:
        """The most that one data-parallel replica trains on in a step, with each group's prompt packed once."""
        completions = self.settings.batch.num_generations * self.settings.completion_tokens
        return self.replica_groups(mesh) * (self.prompt_tokens + completions)
