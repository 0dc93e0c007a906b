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
from hybrid_grpo.resharding.layout import describe_difference

SHARED_FORMAT = "hybrid_grpo_shared"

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
    """By local name. Relies on a LoRA layer keeping the layer that it wraps as `base_layer`."""
    return {name.replace(".base_layer.", "."): parameter for name, parameter in model.named_parameters()}


@register_model_loader(SHARED_FORMAT)
class SharedLoader(BaseModelLoader):
    """Relies on the runner calling its loader before it wraps layers for LoRA, compiles or captures CUDA graphs."""

    def download_model(self, model_config: object) -> None:
        """There is nothing to fetch."""

    def create_model(self, *args: Any, **kwargs: Any) -> nn.Module:
        with _EmptyOnMeta():
            return super().create_model(*args, **kwargs)

    def load_weights(self, model: nn.Module, model_config: object) -> None:
        # `.data` has a version counter of its own, so nothing that vLLM does shows on the trainer's parameters.
        bound = {name: nn.Parameter(tensor.data, requires_grad=False) for name, tensor in _lent.get().items()}
        bound.setdefault(HEAD, bound[EMBEDDING])  # vLLM unties a tied model whose files hold a head
        placeholders = dict(model.named_parameters(remove_duplicate=False))
        _require_alike(placeholders, bound)
        for name in placeholders:
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, bound[name])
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
