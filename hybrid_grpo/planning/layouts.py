"""Which parallel sizes a model allows."""

from collections.abc import Iterable

from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.architecture import Dimensions
from hybrid_grpo.planning.cluster import Cluster
from hybrid_grpo.resharding.model_layouts import padded_vocab
from hybrid_grpo.runtime.errors import UserError


def tensor_parallel_sizes(dims: Dimensions) -> list[int]:
    """Heads and MLP columns are split evenly; KV heads are split evenly or copied evenly."""
    return [
        size
        for size in range(1, dims.heads + 1)
        if dims.heads % size == dims.intermediate % size == 0 and 0 in (dims.kv_heads % size, size % dims.kv_heads)
    ]


def sampler_sizes(dims: Dimensions) -> list[int]:
    """vLLM pads the vocabulary to the same size whatever its TP is, and then splits it evenly."""
    return [size for size in tensor_parallel_sizes(dims) if padded_vocab(dims.vocab, 1) % size == 0]


def inside_a_node(sizes: Iterable[int], cluster: Cluster) -> list[int]:
    return [size for size in sizes if cluster.ranks_per_node % size == 0]


def may_split(settings: Settings) -> bool:
    """Below stage 3, DeepSpeed keeps the whole model on every GPU."""
    return (settings.parallel.deepspeed or "zero3").startswith("zero3")


def layouts(settings: Settings, dims: Dimensions, cluster: Cluster) -> list[tuple[int, int, int]]:
    """Each (TP, PP, the sampler's TP) that keeps the given sizes. TP leaves a node only if it is told to."""
    parallel = settings.parallel
    tp, pp = parallel.tensor_model_parallel_size, parallel.pipeline_model_parallel_size
    sampler_tp = settings.sampler.vllm_tensor_parallel_size
    tp_sizes = inside_a_node(tensor_parallel_sizes(dims), cluster) if may_split(settings) else [1]
    pp_sizes = range(1, min(dims.layers, cluster.ranks) + 1) if may_split(settings) else [1]
    return [
        (one_tp, one_pp, one_sampler_tp)
        for one_tp in ([tp] if tp else tp_sizes)
        for one_pp in ([pp] if pp else pp_sizes)
        for one_sampler_tp in ([sampler_tp] if sampler_tp else sampler_sizes(dims))
        if cluster.ranks % (one_tp * one_pp) == cluster.ranks % one_sampler_tp == 0
        and (sampler_tp or one_sampler_tp == one_tp or cluster.ranks_per_node % one_sampler_tp == 0)
    ]


def check_trainer_layout(dims: Dimensions, world_size: int, tp_size: int, pp_size: int) -> None:
    _check_tensor_parallel("--tensor_model_parallel_size", tp_size, tensor_parallel_sizes(dims), dims)
    if pp_size > dims.layers:
        raise UserError(
            f"--pipeline_model_parallel_size {pp_size} is more stages than the model's {dims.layers} layers. "
            f"Use at most {dims.layers}."
        )
    if world_size % (tp_size * pp_size):
        raise UserError(
            f"--tensor_model_parallel_size {tp_size} x --pipeline_model_parallel_size {pp_size} needs a multiple of "
            f"{tp_size * pp_size} processes, and there are {world_size}. Set NPROC_PER_NODE={tp_size * pp_size} (in "
            f"a plan, --gpus), or choose sizes whose product divides {world_size}."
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
        raise UserError(
            f"{flag} {size} can't split this model evenly ({dims.heads} attention heads, {dims.kv_heads} KV heads, "
            f"MLP width {dims.intermediate}, vocabulary {dims.vocab}). Use one of: {_listed(sizes)}."
        )


def _listed(sizes: Iterable[int]) -> str:
    return ", ".join(map(str, sizes))
