"""Chooses a candidate: of those that agree with the given flags and fit on the GPUs, the one with the fastest step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count, product
from math import ceil, inf

from hybrid_grpo.config.engines import MICRO_BATCHES_PER_STAGE, ParallelDims
from hybrid_grpo.planning.hardware import usable_bytes
from hybrid_grpo.planning.layouts import Layout, layouts
from hybrid_grpo.planning.memory import Estimate, estimate, least_bytes
from hybrid_grpo.planning.step_time import Seconds, StepTime
from hybrid_grpo.planning.workload import Candidate, Workload

# These two need CPU RAM that the search doesn't check, so each is chosen only for this much more speed.
TWO_COPIES_SPEEDUP = 1.15
CPU_OPTIMIZER_SPEEDUP = 2.0

FULL_SPEED_TOKENS = 16384  # on a rank; a longer micro-batch only takes more memory
TOKENS_MULTIPLE = 128


@dataclass(frozen=True)
class Choice:
    """A candidate that fits, with its memory and its time."""

    estimate: Estimate
    seconds: Seconds

    @property
    def cost(self) -> float:
        """What the search minimises."""
        return self.seconds.total * _required_speedup(self.estimate.arrangement)


def best(work: Workload) -> Choice | None:
    """Return the best candidate that fits on the GPUs, or None.

    CPU RAM is not considered: it may differ between nodes, and every node must make the same choice.
    """
    return next(iter(ranked(work, 1)), None)


def ranked(work: Workload, most: int) -> list[Choice]:
    """Return the best candidate of each of the `most` best layouts, from the first tier of `layouts` that has any."""
    time, usable = StepTime(work), usable_bytes(work.cluster)
    for tier in _layouts(work):
        possible = [layout for layout in tier if least_bytes(work, *layout) <= usable]
        chosen: list[Choice] = []
        for bound, _, layout in sorted((_least_cost(work, time, *one), n, one) for n, one in enumerate(possible)):
            to_beat = chosen[-1].cost if len(chosen) == most else inf
            if bound >= to_beat:
                break
            if found := _best_of_layout(work, time, layout, to_beat):
                chosen = sorted([*chosen, found], key=lambda choice: choice.cost)[:most]
        if chosen:
            return chosen
    return []


def leanest(work: Workload) -> Estimate:
    """Return the estimate of the candidate that comes nearest to fitting."""

    def distance(found: Estimate) -> tuple[bool, int, int]:
        return not holds_a_sequence(work, found), found.peak, found.weights

    every = sorted((layout for tier in _layouts(work) for layout in tier), key=lambda one: least_bytes(work, *one))
    nearest = estimate(work, _memory_options(work, *every[0])[-1])
    for layout in every[1:]:
        if (False, least_bytes(work, *layout), 0) > distance(nearest):
            break
        nearest = min(nearest, estimate(work, _memory_options(work, *layout)[-1]), key=distance)
    return nearest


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


def _layouts(work: Workload) -> list[list[Layout]]:
    return layouts(work.settings, work.spec, work.cluster, work.sequence_tokens)


def _required_speedup(candidate: Candidate) -> float:
    return (1 if candidate.shared else TWO_COPIES_SPEEDUP) * CPU_OPTIMIZER_SPEEDUP**candidate.offload_optimizer


def _least_cost(work: Workload, time: StepTime, mesh: ParallelDims, sampler_tp: int) -> float:
    """Return a cost that no candidate of the layout is under, without estimating its memory."""
    passes = min(sum(time.passes(mesh, *option)) for option in _pass_options(work, mesh))
    seconds = time.sampling(sampler_tp, work.cluster.gpu_bytes) + passes + time.optimizer(mesh, False)
    return seconds * (1 if work.shares(mesh, sampler_tp) else TWO_COPIES_SPEEDUP)


def _best_of_layout(work: Workload, time: StepTime, layout: Layout, to_beat: float) -> Choice | None:
    """Return the layout's best candidate that fits and costs less than `to_beat`, or None."""
    mesh, chosen = layout[0], None
    memory_options = _memory_options(work, *layout)
    if not fits_gpus(work, smallest := estimate(work, memory_options[-1])):
        return None
    passes = sorted(_pass_options(work, mesh), key=lambda option: sum(time.passes(mesh, *option)))
    for lean in memory_options:
        candidates = [replace(lean, recompute=recompute, micro_batch_tokens=tokens) for recompute, tokens in passes]
        if time.of(candidates[0], smallest.kv_cache).total * _required_speedup(lean) >= to_beat:
            continue
        if not _is_acceptable(work, roomiest := estimate(work, lean)):
            continue
        for candidate in candidates:
            if time.of(candidate, roomiest.kv_cache).total * _required_speedup(lean) >= to_beat:
                break
            if _is_acceptable(work, found := estimate(work, candidate)):
                choice = Choice(found, time.of(candidate, found.kv_cache))
                if choice.cost < to_beat:
                    chosen, to_beat = choice, choice.cost
    return chosen


def _is_acceptable(work: Workload, found: Estimate) -> bool:
    """Return whether the candidate fits. Unless a flag says so, vLLM stays awake only with a cache of full size."""
    tp, sampler = found.arrangement.sampler_tp, work.sampler
    could_sleep = work.settings.memory.sleep_level is None and found.arrangement.sleep_level == 0
    if could_sleep and (found.kv_cache < sampler.most_cache(tp) or sampler.higher_limits(tp)):
        return False
    return fits_gpus(work, found)


def _memory_options(work: Workload, mesh: ParallelDims, sampler_tp: int) -> list[Candidate]:
    """Return a candidate for each way to sleep and offload, with the smallest passes. The last needs least memory."""
    parallel, memory, shared = work.settings.parallel, work.settings.memory, work.shares(mesh, sampler_tp)
    # Level 1 keeps frozen weights from being sent again. Trained ones are sent anyway, so level 2 drops them.
    sleep_level_to_try = 1 if work.lora or shared else 2
    choices = product(
        _given_or(memory.offload_optimizer, [False, True]),
        _given_or(memory.offload_model, [False, True]),
        _given_or(memory.sleep_level, [0, sleep_level_to_try]),
    )
    recompute, tokens = _pass_options(work, mesh)[-1]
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
        for offload_optimizer, offload_model, sleep_level in choices
    ]


def _pass_options(work: Workload, mesh: ParallelDims) -> list[tuple[bool, int]]:
    """Return the pairs of recomputation and micro-batch size to try. The last needs the least memory."""
    parallel = work.settings.parallel
    sizes = _given_or(parallel.micro_batch_tokens, sorted(set(_micro_batch_sizes(work, mesh)), reverse=True))
    return list(product(_given_or(parallel.gradient_checkpointing, [False, True]), sizes))


def _micro_batch_sizes(work: Workload, mesh: ParallelDims) -> Iterator[int]:
    """Yield the tokens of 1, 2, 3, 4, 6, 8, 12, ... completions of full length, with usual or longest prompts."""
    useful = work.replica_tokens(mesh) // (MICRO_BATCHES_PER_STAGE * mesh.pp if mesh.pp > 1 else 1)
    enough, group_size = min(useful, FULL_SPEED_TOKENS * mesh.cp), work.settings.batch.num_generations
    for step in count():
        completions = 1 if step == 0 else (3 - step % 2) << (step - 1) // 2
        for prompt in (work.usual_prompt_tokens, work.prompt_tokens):
            tokens = ceil(completions / group_size) * prompt + completions * work.settings.completion_tokens
            yield ceil(max(tokens, work.sequence_tokens) / TOKENS_MULTIPLE) * TOKENS_MULTIPLE
        if tokens >= enough and completions >= min(2, group_size):
            return


def _given_or[T](given: T | None, options: Sequence[T]) -> Sequence[T]:
    return options if given is None else [given]
