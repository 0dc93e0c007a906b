"""LoRA adapters as a table of tensors under PEFT's names, which layouts and plans take as they take a model's."""

from dataclasses import dataclass

from hybrid_grpo.config.inputs import ModelSettings
from hybrid_grpo.errors import UserError, did_you_mean
from hybrid_grpo.models.decoder import ROUTER
from hybrid_grpo.models.spec import Architecture, Split, TensorSpec

ALL_LINEAR = "all-linear"  # every projection of the layers, but no expert and no router
PEFT_PREFIX = "base_model.model."


def factor_name(module: str, factor: str) -> str:
    """`factor` is "A", [rank, inputs], or "B", [outputs, rank]."""
    return f"{PEFT_PREFIX}{module}.lora_{factor}.weight"


@dataclass(frozen=True)
class Lora:
    """A targeted projection computes W x + scale * B A x."""

    rank: int
    alpha: float
    dropout: float
    modules: tuple[str, ...]  # in full, such as "model.layers.0.self_attn.q_proj"
    table: Architecture  # each factor is a local tensor of its own, under its checkpoint name

    @classmethod
    def of(cls, settings: ModelSettings, architecture: Architecture) -> "Lora | None":
        """None for full fine-tuning."""
        if settings.tuner_type != "lora":
            return None
        return cls.on(
            architecture, settings.lora_rank, settings.lora_alpha, settings.target_modules, settings.lora_dropout
        )

    @classmethod
    def on(
        cls,
        architecture: Architecture,
        rank: int,
        alpha: float,
        targets: tuple[str, ...] = (ALL_LINEAR,),
        dropout: float = 0.0,
    ) -> "Lora":
        targeted = _targeted(architecture, targets)
        factors = tuple(factor for module, weight in targeted.items() for factor in _factors(module, weight, rank))
        return cls(rank, alpha, dropout, tuple(targeted), Architecture(architecture.dims, factors))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def projections(self) -> list[str]:
        """The last parts of the modules' names. Each is targeted in every layer."""
        return sorted({_projection(module) for module in self.modules})


def _targeted(architecture: Architecture, targets: tuple[str, ...]) -> dict[str, TensorSpec]:
    linears = {
        tensor.name.removesuffix(".weight"): tensor
        for tensor in architecture.tensors
        if len(tensor.shape) == 2 and tensor.split not in (Split.VOCAB, Split.NONE) and tensor.expert is None
    }
    known = [ALL_LINEAR, *dict.fromkeys(map(_projection, linears))]
    for target in targets:
        if target not in known and any(f".{target}." in tensor.name for tensor in _mixture(architecture)):
            raise UserError(
                f"--target_modules {target} is in the experts or their router, which can't have adapters. Use any of: "
                f"{' '.join(known)}; {ALL_LINEAR} means those four here. To train the experts, pass --tuner_type full."
            )
        if target not in known:
            raise UserError(
                f"--target_modules {target} can't have adapters.{did_you_mean(target, known)} Use any of: "
                f"{' '.join(known)}. To train the embedding or the head, pass --tuner_type full."
            )
    return {module: weight for module, weight in linears.items() if {ALL_LINEAR, _projection(module)} & set(targets)}


def _mixture(architecture: Architecture) -> list[TensorSpec]:
    return [tensor for tensor in architecture.tensors if tensor.expert is not None or tensor.name.endswith(ROUTER)]


def _factors(module: str, weight: TensorSpec, rank: int) -> list[TensorSpec]:
    """The factor that has the weight's split side is split as the weight is. Every TP rank holds the other whole."""
    outputs, inputs = weight.shape
    splits = (Split.COLUMNS, Split.NONE) if weight.split == Split.COLUMNS else (Split.NONE, weight.split)
    names = [factor_name(module, factor) for factor in "AB"]
    return [
        TensorSpec(name, shape, split, weight.layer, name)
        for name, shape, split in zip(names, [(rank, inputs), (outputs, rank)], splits, strict=True)
    ]


def _projection(module: str) -> str:
    return module.rpartition(".")[2]


SLOT_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)  # the values of vLLM's max_lora_rank


def slot_rank(rank: int) -> int:
    """The rank for which vLLM allocates an adapter. What the adapter leaves of it stays zero."""
    if rank > SLOT_RANKS[-1]:
        raise UserError(
            f"--lora_rank {rank} is above {SLOT_RANKS[-1]}, the most that vLLM serves. "
            "Lower it, or pass --tuner_type full or --use_vllm false."
        )
    return next(size for size in SLOT_RANKS if size >= rank)


def check_vllm_lora(rank: int, *, float32: bool, on_gpu: bool) -> None:
    slot_rank(rank)
    if float32 and on_gpu:
        raise UserError(
            "vLLM's LoRA kernels for GPUs don't take float32. Pass --torch_dtype bfloat16, or --use_vllm false."
        )
