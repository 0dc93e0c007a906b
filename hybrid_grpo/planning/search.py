"""The rule: of the arrangements that keep the given flags and fit on the GPUs, take the one with the fewest points."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import inf, log2

from hybrid_grpo.config.engines import ROWS_PER_STAGE, ParallelDims
from hybrid_grpo.planning.hardware import usable_bytes
from hybrid_grpo.planning.layouts import layouts
from hybrid_grpo.planning.memory import Estimate, estimate
from hybrid_grpo.planning.workload import Candidate, Workload

# A point stands for about a hundredth of a step's time. They are judgements, not measurements.
PER_TP_DOUBLING = 8
PER_PP_DOUBLING = 15
PER_CP_DOUBLING = 10
PER_EP_DOUBLING = 3
EXPERTS_ACROSS_NODES = 20
PER_SAMPLER_TP_DOUBLING = 1
PER_MICRO_BATCH_HALVING = 2
PER_KV_CACHE_HALVING = 15  # below its wanted size
RECOMPUTE = 13
SLEEP = 1
CRAMPED_AWAKE = 2  # a cache that stays through training, and is smaller than it could use
TWO_COPIES = 40
OFFLOAD_MODEL = {True: 10, False: 20}  # by whether the weights are shared, and so stay
OFFLOAD_OPTIMIZER = 100

MICRO_BATCH_TOKENS = (16384, 8192, 4096, 2048)  # on a rank


def best(work: Workload) -> Estimate | None:
    """Host RAM has no say: it may differ between nodes, and every node must make the same choice."""
    chosen, fewest = None, inf
    for layout in sorted(_layouts(work), key=lambda layout: _layout_points(work, *layout)):
        if _layout_points(work, *layout) >= fewest:
            break
        ways = _arrangements(work, *layout)
        if not fits_gpus(work, estimate(work, ways[-1])):  # if the leanest doesn't fit, none does
            continue
        for way in sorted(ways, key=partial(_points, work)):
            if _points(work, way) >= fewest:
                break
            found = estimate(work, way)
            if fits_gpus(work, found) and (total := points(work, found)) < fewest:
                chosen, fewest = found, total
    return chosen


def leanest(work: Workload) -> Estimate:
    """The one that comes nearest to fitting."""
    found = [estimate(work, _arrangements(work, *layout)[-1]) for layout in _layouts(work)]
    return min(found, key=lambda one: (not holds_a_sequence(work, one), one.peak, _points(work, one.arrangement)))


def plain(work: Workload) -> Estimate:
    """For the CPU, where nothing is split, put to sleep or offloaded unless a flag says so."""
    parallel, memory, sampler = work.settings.parallel, work.settings.memory, work.settings.sampler
    mesh, rows = ParallelDims.given(parallel), work.settings.batch.per_device_train_batch_size
    sampler_tp = (sampler.vllm_tensor_parallel_size or mesh.tp) if sampler.use_vllm else 1
    way = Candidate(
        **vars(mesh),
        sampler_tp=sampler_tp,
        shared=work.shares(mesh, sampler_tp),
        sequence_parallel=bool(parallel.sequence_parallel or work.dims.experts) and mesh.tp > 1,
        recompute=parallel.gradient_checkpointing is not False,
        micro_batch_tokens=parallel.micro_batch_tokens or rows * work.sequence_tokens,
        sleep_level=memory.sleep_level or 0,
        offload_model=bool(memory.offload_model),
        offload_optimizer=bool(memory.offload_optimizer),
        remote=sampler.uses_server,
    )
    return estimate(work, way)


def fits_gpus(work: Workload, found: Estimate) -> bool:
    return found.peak <= usable_bytes(work.cluster) and holds_a_sequence(work, found)


def fits_host(work: Workload, found: Estimate) -> bool:
    return work.cluster.host_bytes is None or found.host <= work.cluster.host_bytes


def holds_a_sequence(work: Workload, found: Estimate) -> bool:
    return found.kv_cache >= work.sampler.least_cache(found.arrangement.sampler_tp)


def points(work: Workload, found: Estimate) -> float:
    way, sampler = found.arrangement, work.sampler
    if way.remote or not sampler.settings.use_vllm:
        return _points(work, way)
    halvings = log2(max(sampler.wanted_cache(way.sampler_tp) / found.kv_cache, 1))
    cramped = way.sleep_level == 0 and found.kv_cache < sampler.most_cache(way.sampler_tp)
    return _points(work, way) + PER_KV_CACHE_HALVING * halvings + CRAMPED_AWAKE * cramped


def _layouts(work: Workload) -> list[tuple[ParallelDims, int]]:
    return layouts(work.settings, work.dims, work.cluster, work.sequence_tokens)


def _arrangements(work: Workload, mesh: ParallelDims, sampler_tp: int) -> list[Candidate]:
    """The last needs the least of a GPU."""
    parallel, memory, shared = work.settings.parallel, work.settings.memory, work.shares(mesh, sampler_tp)
    # Level 1 keeps frozen weights from being sent again. Trained ones are sent anyway, so level 2 drops them.
    deep = 1 if work.lora or shared else 2
    choices = product(
        _given_or(parallel.gradient_checkpointing, [False, True]),
        _given_or(parallel.micro_batch_tokens, _micro_batch_sizes(work, mesh)),
        _given_or(memory.sleep_level, [0, deep]),
        _given_or(memory.offload_model, [False, True]),
        _given_or(memory.offload_optimizer, [False, True]),
    )
    return [
        Candidate(
            **vars(mesh),
            sampler_tp=sampler_tp,
            shared=shared,
            sequence_parallel=mesh.tp > 1 and parallel.sequence_parallel is not False,
            recompute=recompute,
            micro_batch_tokens=tokens,
            sleep_level=sleep_level,
            offload_model=offload_model,
            offload_optimizer=offload_optimizer,
            remote=work.settings.sampler.uses_server,
        )
        for recompute, tokens, sleep_level, offload_model, offload_optimizer in choices
    ]


def _layout_points(work: Workload, mesh: ParallelDims, sampler_tp: int) -> float:
    return (
        PER_TP_DOUBLING * log2(mesh.tp)
        + PER_PP_DOUBLING * log2(mesh.pp)
        + PER_CP_DOUBLING * log2(mesh.cp)
        + PER_EP_DOUBLING * log2(mesh.ep)
        + EXPERTS_ACROSS_NODES * (work.cluster.ranks_per_node % mesh.ep > 0)
        + PER_SAMPLER_TP_DOUBLING * log2(sampler_tp)
        + TWO_COPIES * (not work.shares(mesh, sampler_tp))
    )


def _points(work: Workload, way: Candidate) -> float:
    """All but the KV cache's."""
    halvings = log2(_micro_batch_sizes(work, way)[0] / way.micro_batch_tokens)
    return (
        _layout_points(work, way, way.sampler_tp)
        + PER_MICRO_BATCH_HALVING * max(halvings, 0)
        + RECOMPUTE * way.recompute
        + SLEEP * (way.sleep_level > 0)
        + OFFLOAD_MODEL[way.shared] * way.offload_model
        + OFFLOAD_OPTIMIZER * way.offload_optimizer
    )


def _micro_batch_sizes(work: Workload, mesh: ParallelDims) -> list[int]:
    """Largest first."""
    useful = work.replica_tokens(mesh) // (ROWS_PER_STAGE * mesh.pp if mesh.pp > 1 else 1)
    return list(dict.fromkeys(max(min(size * mesh.cp, useful), work.sequence_tokens) for size in MICRO_BATCH_TOKENS))


def _given_or[T](given: T | None, options: Sequence[T]) -> Sequence[T]:
    return options if given is None else [given]
