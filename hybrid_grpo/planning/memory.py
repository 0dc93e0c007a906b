"""Estimates the memory per GPU in each phase of a run, and the CPU RAM per node, in the order of `engines.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from math import ceil

from hybrid_grpo.config.engines import ParallelDims
from hybrid_grpo.planning.activations import Passes
from hybrid_grpo.planning.hardware import (
    FRAGMENTATION,
    HOST_BYTES_PER_RANK,
    process_bytes,
    trainer_communication_bytes,
    usable_bytes,
)
from hybrid_grpo.planning.workload import Candidate, Workload

FLOAT32 = 4

# A batch in CPU RAM, in bytes.
SUMMARY_BYTES = 3000  # for a completion, on every rank
PROMPT_TOKEN_BYTES = 40  # on every rank
SAMPLED_TOKEN_BYTES = 16
HELD_TOKEN_BYTES = 24  # with the old and the reference's log-probabilities


@dataclass(frozen=True)
class Parts:
    """Bytes on one GPU at the peak of a phase."""

    weights: int = 0  # the trainer's, with its adapters
    sampler_weights: int = 0  # the part that is not shared with the trainer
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
    """The memory that one candidate needs, in bytes."""

    arrangement: Candidate
    phases: Mapping[str, Parts]  # each on the pipeline stage where it needs the most
    weights: int  # the most that one GPU holds of the policy, counting each copy of its base weights
    kv_cache: int
    host: int  # CPU RAM per node

    @property
    def peak(self) -> int:
        return max(parts.total for parts in self.phases.values())


def estimate(work: Workload, candidate: Candidate) -> Estimate:
    """Return the candidate's memory in each phase. The KV cache is sized from what the rest leaves free."""
    # Where all layers are equal, a middle stage holds no more than the first: it has no more layers, no embedding, and
    # fewer micro-batches in flight.
    indices = sorted({0, candidate.pp - 1}) if len(work.spec.distinct_layers) == 1 else range(candidate.pp)
    stages = [Stage(work, candidate, index) for index in indices]
    phases = [stage.phases() for stage in stages]
    peaks = {name: max((found[name] for found in phases), key=lambda parts: parts.total) for name in phases[0]}
    awake = list(peaks)[1:] if work.settings.sampler.use_vllm and candidate.sleep_level == 0 else ["sampling"]
    room = usable_bytes(work.cluster) - max(peaks[name].total for name in awake)
    own = work.sampler.own_bytes(candidate.sampler_tp, stages[0].sampler_weights)
    cache = work.sampler.cache(candidate.sampler_tp, room, own)
    peaks |= {name: replace(peaks[name], kv_cache=cache) for name in awake}
    weights = max(parts.weights + (0 if candidate.shared else parts.sampler_weights) for parts in peaks.values())
    host = work.cluster.ranks_per_node * max(stage.host() for stage in stages)
    return Estimate(candidate, peaks, weights, cache, host)


def least_bytes(work: Workload, mesh: ParallelDims, sampler_tp: int) -> int:
    """Return a peak that no candidate of the layout is under. It is much faster to compute than an estimate."""
    training = work.base_bytes.on_trainer(mesh, 0) + FLOAT32 * work.trained.on_trainer(mesh, 0)
    sampling = 0 if work.settings.sampler.uses_server else work.base_bytes.on_sampler(sampler_tp)
    if work.settings.memory.offload_optimizer is False:
        return max(training, sampling) + _optimizer_bytes_per_parameter(work) * optimizer_share(work, mesh, 0)
    return max(training, sampling)


def checkpoint_bytes(work: Workload) -> int:
    """Return a checkpoint's size: the trained tensors, and the optimizer state that a resume needs."""
    return work.trained.whole * (work.itemsize + _optimizer_bytes_per_parameter(work))


class Stage:
    """Estimates the memory of one rank of a pipeline stage."""

    def __init__(self, work: Workload, candidate: Candidate, index: int) -> None:
        self._work, self._way, self._passes = work, candidate, Passes(work, candidate, index)
        self._trained = work.trained.on_trainer(candidate, index)
        self._trained_experts = work.trained.experts(candidate, index)
        self._base = work.base_bytes.on_trainer(candidate, index)
        self._optimizer_share = optimizer_share(work, candidate, index)
        self._sampler_base = 0 if candidate.shared else work.base_bytes.on_sampler(candidate.sampler_tp)
        adapters = work.served.on_sampler(candidate.sampler_tp) * work.itemsize if work.served else 0
        self.sampler_weights = self._sampler_base + adapters
        self._weights = self._base + (self._trained * work.itemsize if work.lora else 0)
        self._offloaded = self._base if candidate.offload_model and not candidate.shared else 0
        if work.lora and work.settings.loss.beta and work.settings.model.ref_adapters:
            self._weights += self._trained * work.itemsize  # taken to be as large as the policy's adapters
        self._reference = work.reference_bytes.on_trainer(candidate, index) if work.has_reference else 0

    def phases(self) -> dict[str, Parts]:
        """Return the memory in each phase, without the KV cache. Start-up comes first."""
        work, candidate = self._work, self._way
        permanent, tables = _permanent_overheads(work, candidate), work.sampler.tables(candidate.sampler_tp)
        resident = Parts(
            weights=self._weights,
            sampler_weights=self.sampler_weights,
            reference=0 if candidate.offload_model else self._reference,
            gradients=0 if candidate.offload_model else FLOAT32 * self._trained,
            optimizer=0
            if candidate.offload_optimizer
            else _optimizer_bytes_per_parameter(work) * self._optimizer_share,
            reward_models=work.rewards.parameters * work.itemsize,
            overheads=permanent + tables,
        )
        asleep = (
            replace(resident, sampler_weights=0, overheads=permanent)
            if candidate.sleep_level and not candidate.shared
            else resident
        )
        phases = {"start-up": self._start_up(resident), "sampling": self._sampling(resident)}
        if work.rewards.parameters:
            phases["scoring"] = replace(asleep, activations=work.rewards.scoring(work.sequence_tokens) * work.itemsize)
        if work.has_reference:
            phases["reference"] = replace(asleep, reference=self._reference, **vars(self._passes.forward_only()))
        phases["training"] = replace(asleep, gradients=FLOAT32 * self._trained, **vars(self._passes.training()))
        return {name: _add_fragmentation(parts) for name, parts in phases.items()}

    def host(self) -> int:
        """Return the rank's CPU RAM."""
        candidate, held = self._way, HOST_BYTES_PER_RANK + batch_bytes(self._work, self._way)
        if candidate.offload_optimizer:
            # Masters, two moments and the gradients. At start-up, Megatron briefly makes masters of the full shard.
            held += FLOAT32 * max(4 * self._optimizer_share, self._trained + self._optimizer_share)
        if candidate.offload_model:
            held += self._reference + self._offloaded
        if candidate.sleep_level and not candidate.shared:  # level 2 keeps only the adapters
            held += self.sampler_weights - (self._sampler_base if candidate.sleep_level == 2 else 0)
        return held

    def _start_up(self, resident: Parts) -> Parts:
        """Return the peak before the sampler starts. The sampler's own start needs no more than sampling does."""
        work = self._work
        bare = replace(resident, sampler_weights=0, reference=0, optimizer=0, gradients=FLOAT32 * self._trained)
        # DDP fills its own buffer while the tensors that it replaces are alive. The experts' buffer comes second.
        dense, experts = self._trained - self._trained_experts, self._trained_experts
        wrapping = [
            replace(bare, weights=self._weights + dense * work.itemsize, gradients=FLOAT32 * dense),
            replace(bare, weights=self._weights + experts * work.itemsize),
        ]
        masters = max(
            resident.optimizer - 2 * FLOAT32 * self._optimizer_share, 0
        )  # the moments come with the first step
        bucket = work.settings.sampler.bucket_bytes
        loading = replace(
            bare, gradients=resident.gradients, optimizer=masters, reference=self._reference, activations=bucket
        )
        return max(*wrapping, loading, key=lambda parts: parts.total)

    def _sampling(self, resident: Parts) -> Parts:
        """Return the peak of sampling and of the weight sync before it."""
        work, candidate = self._work, self._way
        widened = 0 if work.settings.sampler.use_vllm else work.widened_bytes(ParallelDims())
        scratch = max(work.settings.sampler.bucket_bytes, work.sampler.workspace(candidate.sampler_tp) + widened)
        return replace(resident, weights=self._weights - self._offloaded, activations=scratch)


def batch_bytes(work: Workload, candidate: Candidate) -> int:
    """Return a rank's CPU RAM for the batches at full length.

    One rank keeps each group. A rank also has what its sampler has generated, and later what its replica trains on.
    """
    batch, spec, ranks = work.settings.batch, work.spec, work.cluster.ranks
    groups = work.sampler.groups * (1 + batch.async_generate + batch.dynamic_sample * batch.max_resample_times)
    routes = 0
    if work.settings.sampler.router_replay and spec.experts:
        routes = work.sequence_tokens * len(spec.layers) * spec.experts.per_token * (1 + (spec.experts.count > 256))
    held, sampled = (
        batch.num_generations * (size * work.settings.completion_tokens + routes)
        for size in (HELD_TOKEN_BYTES, SAMPLED_TOKEN_BYTES)
    )
    everywhere = groups * (batch.num_generations * SUMMARY_BYTES + work.prompt_tokens * PROMPT_TOKEN_BYTES)
    passing = max(ceil(groups * candidate.sampler_tp / ranks) * sampled, work.replica_groups(candidate) * held)
    return everywhere + ceil(groups / ranks) * held + passing


def _permanent_overheads(work: Workload, candidate: Candidate) -> int:
    """Return the overheads that stay while vLLM sleeps."""
    trainer = trainer_communication_bytes(work.cluster, work.spec, candidate, candidate.remote)
    return (
        process_bytes(work.cluster) + trainer + work.sampler.communication(candidate.sampler_tp) + work.sampler.graphs()
    )


def optimizer_share(work: Workload, mesh: ParallelDims, stage: int) -> int:
    """Return how many parameters a rank's optimizer owns. The ranks that hold the same parameters divide them."""
    ranks, trained = work.cluster.ranks // mesh.pp, work.trained
    return ceil(trained.dense(mesh, stage) * mesh.tp / ranks) + ceil(trained.experts(mesh, stage) * mesh.ep / ranks)


def _add_fragmentation(parts: Parts) -> Parts:
    return replace(parts, overheads=parts.overheads + int(FRAGMENTATION * (parts.activations + parts.head_scratch)))


def _optimizer_bytes_per_parameter(work: Workload) -> int:
    """Return the size of Adam's two moments, plus a master weight unless the weight is float32."""
    return FLOAT32 * (2 if work.itemsize == FLOAT32 else 3)
