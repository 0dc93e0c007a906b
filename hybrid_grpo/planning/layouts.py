"""Which parallel sizes a model allows."""

from collections.abc import Iterable
from itertools import product, starmap
from math import gcd

from hybrid_grpo.config.engines import ParallelDims, ParallelSettings
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.spec import Dimensions
from hybrid_grpo.planning.hardware import Cluster
from hybrid_grpo.resharding.model_layouts import padded_vocab

LEAST_CONTEXT_PART = 4096  # tokens of a sequence on a rank; the planner splits none further by itself


def tensor_parallel_sizes(dims: Dimensions) -> list[int]:
    """Heads and MLP columns are split evenly; KV heads are split evenly or copied evenly."""
    width = _mlp_width(dims)
    return [
        size
        for size in range(1, dims.heads + 1)
        if dims.heads % size == width % size == 0 and 0 in (dims.kv_heads % size, size % dims.kv_heads)
    ]


def sampler_sizes(dims: Dimensions) -> list[int]:
    """vLLM pads the vocabulary to the same size whatever its TP is, and then splits it evenly.

    It also refuses more ranks than experts.
    """
    most = dims.experts.count if dims.experts else dims.heads
    return [size for size in tensor_parallel_sizes(dims) if padded_vocab(dims.vocab, 1) % size == 0 and size <= most]


def expert_parallel_sizes(dims: Dimensions, stage_ranks: int) -> list[int]:
    most = gcd(dims.experts.count, stage_ranks) if dims.experts else 1
    return [size for size in range(1, most + 1) if most % size == 0]


def inside_a_node(sizes: Iterable[int], cluster: Cluster) -> list[int]:
    return [size for size in sizes if cluster.ranks_per_node % size == 0]


def may_split(settings: Settings) -> bool:
    """Below stage 3, DeepSpeed keeps the whole model on every GPU."""
    return (settings.parallel.deepspeed or "zero3").startswith("zero3")


def layouts(
    settings: Settings, dims: Dimensions, cluster: Cluster, sequence_tokens: int
) -> list[tuple[ParallelDims, int]]:
    """Each mesh and sampler's TP that keep the given sizes. TP leaves a node only if it is told to."""
    parallel = settings.parallel
    sampler_tp = 1 if settings.sampler.uses_server else settings.sampler.vllm_tensor_parallel_size

    def choices(given: int | None, sizes: Iterable[int], allowed: bool) -> Iterable[int]:
        return [given] if given else sizes if allowed else [1]

    splits, whole_sequence = may_split(settings), dims.experts is not None and parallel.sequence_parallel is False
    tp_sizes = inside_a_node(tensor_parallel_sizes(dims), cluster)
    sampler_tp_sizes = [sampler_tp] if sampler_tp else sampler_sizes(dims)
    sizes = product(
        choices(parallel.tensor_model_parallel_size, tp_sizes, splits and not whole_sequence),
        choices(parallel.pipeline_model_parallel_size, range(1, min(dims.layers, cluster.ranks) + 1), splits),
        choices(parallel.context_parallel_size, range(1, max(sequence_tokens // LEAST_CONTEXT_PART, 1) + 1), True),
        choices(parallel.expert_model_parallel_size, expert_parallel_sizes(dims, cluster.ranks), splits),
    )
    return [
        (mesh, size)
        for mesh in starmap(ParallelDims, sizes)
        if mesh.divides(cluster.ranks)
        for size in sampler_tp_sizes
        if cluster.ranks % size == 0 and (sampler_tp or size == mesh.tp or cluster.ranks_per_node % size == 0)
    ]


def check_trainer_layout(dims: Dimensions, world_size: int, settings: ParallelSettings) -> None:
    mesh = ParallelDims.given(settings)
    _check_tensor_parallel("--tensor_model_parallel_size", mesh.tp, tensor_parallel_sizes(dims), dims)
    if mesh.pp > dims.layers:
        raise UserError(
            f"--pipeline_model_parallel_size {mesh.pp} is more stages than the model's {dims.layers} layers. "
            f"Use at most {dims.layers}."
        )
    if world_size % (needed := mesh.replica_ranks):
        context = f" x --context_parallel_size {mesh.cp}" * (mesh.cp > 1)
        raise UserError(
            f"--tensor_model_parallel_size {mesh.tp} x --pipeline_model_parallel_size {mesh.pp}{context} needs a "
            f"multiple of {needed} processes, and there are {world_size}. Set NPROC_PER_NODE={needed} (in a plan, "
            f"--gpus), or choose sizes whose product divides {world_size}."
        )
    _check_expert_parallel(dims, world_size // mesh.pp, mesh.ep)
    if dims.experts and mesh.tp > 1 and settings.sequence_parallel is False:
        raise UserError(
            f"A mixture of experts needs sequence parallelism with --tensor_model_parallel_size {mesh.tp}, so that "
            "each token goes to its experts from one rank. Leave out --sequence_parallel false."
        )


def check_sampler_layout(dims: Dimensions, world_size: int, tp_size: int) -> None:
    sizes = sampler_sizes(dims)
    _check_tensor_parallel("--vllm_tensor_parallel_size", tp_size, sizes, dims)
    if world_size % tp_size:
        raise UserError(
            f"--vllm_tensor_parallel_size {tp_size} doesn't divide the {world_size} processes. Set "
            f"NPROC_PER_NODE={tp_size}, or use one of: {_listed(size for size in sizes if world_size % size == 0)}."
        )


def _check_tensor_parallel(flag: str, size: int, sizes: list[int], dims: Dimensions) -> None:
    if size not in sizes:
        experts = f"{dims.experts.count} experts, " if dims.experts else ""
        raise UserError(
            f"{flag} {size} can't split this model evenly ({dims.heads} attention heads, {dims.kv_heads} KV heads, "
            f"{experts}MLP width {_mlp_width(dims)}, vocabulary {dims.vocab}). Use one of: {_listed(sizes)}."
        )


def _check_expert_parallel(dims: Dimensions, stage_ranks: int, size: int) -> None:
    if size in (sizes := expert_parallel_sizes(dims, stage_ranks)):
        return
    if not dims.experts:
        raise UserError(f"--expert_model_parallel_size {size} divides experts, and this model has none. Leave it out.")
    raise UserError(
        f"--expert_model_parallel_size {size} must divide both the model's {dims.experts.count} experts and the "
        f"{stage_ranks} processes of a pipeline stage. Use one of: {_listed(sizes)}; or change NPROC_PER_NODE (in a "
        "plan, --gpus)."
    )


def _mlp_width(dims: Dimensions) -> int:
    return dims.experts.intermediate if dims.experts else dims.intermediate


def _listed(sizes: Iterable[int]) -> str:
    return ", ".join(map(str, sizes))
