"""Describes LoRA adapters as a table of tensors under PEFT's names, so that they are resharded like a model."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain
from math import sqrt

from hybrid_grpo.config.inputs import ModelSettings
from hybrid_grpo.errors import UserError, did_you_mean
from hybrid_grpo.models.blocks import Split, TensorSpec
from hybrid_grpo.models.mlps import ROUTER
from hybrid_grpo.models.spec import Layer, ModelSpec

ALL_LINEAR = "all-linear"  # every projection of the layers, but no expert and no router
PEFT_PREFIX = "base_model.model."
LANGUAGE_MODEL = "model.language_model."  # the text model's place in transformers' vision-language classes
SLOT_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values of vLLM's max_lora_rank


def factor_name(module: str, factor: str, is_multimodal: bool = False) -> str:
    """Return PEFT's name for a factor of a module's adapter: "A", [rank, inputs], or "B", [outputs, rank]."""
    module = module.replace("model.", LANGUAGE_MODEL, 1) if is_multimodal else module
    return f"{PEFT_PREFIX}{module}.lora_{factor}.weight"


@dataclass(frozen=True)
class Lora:
    """The LoRA adapters of a model. A targeted projection computes W x + scale * B A x."""

    rank: int
    alpha: float
    dropout: float
    modules: tuple[str, ...]  # in full, such as "model.layers.0.self_attn.q_proj"
    tensors: tuple[TensorSpec, ...]  # the factors; none is fused with another
    is_multimodal: bool = False  # the factors are named for the vision-language class
    rslora: bool = False

    @classmethod
    def of(cls, settings: ModelSettings, spec: ModelSpec) -> "Lora | None":
        """Return the adapters that the settings ask for, or None for full fine-tuning."""
        if settings.tuner_type != "lora":
            return None
        lora = cls.on(spec, settings.lora_rank, settings.lora_alpha, settings.target_modules, settings.lora_dropout)
        return replace(lora, rslora=settings.use_rslora)

    @classmethod
    def on(
        cls,
        spec: ModelSpec,
        rank: int,
        alpha: float,
        targets: tuple[str, ...] = (ALL_LINEAR,),
        dropout: float = 0.0,
    ) -> "Lora":
        """Return the adapters for the projections that `targets` name."""
        targeted = _find_targets(spec, targets)
        factors = [_make_factors(module, weight, rank, spec.is_multimodal) for module, weight in targeted.items()]
        return cls(rank, alpha, dropout, tuple(targeted), tuple(chain(*factors)), spec.is_multimodal)

    def factor_name(self, module: str, factor: str) -> str:
        return factor_name(module, factor, self.is_multimodal)

    @property
    def scale(self) -> float:
        return self.alpha / (sqrt(self.rank) if self.rslora else self.rank)

    @cached_property
    def projections(self) -> list[str]:
        """The last parts of the modules' names, such as "q_proj". Each is targeted in every layer that has it."""
        return sorted({_projection_name(module) for module in self.modules})

    def stacked_values(self, layer: Layer, hidden: int, tp: int) -> int:
        """Return the size of the copies in which a rank stacks a layer's factors for a pass, such as q, k and v's."""
        total, targets = 0, self.projections
        for outputs in _stacked_projections(layer, hidden):
            adapted = len(outputs.keys() & targets)
            total += adapted * self.rank * (sum(outputs.values()) // tp + (hidden if adapted > 1 else 0))
        return total


@cache
def _stacked_projections(layer: Layer, hidden: int) -> list[dict[str, int]]:
    """Return the projections' names and outputs, for each of the layer's weights that stacks several."""
    weights: dict[str, dict[str, int]] = {}
    for tensor in layer.tensors(hidden):
        if tensor.allows_lora:
            name = _projection_name(tensor.name.removesuffix(".weight"))
            weights.setdefault(tensor.fused_name, {})[name] = tensor.shape[0]
    return [outputs for outputs in weights.values() if len(outputs) > 1]


def _find_targets(spec: ModelSpec, targets: tuple[str, ...]) -> dict[str, TensorSpec]:
    """Return the weight of each targeted module, by the module's name."""
    linears = {tensor.name.removesuffix(".weight"): tensor for tensor in spec.tensors if tensor.allows_lora}
    known = [ALL_LINEAR, *dict.fromkeys(map(_projection_name, linears))]
    for target in targets:
        if target not in known and any(f".{target}." in tensor.name for tensor in _expert_tensors(spec)):
            raise UserError(
                f"--target_modules {target} is in the experts or their router, which can't have adapters. Use any of: "
                f"{' '.join(known)}; {ALL_LINEAR} means those here. To train the experts, pass --tuner_type full."
            )
        if target not in known:
            raise UserError(
                f"--target_modules {target} can't have adapters.{did_you_mean(target, known)} Use any of: "
                f"{' '.join(known)}. To train the embedding or the head, pass --tuner_type full."
            )
    return {
        module: weight for module, weight in linears.items() if {ALL_LINEAR, _projection_name(module)} & set(targets)
    }


def _expert_tensors(spec: ModelSpec) -> list[TensorSpec]:
    return [tensor for tensor in spec.tensors if tensor.expert is not None or tensor.name.endswith(ROUTER)]


def _make_factors(module: str, weight: TensorSpec, rank: int, is_multimodal: bool) -> list[TensorSpec]:
    """Return the A and B of a module.

    The factor that shares the weight's split dimension is split like the weight. The other is replicated over TP.
    """
    outputs, inputs = weight.shape
    splits = (Split.COLUMNS, Split.NONE) if weight.split == Split.COLUMNS else (Split.NONE, weight.split)
    names = [factor_name(module, factor, is_multimodal) for factor in "AB"]
    a, b = (
        TensorSpec(name, shape, split, name, name, weight.layer, kv_heads=weight.kv_heads)
        for name, shape, split in zip(names, [(rank, inputs), (outputs, rank)], splits, strict=True)
    )
    return [a, replace(b, sections=weight.sections)]


def _projection_name(module: str) -> str:
    return module.rpartition(".")[2]


def slot_rank(rank: int) -> int:
    """Return the rank for which vLLM allocates an adapter. The unused part of the slot stays zero."""
    if rank > SLOT_RANKS[-1]:
        raise UserError(
            f"--lora_rank {rank} is above {SLOT_RANKS[-1]}, the most that vLLM serves. "
            "Lower it, or pass --tuner_type full or --use_vllm false."
        )
    return next(size for size in SLOT_RANKS if size >= rank)


def check_vllm_lora(rank: int, *, float32: bool, on_gpu: bool) -> None:
    """Raise a UserError if vLLM can't serve such an adapter."""
    slot_rank(rank)
    if float32 and on_gpu:
        raise UserError(
            "vLLM's LoRA kernels for GPUs don't take float32. Pass --torch_dtype bfloat16, or --use_vllm false."
        )
