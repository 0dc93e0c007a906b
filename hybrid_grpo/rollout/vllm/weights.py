"""Gives vLLM its weights: the trainer's own tensors, and one LoRA adapter that is updated in place."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from vllm.lora.request import LoRARequest
from vllm.model_executor.model_loader import BaseModelLoader, register_model_loader

from hybrid_grpo.models.blocks import EMBEDDING, HEAD
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.mlps import DOWN_STACK, GATE_UP_STACK, ROUTER_BIAS
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.resharding.layout import Weights, describe_difference
from hybrid_grpo.resharding.model_layouts import ShardSpec, sharded_layout

SHARED_FORMAT = "hybrid_grpo_shared"
# Where vLLM's names differ from the layouts', in the order in which they are replaced.
LOCAL_NAMES = {
    ".base_layer.": ".",  # a LoRA layer keeps the layer that it wraps under this name
    "mlp.experts.routed_experts.w13_weight": GATE_UP_STACK,
    "mlp.experts.routed_experts.w2_weight": DOWN_STACK,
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
    """Return the weights of vLLM's model under the layouts' local names."""
    named = ((_local_name(name), parameter) for name, parameter in model.named_parameters())
    return {name: _as_matrix(parameter) for name, parameter in named if not name.endswith(ROUTER_BIAS)}


def constants_of(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors of vLLM's model that are `ModelSpec.constants`, by name."""
    return {
        _local_name(name): bias for name, bias in model.named_parameters() if _local_name(name).endswith(ROUTER_BIAS)
    }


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
        shared.setdefault(HEAD, shared[EMBEDDING])  # vLLM unties a tied model whose files hold a head
        # A parameter has several names if it is tied, or if its module is also a part of the experts' runner.
        local_names = {id(held): _local_name(name) for name, held in model.named_parameters()}
        placeholders = parameters_of(model)
        _check_compatible({HEAD: placeholders[EMBEDDING]} | placeholders, shared)
        bound: dict[int, nn.Parameter] = {}  # by the shared tensor, so that what is tied stays tied
        for name, held in list(model.named_parameters(remove_duplicate=False)):
            if (tensor := shared.get(local_names[id(held)])) is None:  # a constant
                continue
            # `.data` has a version counter of its own, so nothing that vLLM does shows on the trainer's parameters.
            # Where vLLM wants float32, `to` makes a copy, which each sync then refreshes.
            parameter = nn.Parameter(tensor.data.view_as(held).to(held.dtype), requires_grad=False)
            owner, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(owner), leaf, bound.setdefault(id(tensor), parameter))
        if left := list(_find_meta_tensors(model)):
            raise RuntimeError(f"vLLM's model has tensors with no memory that are not weights: {', '.join(left[:3])}.")


class _EmptyOnMeta(TorchFunctionMode):
    """Puts the matrices that `torch.empty` creates on the meta device, so that the weights take no memory.

    Relies on vLLM and transformers creating matrices with `torch.empty`. `torch.device("meta")` would also catch
    computed tensors, such as RoPE's tables.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        on_meta: dict[str, Any] = (kwargs or {}) | {"device": "meta"}
        if func is torch.empty and (placeholder := func(*args, **on_meta)).dim() > 1:
            return placeholder
        return func(*args, **kwargs or {})


def _local_name(name: str) -> str:
    for own, local in LOCAL_NAMES.items():
        name = name.replace(own, local)
    return name


def _as_matrix(parameter: torch.Tensor) -> torch.Tensor:
    """View a stack of experts or a convolution's weight as a matrix. Return any other parameter as it is."""
    return parameter.data.view(-1, parameter.shape[-1]) if parameter.dim() == 3 else parameter


def _check_compatible(placeholders: Mapping[str, torch.Tensor], bound: Mapping[str, torch.Tensor]) -> None:
    expected, found = ({name: tuple(t.shape) for name, t in tensors.items()} for tensors in (placeholders, bound))
    if difference := describe_difference(expected, found):
        raise RuntimeError(f"vLLM can't share the trainer's weights: {difference}.")
    is_16_bit = placeholders[EMBEDDING].dtype != torch.float32
    for name, tensor in bound.items():
        is_widened = is_16_bit and placeholders[name].dtype == torch.float32  # such as Qwen3.5's A_log
        if not (is_widened or placeholders[name].dtype == tensor.dtype) or not tensor.is_contiguous():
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
        self._slots = dict(_slot_views(runner.get_model(), spec, lora))
        self._lora = lora
        factors: dict[str, torch.Tensor] = {}
        for module, slots in self._slots.items():
            a, b = slots[0]
            if len(slots) > 1:  # written here, and copied to the slots by `apply_lora_scale`
                a, b = torch.empty_like(a), torch.cat([b for _, b in slots])
            factors |= {lora.factor_name(module, "A"): a, lora.factor_name(module, "B"): b}
        self.factors = Weights(sharded_layout(lora, shard_specs), rank, factors)
        self._scaled_at = dict.fromkeys(
            (lora.factor_name(module, "B") for module in lora.modules), -1
        )  # version counters
        for factor in factors.values():
            factor.fill_(torch.nan)

    def apply_lora_scale(self) -> None:
        """Multiply each newly written B by the adapter's scale, as vLLM's kernels expect."""
        factors = self.factors.tensors
        if stale := [name for name, version in self._scaled_at.items() if factors[name]._version == version]:
            raise RuntimeError(f"{stale[0]} was not written since the last update, and would be scaled twice.")
        self._scaled_at = {name: factors[name].mul_(self._lora.scale)._version for name in self._scaled_at}
        for module, slots in self._slots.items():
            if len(slots) > 1:
                a, b = (factors[self._lora.factor_name(module, factor)] for factor in "AB")
                for (slot_a, slot_b), rows in zip(slots, b.split([len(part) for _, part in slots]), strict=True):
                    slot_a.copy_(a)
                    slot_b.copy_(rows)

    def clear(self) -> None:
        """Set the adapter to zero in vLLM's buffers."""
        for a, b in chain(*self._slots.values()):
            a.zero_()
            b.zero_()


def _slot_views(
    model: torch.nn.Module, spec: ModelSpec, lora: Lora
) -> Iterator[tuple[str, list[tuple[torch.Tensor, torch.Tensor]]]]:
    """Yield each adapted module's name, with the views of A and B in vLLM's buffers for each of its sections.

    Relies on a LoRA layer having one buffer per section of each fused projection, in their order, split as that
    projection is. `lora_a_stacked` holds [slots, 1, rank, inputs], and `lora_b_stacked` [slots, 1, outputs, rank].
    """
    taken: Counter[str] = Counter()  # buffers, by fused layer
    for tensor in spec.tensors:
        owner, module = tensor.fused_name.removesuffix(".weight"), tensor.name.removesuffix(".weight")
        indices = range(taken[owner], taken[owner] + max(len(tensor.sections), 1))
        taken[owner] = indices.stop
        if module in lora.modules:
            layer: Any = model.get_submodule(owner)
            a, b = layer.lora_a_stacked, layer.lora_b_stacked
            yield module, [(a[index][0, 0, : lora.rank], b[index][0, 0, :, : lora.rank]) for index in indices]
