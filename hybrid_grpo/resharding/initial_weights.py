"""The files that a run's weights start from, opened and checked but not yet read."""

from collections.abc import Mapping
from dataclasses import dataclass

from hybrid_grpo.errors import UserError
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.layout import describe_difference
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


@dataclass(frozen=True)
class SavedTraining:
    """The weights and the optimizer state of a checkpoint to resume from."""

    steps: int
    trained: WeightFiles  # the model's weights, or its adapters
    optimizer: Mapping[str, WeightFiles]  # by kind; the masters are `trained` itself where that is float32
    skipped: int = 0  # how many of the steps made no optimizer update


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
    if (reference.spec.tensors, reference.spec.experts) != (model.spec.tensors, model.spec.experts):
        difference = describe_difference(checkpoint_shapes(model.spec), checkpoint_shapes(reference.spec))
        raise UserError(
            f"--ref_model {name} has another shape than --model: {difference or 'its heads or its routing differ'}. "
            "Use a model of the same family and size, or remove the flag."
        )
    return reference
