"""Keeps track of where a script's current weights are: in the model's source, in its object, or in a checkpoint."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, FineGrainedFP8Config

from hybrid_grpo.compat import trl_models
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.job import Job
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.peft_io import AdapterFolder

type Files = tuple[str, str | None]  # a model's hub id or folder, and its adapter's folder


class ScriptWeights:
    """The model that a script gave by name or as an object. A named model is loaded only if the script asks for it."""

    def __init__(self, model: Any) -> None:
        is_named = isinstance(model, str | Path)
        self.name = str(model) if is_named else getattr(model, "name_or_path", "")
        self.loaded: Any = None
        self.adapter_config: Any = None  # of a PeftModel that the training starts from
        self.checkpoint: Path | None = None  # the one that holds the trained model
        self._job: Job | None = None
        self._is_stale = False  # whether `loaded` has yet to take the checkpoint's weights
        self.replace(None if is_named else model)

    def replace(self, model: Any) -> None:
        """Use this object from now on, as it is."""
        self.loaded, self._is_stale = model, False
        if self._job is None:
            self.adapter_config = model.active_peft_config if trl_models.has_adapter(model) else None

    def set_trained(self, job: Job, checkpoint: Path | None) -> None:
        self._job, self.checkpoint, self._is_stale = job, checkpoint, True

    def model(self) -> Any:
        """Return the model's object, with the current weights."""
        if self.loaded is None:
            self.loaded = self._load()
        if self._is_stale and self.checkpoint:
            self.loaded, self._is_stale = trl_models.with_trained_weights(self.loaded, self.checkpoint), False
        return self.loaded

    def files(self, tokenizer: Any, settings: Settings, copies: ExitStack) -> Files:
        """Return files with the current weights. If there are none, save copies, which last until `copies` closes."""
        if self.loaded is not None and not (self.checkpoint and trl_models.holds(self.model(), self.checkpoint)):
            model, adapter = copies.enter_context(trl_models.on_disk_briefly(self.model(), tokenizer, settings))
            return model, adapter or (None if self.checkpoint else settings.model.adapters)
        if not (self._job and self.checkpoint):
            return self.name, settings.model.adapters
        if AdapterFolder.at(self.checkpoint):
            return self._job.source.name, str(self.checkpoint)
        return str(self.checkpoint), None

    def _load(self) -> Any:
        """Load the model. After full fine-tuning it comes straight from the checkpoint, without the base weights."""
        source = ModelSource.open(self.name, self._job.source.commit if self._job else None)
        name = source.portable_name
        if self.checkpoint and not AdapterFolder.at(self.checkpoint):
            name, self._is_stale = str(self.checkpoint), False
        dtype = self._job.settings.model.torch_dtype if self._job else "auto"
        auto = AutoModelForImageTextToText if source.spec.is_multimodal else AutoModelForCausalLM
        widened = {"quantization_config": FineGrainedFP8Config(dequantize=True)} if source.spec.quantization else {}
        return auto.from_pretrained(name, revision=source.commit, dtype=dtype, trust_remote_code=False, **widened)
