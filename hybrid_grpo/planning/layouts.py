"""Which parallel sizes a model allows."""

from collections.abc import Iterable

from hybrid_grpo.models.architecture import Dimensions
from hybrid_grpo.resharding.model_layouts import padded_vocab
from hybrid_grpo.runtime.errors import UserError


def tensor_parallel_sizes(dims: Dimensions) -> list[int]:
    """Heads and MLP columns are split evenly; KV heads are split evenly or copied evenly."""
    return [
        size
        for size in range(1, dims.heads + 1)
        if dims.heads % size == dims.intermediate % size == 0 and 0 in (dims.kv_heads % size, size % dims.kv_heads)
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
            f"{tp_size * pp_size} processes, and there are {world_size}. Set NPROC_PER_NODE={tp_size * pp_size}, or "
            f"choose sizes whose product divides {world_size}."
        )


def check_sampler_layout(dims: Dimensions, world_size: int, tp_size: int) -> None:
    # vLLM pads the vocabulary to the same size whatever its TP is, and then splits it evenly.
    sizes = [size for size in tensor_parallel_sizes(dims) if padded_vocab(dims.vocab, 1) % size == 0]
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
