"""How a model's files name and stack its tensors, where that differs from its `ModelSpec`.

A spec names tensors as a text-only model does, with one tensor for each expert's projection. Published files may put
the text model under a prefix, beside a vision tower, and may stack a layer's experts. A model is saved in the format
that it was loaded from.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from hybrid_grpo.models.blocks import EMBEDDING, HEAD, TensorSpec
from hybrid_grpo.models.lora import LANGUAGE_MODEL
from hybrid_grpo.models.mixers import CONV_WEIGHT
from hybrid_grpo.models.mlps import DOWN_STACK, GATE_UP_STACK
from hybrid_grpo.models.spec import ModelSpec
from hybrid_grpo.resharding.layout import Shape

# Each prefix that files may have in place of "model.", with the name of the head that goes with it.
PREFIXES = {"model.": HEAD, LANGUAGE_MODEL: HEAD, "language_model.model.": f"language_model.{HEAD}"}


@dataclass(frozen=True)
class Place:
    """Where a spec's tensor is in the files. It is a contiguous part of the stored tensor, or all of it."""

    name: str
    shape: Shape  # of the stored tensor
    expert: int | None = None  # its index along the first dimension of a stack
    first_row: int = 0  # within that expert's matrix


type Places = Mapping[str, Place]  # by the spec's name. The parts of one stored tensor are consecutive, and in order


@dataclass(frozen=True)
class FileFormat:
    prefix: str = "model."
    stacks_experts: bool = False

    @classmethod
    def of(cls, stored_names: Collection[str]) -> "FileFormat":
        """Return the format of files that hold these tensors."""
        prefix = next((each for each in PREFIXES if EMBEDDING.replace("model.", each) in stored_names), "model.")
        layers = (name for name in stored_names if name.startswith(f"{prefix}layers."))
        return cls(prefix, any(name.endswith(DOWN_STACK) for name in layers))

    def stored_name(self, name: str) -> str:
        return PREFIXES[self.prefix] if name == HEAD else name.replace("model.", self.prefix, 1)

    def places(self, spec: ModelSpec) -> Places:
        """Return the place of each of the spec's weights."""
        by_stored: dict[str, dict[str, Place]] = {}
        for tensor in spec.tensors:
            place = self._place(tensor, spec)
            by_stored.setdefault(place.name, {})[tensor.name] = place
        return {name: place for parts in by_stored.values() for name, place in parts.items()}

    def _place(self, tensor: TensorSpec, spec: ModelSpec) -> Place:
        if tensor.expert is not None and spec.experts and self.stacks_experts:
            (rows, columns), parts = tensor.shape, 2 if tensor.fused_name.endswith(GATE_UP_STACK) else 1
            first_row = rows if tensor.name.endswith("up_proj.weight") else 0
            shape = spec.experts.count, parts * rows, columns
            return Place(self.stored_name(tensor.fused_name), shape, tensor.expert, first_row)
        if tensor.name.endswith(CONV_WEIGHT):
            return Place(self.stored_name(tensor.name), (tensor.shape[0], 1, tensor.shape[1]))
        return Place(self.stored_name(tensor.name), tensor.shape)


def stored_shapes(shapes: Mapping[str, Shape], places: Places) -> dict[str, Shape]:
    """Return the names and shapes under which these tensors are stored. One without a place is stored as it is."""
    found = (places.get(name, Place(name, shape)) for name, shape in shapes.items())
    return {place.name: place.shape for place in found}
