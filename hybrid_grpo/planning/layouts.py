"""Lists and checks the parallel sizes that a model and a cluster allow."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import product, starmap

from hybrid_grpo.config.engines import ParallelDims, ParallelSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.planning.hardware import Cluster

MIN_TOKENS_PER_CP_RANK = 4096  # the planner leaves a rank less of a sequence only if nothing else fits

type Layout = tuple[ParallelDims, int]  # the trainer's mesh, and the sampler's TP size


def tensor_parallel_sizes(spec: ModelSpec) -> list[int]:
    """Return the trainer's TP sizes that every block allows."""
    most = min(layer.mixer.heads for layer in spec.distinct_layers)
    return [size for size in range(1, most + 1) if all(block.allows_tp(size) for block in spec.blocks)]


def sampler_sizes(spec: ModelSpec) -> list[int]:
    """Return vLLM's TP sizes that every block allows."""
    return [size for size in tensor_parallel_sizes(spec) if all(block.allows_vllm_tp(size) for block in spec.blocks)]


def expert_parallel_sizes(spec: ModelSpec, stage_ranks: int) -> list[int]:
    """Return the EP sizes that divide a pipeline stage's ranks, and that every block allows."""
    if spec.experts is None:
        return [1]
    return [size for size in _divisors(stage_ranks) if all(block.allows_ep(size) for block in spec.blocks)]


def inside_a_node(sizes: Iterable[int], cluster: Cluster) -> list[int]:
    """Return the sizes whose groups don't span nodes."""
    return [size for size in sizes if cluster.in_a_node(size)]


def may_split(settings: Settings) -> bool:
    """Return whether the planner may split the model. Below stage 3, DeepSpeed keeps a full copy on every GPU."""
    return (settings.parallel.deepspeed or "zero3").startswith("zero3")


def layouts(settings: Settings, spec: ModelSpec, cluster: Cluster, sequence_tokens: int) -> list[list[Layout]]:
    """Return every layout that agrees with the given flags, in tiers. A tier is used only if no earlier one fits.

    EP across nodes comes last. Before it come the trainer's TP across nodes, and CP that leaves a rank few tokens.
    """
    parallel = settings.parallel
    sampler_tp = 1 if settings.sampler.uses_server else settings.sampler.vllm_tensor_parallel_size

    def choices(given: int | None, sizes: Iterable[int], allowed: bool) -> Iterable[int]:
        return [given] if given else sizes if allowed else [1]

    splits, tp_is_ruled_out = may_split(settings), spec.needs_sequence_parallel and parallel.sequence_parallel is False
    divisors = _divisors(cluster.ranks)
    sizes = product(
        choices(parallel.tensor_model_parallel_size, tensor_parallel_sizes(spec), splits and not tp_is_ruled_out),
        choices(parallel.pipeline_model_parallel_size, [size for size in divisors if size <= len(spec.layers)], splits),
        choices(parallel.context_parallel_size, divisors, all(block.allows_cp for block in spec.blocks)),
        choices(parallel.expert_model_parallel_size, expert_parallel_sizes(spec, cluster.ranks), splits),
    )
    sampler_tp_sizes = [size for size in choices(sampler_tp, sampler_sizes(spec), True) if size in divisors]
    most_cp = max(sequence_tokens // MIN_TOKENS_PER_CP_RANK, 1)
    tiers = defaultdict[tuple[bool, ...], list[Layout]](list)
    for mesh in starmap(ParallelDims, sizes):
        if mesh.divides(cluster.ranks):
            tier = not cluster.in_a_node(mesh.ep), not cluster.in_a_node(mesh.tp), mesh.cp > most_cp
            tiers[tier] += [(mesh, size) for size in sampler_tp_sizes]
    return [tiers[tier] for tier in sorted(tiers)]


def check_trainer_layout(spec: ModelSpec, world_size: int, settings: ParallelSettings) -> None:
    """Raise a UserError if the given parallel sizes don't fit the model or the number of ranks."""
    mesh = ParallelDims.given(settings)
    _check_tensor_parallel("--tensor_model_parallel_size", mesh.tp, tensor_parallel_sizes(spec), spec)
    if mesh.cp > 1 and not all(block.allows_cp for block in spec.blocks):
        raise UserError(
            f"--context_parallel_size {mesh.cp} is not supported for a model with linear-attention layers. Leave it "
            "out, and split long sequences' activations with --tensor_model_parallel_size and --sequence_parallel."
        )
    if mesh.pp > len(spec.layers):
        raise UserError(
            f"--pipeline_model_parallel_size {mesh.pp} is more stages than the model's {len(spec.layers)} layers. "
            f"Use at most {len(spec.layers)}."
        )
    if world_size % (needed := mesh.replica_ranks):
        context = f" x --context_parallel_size {mesh.cp}" if mesh.cp > 1 else ""
        raise UserError(
            f"--tensor_model_parallel_size {mesh.tp} x --pipeline_model_parallel_size {mesh.pp}{context} needs a "
            f"multiple of {needed} processes, and there are {world_size}. Set NPROC_PER_NODE={needed} (in a plan, "
            f"--gpus), or choose sizes whose product divides {world_size}."
        )
    _check_expert_parallel(spec, world_size // mesh.pp, mesh.ep)
    if spec.needs_sequence_parallel and mesh.tp > 1 and settings.sequence_parallel is False:
        raise UserError(
            f"A mixture of experts needs sequence parallelism with --tensor_model_parallel_size {mesh.tp}, so that "
            "each token goes to its experts from one rank. Leave out --sequence_parallel false."
        )


def check_sampler_layout(spec: ModelSpec, world_size: int, tp_size: int) -> None:
    """Raise a UserError if vLLM's TP size doesn't fit the model or the number of ranks."""
    sizes = sampler_sizes(spec)
    _check_tensor_parallel("--vllm_tensor_parallel_size", tp_size, sizes, spec)
    if world_size % tp_size:
        raise UserError(
            f"--vllm_tensor_parallel_size {tp_size} doesn't divide the {world_size} processes. Set "
            f"NPROC_PER_NODE={tp_size}, or use one of: {_join(size for size in sizes if world_size % size == 0)}."
        )


def _check_tensor_parallel(flag: str, size: int, sizes: list[int], spec: ModelSpec) -> None:
    if size not in sizes:
        limits = ", ".join(filter(None, (block.describe_sizes() for block in spec.blocks)))
        raise UserError(f"{flag} {size} can't split this model evenly ({limits}). Use one of: {_join(sizes)}.")


def _check_expert_parallel(spec: ModelSpec, stage_ranks: int, size: int) -> None:
    if size in (sizes := expert_parallel_sizes(spec, stage_ranks)):
        return
    if not spec.experts:
        raise UserError(f"--expert_model_parallel_size {size} divides experts, and this model has none. Leave it out.")
    raise UserError(
        f"--expert_model_parallel_size {size} must divide both the model's {spec.experts.count} experts and the "
        f"{stage_ranks} processes of a pipeline stage. Use one of: {_join(sizes)}; or change NPROC_PER_NODE (in a "
        "plan, --gpus)."
    )


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]


def _join(sizes: Iterable[int]) -> str:
    return ", ".join(map(str, sizes))
