"""Memory per GPU in each phase of a run, and per node on the host. It follows colocation.py's order of events."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from math import ceil

from hybrid_grpo.planning.activations import Passes
from hybrid_grpo.planning.hardware import (
    FRAGMENTS,
    HOST_BYTES_PER_RANK,
    process_bytes,
    trainer_communication_bytes,
    usable_bytes,
)
from hybrid_grpo.planning.workload import Candidate, Workload

FLOAT32 = 4


@dataclass(frozen=True)
class Parts:
    """Bytes on one GPU at the fullest moment of a phase."""

    weights: int = 0  # the trainer's, with its adapters
    sampler_weights: int = 0  # what is not the trainer's own memory
    reference: int = 0
    gradients: int = 0
    optimizer: int = 0
    activations: int = 0  # and other short-lived tensors
    head_scratch: int = 0
    kv_cache: int = 0
    reward_models: int = 0
    overheads: int = 0

    @property
    def total(self) -> int:
        return sum(getattr(self, field.name) for field in fields(self))


@dataclass(frozen=True)
class Estimate:
    arrangement: Candidate
    phases: Mapping[str, Parts]  # each on the pipeline stage where it is fullest
    weights: int  # the most that one GPU holds of the policy, counting each copy of its base weights
    kv_cache: int
    host: int  # per node

    @property
    def peak(self) -> int:
        return max(parts.total for parts in self.phases.values())


def estimate(work: Workload, way: Candidate) -> Estimate:
    # A middle stage holds no more than the first: no more layers, no embedding, and fewer rows in flight.
    stages = [Stage(work, way, index) for index in sorted({0, way.pp - 1})]
    phases = [stage.phases() for stage in stages]
    fullest = {name: max((found[name] for found in phases), key=lambda parts: parts.total) for name in phases[0]}
    awake = list(fullest)[1:] if work.settings.sampler.use_vllm and way.sleep_level == 0 else ["sampling"]
    room = usable_bytes(work.cluster) - max(fullest[name].total for name in awake)
    own = work.sampler.own_bytes(way.sampler_tp, stages[0].sampler_weights)
    cache = work.sampler.cache(way.sampler_tp, room, own)
    fullest |= {name: replace(fullest[name], kv_cache=cache) for name in awake}
    weights = max(parts.weights + (0 if way.shared else parts.sampler_weights) for parts in fullest.values())
    host = work.cluster.ranks_per_node * max(stage.host() for stage in stages)
    return Estimate(way, fullest, weights, cache, host)


def checkpoint_bytes(work: Workload) -> int:
    """The trained tensors, with the optimizer's state that a resume needs."""
    return work.trained.whole * (work.itemsize + _optimizer_bytes_each(work))


class Stage:
    """One rank of a pipeline stage."""

    def __init__(self, work: Workload, way: Candidate, index: int) -> None:
        self._work, self._way, self._passes = work, way, Passes(work, way, index)
        self._trained = work.trained.on_trainer(way, index)
        self._trained_experts = work.trained.experts(way, index)
        self._base = work.base.on_trainer(way, index) * work.itemsize
        self._owned = _owned(work, way, index)
        self._sampler_base = 0 if way.shared else work.base.on_sampler(way.sampler_tp) * work.itemsize
        adapters = work.served.on_sampler(way.sampler_tp) * work.itemsize if work.served else 0
        self.sampler_weights = self._sampler_base + adapters
        self._weights = self._base + (self._trained * work.itemsize if work.lora else 0)
        self._offloaded = self._base if way.offload_model and not way.shared else 0
        self._reference = self._base if work.has_reference else 0

    def phases(self) -> dict[str, Parts]:
        """Without the KV cache, which gets what these leave. Start-up comes first."""
        work, way = self._work, self._way
        lasting, tables = _lasting_overheads(work, way), work.sampler.tables(way.sampler_tp)
        resident = Parts(
            weights=self._weights,
            sampler_weights=self.sampler_weights,
            reference=0 if way.offload_model else self._reference,
            gradients=0 if way.offload_model else FLOAT32 * self._trained,
            optimizer=0 if way.offload_optimizer else _optimizer_bytes_each(work) * self._owned,
            reward_models=work.rewards.parameters * work.itemsize,
            overheads=lasting + tables,
        )
        asleep = (
            replace(resident, sampler_weights=0, overheads=lasting) if way.sleep_level and not way.shared else resident
        )
        phases = {"start-up": self._start_up(resident), "sampling": self._sampling(resident)}
        if work.rewards.parameters:
            phases["scoring"] = replace(asleep, activations=work.rewards.scoring(work.sequence_tokens) * work.itemsize)
        if work.has_reference:
            phases["reference"] = replace(asleep, reference=self._reference, **vars(self._passes.forward_only()))
        phases["training"] = replace(asleep, gradients=FLOAT32 * self._trained, **vars(self._passes.training()))
        return {name: _with_fragments(parts) for name, parts in phases.items()}

    def host(self) -> int:
        way, held = self._way, HOST_BYTES_PER_RANK
        if way.offload_optimizer:
            # Masters, two moments and the gradients. At start-up, Megatron briefly makes masters of the whole shard.
            held += FLOAT32 * max(4 * self._owned, self._trained + self._owned)
        if way.offload_model:
            held += self._reference + self._offloaded
        if way.sleep_level and not way.shared:  # level 2 keeps only the adapters
            held += self.sampler_weights - (self._sampler_base if way.sleep_level == 2 else 0)
        return held

    def _start_up(self, resident: Parts) -> Parts:
        """Before the sampler starts, which holds no more than sampling does."""
        work = self._work
        bare = replace(resident, sampler_weights=0, reference=0, optimizer=0, gradients=FLOAT32 * self._trained)
        # DDP fills its own buffer while the tensors that it replaces are alive. The experts' buffer comes second.
        dense, experts = self._trained - self._trained_experts, self._trained_experts
        wrapping = [
            replace(bare, weights=self._weights + dense * work.itemsize, gradients=FLOAT32 * dense),
            replace(bare, weights=self._weights + experts * work.itemsize),
        ]
        masters = max(resident.optimizer - 2 * FLOAT32 * self._owned, 0)  # the moments come with the first step
        bucket = work.settings.sampler.bucket_bytes
        loading = replace(
            bare, gradients=resident.gradients, optimizer=masters, reference=self._reference, activations=bucket
        )
        return max(*wrapping, loading, key=lambda parts: parts.total)

    def _sampling(self, resident: Parts) -> Parts:
        """With the sync before it."""
        work, way = self._work, self._way
        scratch = max(work.settings.sampler.bucket_bytes, work.sampler.workspace(way.sampler_tp))
        return replace(resident, weights=self._weights - self._offloaded, activations=scratch)


def _lasting_overheads(work: Workload, way: Candidate) -> int:
    """Returns the overheads that no sleep releases."""
    trainer = trainer_communication_bytes(work.cluster, work.dims, way, way.remote)
    return process_bytes(work.cluster) + trainer + work.sampler.communication(way.sampler_tp) + work.sampler.graphs()


def _owned(work: Workload, way: Candidate, stage: int) -> int:
    """By a rank's optimizer. The ranks that hold the same parameters divide them."""
    ranks, trained = work.cluster.ranks // way.pp, work.trained
    return ceil(trained.dense(way, stage) * way.tp / ranks) + ceil(trained.experts(way, stage) * way.ep / ranks)


def _with_fragments(parts: Parts) -> Parts:
    return replace(parts, overheads=parts.overheads + int(FRAGMENTS * (parts.activations + parts.head_scratch)))


def _optimizer_bytes_each(work: Workload) -> int:
    """Adam's two moments, and a master weight unless the weight is float32 itself."""
    return FLOAT32 * (2 if work.itemsize == FLOAT32 else 3)
