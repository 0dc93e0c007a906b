"""Chooses a candidate: of those that agree with the given flags and fit on the GPUs, the one with the fewest points."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import inf, log2

from hybrid_grpo.config.engines import MICRO_BATCHES_PER_STAGE, ParallelDims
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
SMALL_RESIDENT_CACHE = 2  # a cache that stays through training, and is smaller than it could use
TWO_COPIES = 40
OFFLOAD_MODEL = {True: 10, False: 20}  # by whether the weights are shared, and so stay
OFFLOAD_OPTIMIZER = 100

MICRO_BATCH_TOKENS = (16384, 8192, 4096, 2048)  # on a rank


def best(work: Workload) -> Estimate | None:
    """Return the estimate of the best candidate that fits on the GPUs, or None.

    CPU RAM is not considered: it may differ between nodes, and every node must make the same choice.
    """
    chosen, fewest = None, inf
    for layout in sorted(_layouts(work), key=lambda layout: _layout_points(work, *layout)):
        if _layout_points(work, *layout) >= fewest:
            break
        candidates = _candidates(work, *layout)
        if not fits_gpus(work, estimate(work, candidates[-1])):  # if the smallest doesn't fit, none does
            continue
        for candidate in sorted(candidates, key=partial(_points, work)):
            if _points(work, candidate) >= fewest:
                break
            found = estimate(work, candidate)
            if fits_gpus(work, found) and (total := points(work, found)) < fewest:
                chosen, fewest = found, total
    return chosen


def leanest(work: Workload) -> Estimate:
    """Return the estimate of the candidate that comes nearest to fitting."""
    found = [estimate(work, _candidates(work, *layout)[-1]) for layout in _layouts(work)]
    return min(found, key=lambda one: (not holds_a_sequence(work, one), one.peak, _points(work, one.arrangement)))


def plain(work: Workload) -> Estimate:
    """Return the estimate for CPUs, where nothing is split, put to sleep or offloaded unless a flag says so."""
    parallel, memory, sampler = work.settings.parallel, work.settings.memory, work.settings.sampler
    mesh, rows = ParallelDims.given(parallel), work.settings.batch.per_device_train_batch_size
    sampler_tp = (sampler.vllm_tensor_parallel_size or mesh.tp) if sampler.use_vllm else 1
    candidate = Candidate(
        **vars(mesh),
        sampler_tp=sampler_tp,
        shared=work.shares(mesh, sampler_tp),
        sequence_parallel=bool(parallel.sequence_parallel or work.spec.needs_sequence_parallel) and mesh.tp > 1,
        recompute=parallel.gradient_checkpointing is not False,
        micro_batch_tokens=parallel.micro_batch_tokens or rows * work.sequence_tokens,
        sleep_level=memory.sleep_level or 0,
        offload_model=bool(memory.offload_model),
        offload_optimizer=bool(memory.offload_optimizer),
        remote=sampler.uses_server,
    )
    return estimate(work, candidate)


def fits_gpus(work: Workload, found: Estimate) -> bool:
    return found.peak <= usable_bytes(work.cluster) and holds_a_sequence(work, found)


def fits_host(work: Workload, found: Estimate) -> bool:
    """Return whether the estimate fits in a node's CPU RAM, or that size is unknown."""
    return work.cluster.host_bytes is None or found.host <= work.cluster.host_bytes


def holds_a_sequence(work: Workload, found: Estimate) -> bool:
    """Return whether the KV cache is large enough for the sampler to start."""
    return found.kv_cache >= work.sampler.least_cache(found.arrangement.sampler_tp)


def points(work: Workload, found: Estimate) -> float:
    """Return the candidate's estimated cost in time. Fewer points are better."""
    candidate, sampler = found.arrangement, work.sampler
    if candidate.remote or not sampler.settings.use_vllm:
        return _points(work, candidate)
    halvings = log2(max(sampler.wanted_cache(candidate.sampler_tp) / found.kv_cache, 1))
    is_small_and_resident = candidate.sleep_level == 0 and found.kv_cache < sampler.most_cache(candidate.sampler_tp)
    return _points(work, candidate) + PER_KV_CACHE_HALVING * halvings + SMALL_RESIDENT_CACHE * is_small_and_resident


def _layouts(work: Workload) -> list[tuple[ParallelDims, int]]:
    return layouts(work.settings, work.spec, work.cluster, work.sequence_tokens)


def _candidates(work: Workload, mesh: ParallelDims, sampler_tp: int) -> list[Candidate]:
    """Return the candidates for one layout. The last one needs the least GPU memory."""
    parallel, memory, shared = work.settings.parallel, work.settings.memory, work.shares(mesh, sampler_tp)
    # Level 1 keeps frozen weights from being sent again. Trained ones are sent anyway, so level 2 drops them.
    sleep_level_to_try = 1 if work.lora or shared else 2
    choices = product(
        _given_or(parallel.gradient_checkpointing, [False, True]),
        _given_or(parallel.micro_batch_tokens, _micro_batch_sizes(work, mesh)),
        _given_or(memory.sleep_level, [0, sleep_level_to_try]),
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


def _points(work: Workload, candidate: Candidate) -> float:
    """Return the candidate's points, without those for the size of its KV cache."""
    halvings = log2(_micro_batch_sizes(work, candidate)[0] / candidate.micro_batch_tokens)
    return (
        _layout_points(work, candidate, candidate.sampler_tp)
        + PER_MICRO_BATCH_HALVING * max(halvings, 0)
        + RECOMPUTE * candidate.recompute
        + SLEEP * (candidate.sleep_level > 0)
        + OFFLOAD_MODEL[candidate.shared] * candidate.offload_model
        + OFFLOAD_OPTIMIZER * candidate.offload_optimizer
    )


def _micro_batch_sizes(work: Workload, mesh: ParallelDims) -> list[int]:
    """Return the micro-batch sizes to try, in tokens, largest first."""
    useful = work.replica_tokens(mesh) // (MICRO_BATCHES_PER_STAGE * mesh.pp if mesh.pp > 1 else 1)
    return list(dict.fromkeys(max(min(size * mesh.cp, useful), work.sequence_tokens) for size in MICRO_BATCH_TOKENS))


def _given_or[T](given: T | None, options: Sequence[T]) -> Sequence[T]:
    return options if given is None else [given]
