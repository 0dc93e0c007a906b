"""What is to run, and one way to run it."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil

from hybrid_grpo.algorithm.batching import prompts_per_generation, prompts_per_step
from hybrid_grpo.config.mesh import Mesh
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.adapters import ALL_LINEAR, Lora
from hybrid_grpo.models.architecture import Architecture, Dimensions
from hybrid_grpo.planning.cluster import Cluster
from hybrid_grpo.planning.reward_models import RewardModels
from hybrid_grpo.planning.sampler_memory import NoLoad, SamplerLoad
from hybrid_grpo.planning.shards import Shards, shards_of
from hybrid_grpo.planning.vllm_lora import slot_rank
from hybrid_grpo.resharding.model_layouts import same_slices

ITEMSIZES = {"bfloat16": 2, "float32": 4}


@dataclass(frozen=True, kw_only=True)
class Arrangement(Mesh):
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

    def shares(self, mesh: Mesh, sampler_tp: int) -> bool:
        remote = self.settings.sampler.uses_server
        return remote or same_slices(mesh.tp, mesh.pp, sampler_tp, self.dims.experts, mesh.ep)

    def replicas(self, mesh: Mesh) -> int:
        return self.cluster.ranks // mesh.replica_ranks

    def replica_groups(self, mesh: Mesh) -> int:
        return ceil(self.groups / self.replicas(mesh))

    def replica_tokens(self, mesh: Mesh) -> int:
        """The most that one data-parallel replica trains on in a step, with each group's prompt packed once."""
        completions = self.settings.batch.num_generations * self.settings.completion_tokens
        return self.replica_groups(mesh) * (self.prompt_tokens + completions)
