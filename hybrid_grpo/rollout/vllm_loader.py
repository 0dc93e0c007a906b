"""Has vLLM build its model around the trainer's tensors, so that it allocates no weights of its own."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

from hybrid_grpo.models.architecture import EMBEDDING, HEAD
from hybrid_grpo.models.decoder import DOWN_STACK, GATE_UP_STACK, ROUTER
from hybrid_grpo.resharding.layout import describe_difference

SHARED_FORMAT = "hybrid_grpo_shared"
# Where vLLM's names differ from the layouts', in the order in which they are replaced.
LOCAL_NAMES = {
    ".base_layer.": ".",  # a LoRA layer keeps the layer that it wraps under this name
    "mlp.experts.routed_experts.w13_weight": GATE_UP_STACK,
    "mlp.experts.routed_experts.w2_weight": DOWN_STACK,
    "mlp.experts.gate.weight": ROUTER,  # a second way to the same module
}

# Not in the engine's config, which vLLM copies and prints.
_lent: ContextVar[Mapping[str, torch.Tensor]] = ContextVar("lent")


@contextmanager
def lending(tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """An engine that starts in this block with SHARED_FORMAT takes these as its parameters."""
    token = _lent.set(tensors)
    try:
        yield
    finally:
        _lent.reset(token)


def parameters_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """By local name."""
    return {_local_name(name): _as_matrix(parameter) for name, parameter in model.named_parameters()}


@register_model_loader(SHARED_FORMAT)
class SharedLoader(BaseModelLoader):
    """Relies on the runner calling its loader before it wraps layers for LoRA, compiles or captures CUDA graphs."""

    def download_model(self, model_config: object) -> None:
        """There is nothing to fetch."""

    def create_model(self, *args: Any, **kwargs: Any) -> nn.Module:
        with _EmptyOnMeta():
            return super().create_model(*args, **kwargs)

    def load_weights(self, model: nn.Module, model_config: object) -> None:
        lent = dict(_lent.get())
        places = {_local_name(name): (name, held) for name, held in model.named_parameters(remove_duplicate=False)}
        lent.setdefault(HEAD, lent[EMBEDDING])  # vLLM unties a tied model whose files hold a head
        _require_alike({local: _as_matrix(held) for local, (_, held) in places.items()}, lent)
        bound: dict[int, nn.Parameter] = {}  # by the lent tensor, so that what is tied stays tied
        for local, (name, held) in places.items():
            # `.data` has a version counter of its own, so nothing that vLLM does shows on the trainer's parameters.
            parameter = nn.Parameter(lent[local].data.view_as(held), requires_grad=False)
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, bound.setdefault(id(lent[local]), parameter))
        if left := list(_on_meta(model)):
            raise RuntimeError(f"vLLM's model has tensors with no memory that are not weights: {', '.join(left[:3])}.")


class _EmptyOnMeta(TorchFunctionMode):
    """Relies on vLLM and transformers making matrices with torch.empty.

    `torch.device("meta")` would also take the tensors that are computed, such as RoPE's tables.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if func is torch.empty else {}))


def _local_name(name: str) -> str:
    for own, local in LOCAL_NAMES.items():
        name = name.replace(own, local)
    return name


def _as_matrix(parameter: torch.Tensor) -> torch.Tensor:
    """vLLM's stacks of experts are [experts, rows, columns]."""
    return parameter.data.view(-1, parameter.shape[-1]) if parameter.dim() == 3 else parameter


def _require_alike(placeholders: Mapping[str, torch.Tensor], bound: Mapping[str, torch.Tensor]) -> None:
    expected, found = ({name: tuple(t.shape) for name, t in tensors.items()} for tensors in (placeholders, bound))
    if difference := describe_difference(expected, found):
        raise RuntimeError(f"vLLM can't share the trainer's weights: {difference}.")
    for name, tensor in bound.items():
        if tensor.dtype != placeholders[name].dtype or not tensor.is_contiguous():
            raise RuntimeError(f"vLLM can't share {name}, which is not a contiguous {placeholders[name].dtype} tensor.")


def _on_meta(model: nn.Module) -> Iterator[str]:
    for prefix, module in model.named_modules():
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items()):
            if isinstance(value, torch.Tensor) and value.is_meta:
                yield f"{prefix}.{name}"
