"""Gives vLLM its weights: the trainer's own tensors, and one LoRA adapter that is updated in place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

from hybrid_grpo.models.blocks import DOWN_STACK, EMBEDDING, GATE_UP_STACK, HEAD, ROUTER
from hybrid_grpo.models.lora import Lora, factor_name
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.resharding.layout import Weights, describe_difference
from hybrid_grpo.resharding.model_layouts import ShardSpec, sharded_layout

SHARED_FORMAT = "hybrid_grpo_shared"
# Where vLLM's names differ from the layouts', in the order in which they are replaced.
LOCAL_NAMES = {
    ".base_layer.": ".",  # a LoRA layer keeps the layer that it wraps under this name
    "mlp.experts.routed_experts.w13_weight": GATE_UP_STACK,
    "mlp.experts.routed_experts.w2_weight": DOWN_STACK,
    "mlp.experts.gate.weight": ROUTER,  # a second way to the same module
}
# The path is never read. If vLLM ever evicted the adapter, it would look there and fail.
POLICY_ADAPTER = LoRARequest("policy", 1, "/held/in/memory")

# Not in the engine's config, which vLLM copies and prints.
_shared_tensors: ContextVar[Mapping[str, torch.Tensor]] = ContextVar("shared_tensors")


@contextmanager
def sharing_weights(tensors: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Make an engine that starts in this block with SHARED_FORMAT use `tensors` as its parameters."""
    token = _shared_tensors.set(tensors)
    try:
        yield
    finally:
        _shared_tensors.reset(token)


def parameters_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the parameters of vLLM's model under the layouts' local names."""
    return {_local_name(name): _as_matrix(parameter) for name, parameter in model.named_parameters()}


@register_model_loader(SHARED_FORMAT)
class SharedLoader(BaseModelLoader):
    """A vLLM model loader that binds the trainer's tensors in place of reading files.

    Relies on the runner calling its loader before it wraps layers for LoRA, compiles or captures CUDA graphs.
    """

    def download_model(self, model_config: object) -> None:
        """There is nothing to fetch."""

    def create_model(self, *args: Any, **kwargs: Any) -> nn.Module:
        with _EmptyOnMeta():
            return super().create_model(*args, **kwargs)

    def load_weights(self, model: nn.Module, model_config: object) -> None:
        shared = dict(_shared_tensors.get())
        places = {_local_name(name): (name, held) for name, held in model.named_parameters(remove_duplicate=False)}
        shared.setdefault(HEAD, shared[EMBEDDING])  # vLLM unties a tied model whose files hold a head
        _check_compatible({local: _as_matrix(held) for local, (_, held) in places.items()}, shared)
        bound: dict[int, nn.Parameter] = {}  # by the shared tensor, so that what is tied stays tied
        for local, (name, held) in places.items():
            # `.data` has a version counter of its own, so nothing that vLLM does shows on the trainer's parameters.
            parameter = nn.Parameter(shared[local].data.view_as(held), requires_grad=False)
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, bound.setdefault(id(shared[local]), parameter))
        if left := list(_find_meta_tensors(model)):
            raise RuntimeError(f"vLLM's model has tensors with no memory that are not weights: {', '.join(left[:3])}.")


class _EmptyOnMeta(TorchFunctionMode):
    """Puts the results of `torch.empty` on the meta device, so that the weights take no memory.

    Relies on vLLM and transformers creating matrices with `torch.empty`. `torch.device("meta")` would also catch
    computed tensors, such as RoPE's tables.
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
    """View a stack of experts, [experts, rows, columns], as a matrix. Return any other parameter as it is."""
    return parameter.data.view(-1, parameter.shape[-1]) if parameter.dim() == 3 else parameter


def _check_compatible(placeholders: Mapping[str, torch.Tensor], bound: Mapping[str, torch.Tensor]) -> None:
    expected, found = ({name: tuple(t.shape) for name, t in tensors.items()} for tensors in (placeholders, bound))
    if difference := describe_difference(expected, found):
        raise RuntimeError(f"vLLM can't share the trainer's weights: {difference}.")
    for name, tensor in bound.items():
        if tensor.dtype != placeholders[name].dtype or not tensor.is_contiguous():
            raise RuntimeError(f"vLLM can't share {name}, which is not a contiguous {placeholders[name].dtype} tensor.")


def _find_meta_tensors(model: nn.Module) -> Iterator[str]:
    for prefix, module in model.named_modules():
        for name, value in (*module.named_buffers(recurse=False), *vars(module).items()):
            if isinstance(value, torch.Tensor) and value.is_meta:
                yield f"{prefix}.{name}"


class AdapterSlot:
    """One LoRA adapter that stays in vLLM's slot, and is updated there in place.

    `factors` are views of the buffers that vLLM's kernels and CUDA graphs read. Loading each update as a new adapter
    would copy the full factors through the CPU on every rank.
    """

    def __init__(self, runner: Any, spec: ModelSpec, lora: Lora, shard_specs: Sequence[ShardSpec], rank: int) -> None:
        self.request = POLICY_ADAPTER
        # Relies on the runner's `lora_manager`, which makes zero adapters for the warm-up. Pinning copies this one
        # into the only slot, and vLLM then has no cause to write there again.
        runner.lora_manager.add_dummy_lora(self.request, rank=1)
        runner.pin_lora(self.request.lora_int_id)
        views = dict(_slot_views(runner.get_model(), spec, lora))
        self.factors = Weights(sharded_layout(lora, shard_specs), rank, views)
        self._scale = lora.scale
        self._scaled_at = dict.fromkeys((factor_name(module, "B") for module in lora.modules), -1)  # version counters
        for factor in views.values():
            factor.fill_(torch.nan)

    def apply_lora_scale(self) -> None:
        """Multiply each newly written B by alpha / rank, as vLLM's kernels expect."""
        factors = self.factors.tensors
        if stale := [name for name, version in self._scaled_at.items() if factors[name]._version == version]:
            raise RuntimeError(f"{stale[0]} was not written since the last update, and would be scaled twice.")
        self._scaled_at = {name: factors[name].mul_(self._scale)._version for name in self._scaled_at}


def _slot_views(model: torch.nn.Module, spec: ModelSpec, lora: Lora) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each factor's name and its view in vLLM's buffers.

    Relies on a LoRA layer having one buffer per fused projection, in their order, split as that projection is.
    `lora_a_stacked` holds [slots, 1, rank, inputs], and `lora_b_stacked` [slots, 1, outputs, rank].
    """
    fused: dict[str, list[str]] = {}
    for tensor in spec.tensors:
        fused.setdefault(tensor.fused_name.removesuffix(".weight"), []).append(tensor.name.removesuffix(".weight"))
    for owner, modules in fused.items():
        for index, module in enumerate(modules):
            if module in lora.modules:
                layer: Any = model.get_submodule(owner)
                yield factor_name(module, "A"), layer.lora_a_stacked[index][0, 0, : lora.rank]
                yield factor_name(module, "B"), layer.lora_b_stacked[index][0, 0, :, : lora.rank]
