"""The files that a run's weights start from, opened and checked but not yet read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch

from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.layout import Weights, describe_difference
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes
from hybrid_grpo.resharding.safetensors_io import WeightFiles

MASTER, MOMENTS = "master", ("exp_avg", "exp_avg_sq")  # the optimizer's kinds of state, each shaped like the weights


@dataclass(frozen=True)
class StoredModel:
    """A model whose weight files are downloaded, and checked against its spec."""

    source: ModelSource
    files: WeightFiles

    @classmethod
    def open(cls, source: ModelSource) -> "StoredModel":
        source.fetch_weights()
        return cls(source, WeightFiles.open(source.folder, source.spec))


class SavedTraining(Protocol):
    """The weights and the optimizer state of a checkpoint to resume from. All ranks make the same calls."""

    def load(
        self, trained: Weights, state: Callable[[int], Mapping[str, Weights]], world: World, bucket_bytes: int
    ) -> int:
        """Fill the weights and the optimizer's state, and return their step. `state` takes Adam's step count.

        The step is that of an older checkpoint if this one turns out to be damaged.
        """

    def check(self, world: World) -> int:
        """Return the step that `load` would, without loading anything."""


@dataclass(frozen=True)
class InitialWeights:
    """Everything that the train engine loads at start-up."""

    model: StoredModel
    reference: StoredModel | None = None  # --ref_model
    resumed: SavedTraining | None = None
    adapters: WeightFiles | None = None  # --adapters
    ref_adapters: WeightFiles | None = None
    ref_lora: Lora | None = None  # the shape and scale of `ref_adapters`


def reference_source(name: str, model: ModelSource, commit: str | None = None) -> ModelSource:
    """Open --ref_model and check that it has the model's shape. No weights are fetched."""
    try:
        reference = ModelSource.open(name, commit)
    except UserError as error:
        raise UserError(str(error).replace("--model", "--ref_model")) from error
    spec = model.spec.as_stored  # --quant_method doesn't apply to the reference
    if bool(reference.spec.quantization) != bool(spec.quantization):
        raise UserError(
            f"Only one of --model and --ref_model {name} is an FP8 checkpoint. Give two FP8 checkpoints or two "
            "unquantised ones, or remove --ref_model."
        )
    if (reference.spec.tensors, reference.spec.experts) != (spec.tensors, spec.experts):
        difference = describe_difference(checkpoint_shapes(spec), checkpoint_shapes(reference.spec))
        raise UserError(
            f"--ref_model {name} has another shape than --model: {difference or 'its heads or its routing differ'}. "
            "Use a model of the same family and size, or remove the flag."
        )
    return reference


def read_constants(source: ModelSource, device: torch.device) -> dict[str, torch.Tensor]:
    """Return the `ModelSpec.constants` of a model whose weights are downloaded. Most models have none."""
    constants = WeightFiles.open(source.folder, source.spec).read_constants() if source.spec.constants else {}
    return {name: tensor.to(device) for name, tensor in constants.items()}
