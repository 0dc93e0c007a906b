"""The files that a run's weights start from, opened and checked but not yet read."""

from collections.abc import Mapping
from dataclasses import dataclass

from hybrid_grpo.errors import UserError
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.safetensors_io import WeightFiles

MASTER, MOMENTS = "master", ("exp_avg", "exp_avg_sq")  # the optimizer's kinds of state, each shaped like the weights


@dataclass(frozen=True)
class StoredModel:
    source: ModelSource
    files: WeightFiles

    @classmethod
    def open(cls, source: ModelSource) -> "StoredModel":
        source.fetch_weights()
        return cls(source, WeightFiles.open(source.folder, source.architecture))


@dataclass(frozen=True)
class SavedTraining:
    steps: int
    trained: WeightFiles  # the model's weights, or its adapters
    optimizer: Mapping[str, WeightFiles]  # by kind; the masters are `trained` itself where that is float32
    skipped: int = 0  # of the steps, those that Adam did not take


@dataclass(frozen=True)
class InitialWeights:
    model: StoredModel
    reference: StoredModel | None = None  # --ref_model
    resumed: SavedTraining | None = None


def reference_source(name: str, model: ModelSource, commit: str | None = None) -> ModelSource:
    """Fetches no weights."""
    try:
        reference = ModelSource.open(name, commit)
    except UserError as error:
        raise UserError(str(error).replace("--model", "--ref_model")) from error
    if reference.architecture != model.architecture:
        raise UserError(
            f"--ref_model {name} has another shape than --model: {reference.architecture.dims} against "
            f"{model.architecture.dims}. Use a model of the same family and size, or leave the flag out."
        )
    return reference
