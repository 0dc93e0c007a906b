"""The rule: of the arrangements that keep the given flags and fit on the GPUs, take the one with the fewest points."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import inf, log2

from hybrid_grpo.config.mesh import ROWS_PER_STAGE, Mesh
from hybrid_grpo.planning.layouts import layouts
from hybrid_grpo.planning.memory import Estimate, estimate
from hybrid_grpo.planning.overheads import usable_bytes
from hybrid_grpo.planning.workload import Arrangement, Workload
from hybrid_grpo.resharding.model_layouts import same_slices

# A point stands for about a hundredth of a step's time. They are judgements, not measurements.
PER_TP_DOUBLING = 8
PER_PP_DOUBLING = 15
PER_SAMPLER_TP_DOUBLING = 1
PER_MICRO_BATCH_HALVING = 2
PER_KV_CACHE_HALVING = 15  # below its wanted size
RECOMPUTE = 13
SLEEP = 1
CRAMPED_AWAKE = 2  # a cache that stays through training, and is smaller than it could use
TWO_COPIES = 40
OFFLOAD_MODEL = {True: 10, False: 20}  # by whether the weights are shared, and so stay
OFFLOAD_OPTIMIZER = 100

MICRO_BATCH_TOKENS = (16384, 8192, 4096, 2048)


def best(work: Workload) -> Estimate | None:
    """Host RAM has no say: it may differ between nodes, and every node must make the same choice."""
    chosen, fewest = None, inf
    # If the leanest arrangement of a layout doesn't fit, none does.
    ways = [way for found in _by_layout(work) if fits_gpus(work, estimate(work, found[-1])) for way in found]
    for least, way in sorted(((_points(work, way), way) for way in ways), key=lambda pair: pair[0]):
        if least >= fewest:
            break
        found = estimate(work, way)
        if fits_gpus(work, found) and (total := points(work, found)) < fewest:
            chosen, fewest = found, total
    return chosen


def leanest(work: Workload) -> Estimate:
    """The one that comes nearest to fitting."""
    found = [estimate(work, ways[-1]) for ways in _by_layout(work)]
    return min(found, key=lambda one: (not holds_a_sequence(work, one), one.peak, _points(work, one.arrangement)))


def plain(work: Workload) -> Estimate:
    """For the CPU, where nothing is split, put to sleep or offloaded unless a flag says so."""
    parallel, memory, sampler = work.settings.parallel, work.settings.memory, work.settings.sampler
    mesh, rows = Mesh.given(parallel), work.settings.batch.per_device_train_batch_size
    way = Arrangement(
        **vars(mesh),
        sampler_tp=(sampler.vllm_tensor_parallel_size or mesh.tp) if sampler.use_vllm else 1,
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


def _by_layout(work: Workload) -> Iterator[list[Arrangement]]:
    """The last of each list needs the least of a GPU."""
    parallel, memory = work.settings.parallel, work.settings.memory
    for mesh, sampler_tp in layouts(work.settings, work.dims, work.cluster):
        # Level 1 keeps frozen weights from being sent again. Trained ones are sent anyway, so level 2 drops them.
        deep = 1 if work.lora or same_slices(mesh.tp, mesh.pp, sampler_tp) else 2
        splits_sequence = mesh.tp > 1 and parallel.sequence_parallel is not False
        choices = product(
            _given_or(parallel.gradient_checkpointing, [False, True]),
            _given_or(parallel.micro_batch_tokens, _micro_batch_sizes(work, mesh)),
            _given_or(memory.sleep_level, [0, deep]),
            _given_or(memory.offload_model, [False, True]),
            _given_or(memory.offload_optimizer, [False, True]),
        )
        yield [
            Arrangement(
                **vars(mesh),
                sampler_tp=sampler_tp,
                sequence_parallel=splits_sequence,
                recompute=recompute,
                micro_batch_tokens=tokens,
                sleep_level=sleep_level,
                offload_model=offload_model,
                offload_optimizer=offload_optimizer,
                remote=work.settings.sampler.uses_server,
            )
            for recompute, tokens, sleep_level, offload_model, offload_optimizer in choices
        ]


def _points(work: Workload, way: Arrangement) -> float:
    """All but the KV cache's."""
    halvings = log2(_micro_batch_sizes(work, way)[0] / way.micro_batch_tokens)
    return (
        PER_TP_DOUBLING * log2(way.tp)
        + PER_PP_DOUBLING * log2(way.pp)
        + PER_SAMPLER_TP_DOUBLING * log2(way.sampler_tp)
        + PER_MICRO_BATCH_HALVING * max(halvings, 0)
        + RECOMPUTE * way.recompute
        + SLEEP * (way.sleep_level > 0)
        + TWO_COPIES * (not way.shared)
        + OFFLOAD_MODEL[way.shared] * way.offload_model
        + OFFLOAD_OPTIMIZER * way.offload_optimizer
    )


def _micro_batch_sizes(work: Workload, mesh: Mesh) -> list[int]:
    """Largest first."""
    useful = work.replica_tokens(mesh) // (ROWS_PER_STAGE * mesh.pp if mesh.pp > 1 else 1)
    return list(dict.fromkeys(max(min(size, useful), work.sequence_tokens) for size in MICRO_BATCH_TOKENS))


def _given_or[T](given: T | None, options: Sequence[T]) -> Sequence[T]:
    return options if given is None else [given]
