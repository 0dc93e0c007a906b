"""`GRPOTrainer`, which runs a TRL script's own process as one rank of a training run."""

import json
import os
import sys
from collections.abc import Mapping, Sized
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import torch
from transformers import AutoModelForCausalLM, PreTrainedTokenizerBase
from transformers.trainer_callback import TrainerState
from transformers.trainer_utils import TrainOutput

from hybrid_grpo.algorithm.schedule import total_steps
from hybrid_grpo.checkpoint.folder import checkpoints_in
from hybrid_grpo.checkpoint.write import copy_metadata
from hybrid_grpo.compat import trl_objects
from hybrid_grpo.compat.trl_config import GRPOConfig, Translation, lora_flags
from hybrid_grpo.compat.trl_objects import ScriptRewards
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.launch import once_per_node, run_here
from hybrid_grpo.distributed.node import rank_variables, started_by_launcher
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError, collect_notices, notify
from hybrid_grpo.job import InMemory, Job, prepare
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.reporting.run_folder import LOG
from hybrid_grpo.reporting.summary import summary
from hybrid_grpo.resharding.peft_io import AdapterFolder
from hybrid_grpo.rewards.base import RewardContext

ACCELERATE_PLUGINS = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM")
TRL_DATA_FLAGS = {"prompt_column": "prompt", "use_chat_template": False}

# Methods that TRL's training loop calls and ours doesn't, so overriding them would do nothing.
TRL_HOOKS = (
    *("compute_loss", "_compute_loss", "training_step", "prediction_step", "_prepare_inputs", "log"),
    *("_generate", "_generate_and_score_completions", "_calculate_rewards", "_save_checkpoint"),
    *("create_optimizer", "create_scheduler", "get_train_dataloader", "_get_train_sampler"),
)
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Script:
    """The arguments that a script gave to GRPOTrainer."""

    model_name: str
    model_dtype: torch.dtype | None  # of a loaded model
    args: GRPOConfig
    reward_funcs: Any
    reward_processing_classes: Any
    train_dataset: Any
    eval_dataset: Any
    processing_class: Any
    peft_config: Any

    def translated(self, resume: Any, ranks: int) -> tuple[Settings, InMemory]:
        """Return the script's arguments as the settings and in-memory inputs of `hybrid-grpo train`."""
        asked = self._arguments(resume)
        rewards = ScriptRewards.of(self.reward_funcs, self.reward_processing_classes, asked.flags)
        settings = asked.settings(self._defaults(asked), model=self.model_name, **rewards.flags)
        self._check_data(asked, settings)
        if asked.once_an_epoch:
            epoch = settings.changed(num_train_epochs=1, max_steps=None).batch
            steps = total_steps(epoch, ranks, len(self.train_dataset))
            settings = settings.changed(**dict.fromkeys(asked.once_an_epoch, steps))
        if self.eval_dataset is not None and not asked.evaluates:
            notify("eval_dataset has no effect without eval_strategy or eval_on_start.")
        held = self.eval_dataset if asked.evaluates else None
        return settings, InMemory(self.train_dataset, held, self.processing_class, rewards.context)

    def _arguments(self, resume: Any) -> Translation:
        if not isinstance(self.args, GRPOConfig):
            raise UserError(f"args is a {type(self.args).__module__} object. Import GRPOConfig from hybrid_grpo.")
        asked = Translation(self.args.to_dict() | ({} if resume is None else {"resume_from_checkpoint": resume}))
        if self.peft_config is not None:
            for flag, value in lora_flags(self.peft_config, bool(asked.choice("disable_dropout"))).items():
                asked.set(flag, value, f"peft_config's {flag}")
        return asked

    def _defaults(self, asked: Translation) -> dict[str, Any]:
        """Return the defaults that depend on the script.

        As in TRL, bf16=False only turns mixed precision off, and bfloat16 weights stay bfloat16.
        """
        loaded = "bfloat16" if self.model_dtype == torch.bfloat16 else asked.choice("dtype")
        dtype = loaded or ("float32" if asked.choice("bf16") is False else None)
        return {"torch_dtype": dtype} | ({} if self.train_dataset is None else TRL_DATA_FLAGS)

    def _check_data(self, asked: Translation, settings: Settings) -> None:
        if self.train_dataset is None and (asked.once_an_epoch or not settings.data.dataset):
            raise UserError("train_dataset is required. Give a datasets.Dataset, or a list of dicts, with a prompt.")
        held = self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]
        if any(rows is not None and not isinstance(rows, Sized) for rows in (self.train_dataset, *held)):
            raise UserError("A streamed dataset is not supported: all rows are read first. Give list(dataset.take(N)).")
        evaluation = settings.evaluation
        has_rows = self.eval_dataset is not None or evaluation.val_dataset or evaluation.split_dataset_ratio
        if asked.evaluates and not has_rows:
            raise UserError("There are no rows to evaluate on. Give eval_dataset, or split_dataset_ratio.")
        if not isinstance(self.processing_class, PreTrainedTokenizerBase | None):
            raise UserError(f"processing_class is a {type(self.processing_class).__name__}. Give a tokenizer.")


class GRPOTrainer:
    """Runs a TRL script on the loop of `hybrid-grpo train`. docs/migrating.md has the differences."""

    _process_has_trained: ClassVar[bool] = False

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        *,
        peft_config: Any = None,
        **unsupported: Any,
    ) -> None:
        self._reject_unsupported(unsupported)
        is_named = isinstance(model, str | Path)
        self._name = str(model) if is_named else getattr(model, "name_or_path", "")
        self._model = None if is_named else model
        self._peft_config, self._rewards = peft_config, (reward_funcs, reward_processing_classes)
        self._job: Job | None = None
        self._checkpoint_to_load: Path | None = None  # a checkpoint that is newer than the model's object
        self._device = CPU
        self.args = args or GRPOConfig(f"{Path(self._name).name or 'model'}-GRPO")
        self.train_dataset, self.eval_dataset, self.processing_class = train_dataset, eval_dataset, processing_class
        self.state = TrainerState()
        with collect_notices():  # train() translates again, and shows the notices then
            settings, _ = self._script().translated(None, ranks=1)
        if not is_named:
            trl_objects.check_trainable(model, lora=settings.model.tuner_type == "lora")

    @property
    def model(self) -> Any:
        """The model, with the trained weights after train().

        A model given by name is loaded on the CPU at first use.
        """
        if self._model is None:
            self._model = self._load()
        if self._checkpoint_to_load:
            self._model, self._checkpoint_to_load = (
                trl_objects.with_trained_weights(self._model, self._checkpoint_to_load),
                None,
            )
        return self._model

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        """Train the model. `resume_from_checkpoint=True` resumes from the newest checkpoint in output_dir, if any."""
        if GRPOTrainer._process_has_trained:
            raise UserError(
                "This process has trained already, and Megatron-Core and vLLM can start only once in a process. "
                "Start a new process, and resume there with train(resume_from_checkpoint=True)."
            )
        if self._model is not None:
            trl_objects.move(self._model, CPU)
        try:
            run_here(lambda world: self._train(world, resume_from_checkpoint))
        finally:
            self._read_results()
        if self._model is not None:
            trl_objects.move(self.model, self._device)
        losses = [line["loss"] for line in self.state.log_history if "loss" in line]
        loss = fmean(losses) if losses else 0.0
        return TrainOutput(self.state.global_step, loss, {"train_loss": loss})

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Save the model, or its adapter, and the tokenizer. Only the first rank writes."""
        if self.is_world_process_zero():
            folder = Path(output_dir or self.args.output_dir).expanduser()
            self.model.save_pretrained(folder)
            self._tokenizer().save_pretrained(folder)

    def is_world_process_zero(self) -> bool:
        return not started_by_launcher() or int(rank_variables()["RANK"]) == 0

    def _reject_unsupported(self, unsupported: Mapping[str, Any]) -> None:
        for name, value in unsupported.items():
            if value not in (None, [], (None, None)):
                fix = "Call it processing_class" if name == "tokenizer" else "Leave it out"
                raise UserError(f"GRPOTrainer has no argument {name}, or doesn't support it. {fix}.")
        if hooks := [name for name in TRL_HOOKS if hasattr(self, name)]:
            raise UserError(
                f"{type(self).__name__}.{hooks[0]} would never be called: the loop is not TRL's. Remove it."
            )

    def _script(self) -> Script:
        """Return the current arguments. A script may change them until it calls train()."""
        model = self._name or trl_objects.COPY, getattr(self._model, "dtype", None)
        data = self.train_dataset, self.eval_dataset, self.processing_class
        return Script(*model, self.args, *self._rewards, *data, self._peft_config)

    def _load(self) -> Any:
        """Load the model. After full fine-tuning it comes straight from the checkpoint, without the base weights."""
        source = ModelSource.open(self._name, self._job.source.commit if self._job else None)
        name = source.portable_name
        if self._checkpoint_to_load and not AdapterFolder.at(self._checkpoint_to_load):
            name, self._checkpoint_to_load = str(self._checkpoint_to_load), None
        dtype = self._job.settings.model.torch_dtype if self._job else "auto"
        return AutoModelForCausalLM.from_pretrained(name, revision=source.commit, dtype=dtype, trust_remote_code=False)

    def _tokenizer(self) -> Any:
        if self.processing_class is None:
            if not self._name:
                raise UserError("The model has no name to find its tokenizer by. Give processing_class=.")
            with collect_notices():
                trusted = Translation(self.args.to_dict()).flags.get("trust_remote_code") is True
            source = self._job.source if self._job else ModelSource.open(self._name)
            self.processing_class = source.load_tokenizer(trusted)
        return self.processing_class

    def _train(self, world: World, resume: Any) -> None:
        with world.sync_errors(), collect_notices() as notices:
            settings, given = self._script().translated(resume, world.size)
            name = self._name
            if world.is_main and self._model is not None:  # as under DDP, the first rank's weights count
                trl_objects.check_trainable(self._model, lora=settings.model.tuner_type == "lora")
                name = trl_objects.on_disk(self._model, self._tokenizer(), settings)
            _notify_about_accelerate()
        settings = settings.changed(model=world.gather(name)[0])
        with TemporaryDirectory(prefix="hybrid-grpo-") as scratch:
            job = _prepare_job(world, settings, given)
            if world.is_main:
                print(f"{job.summary}\n{summary([], notices)}".rstrip(), file=sys.stderr)
                if given.tokenizer is not None:
                    job = _with_script_tokenizer(job, Path(scratch))
            self._job, self._device, self.processing_class = job, world.device, job.tokenizer
            GRPOTrainer._process_has_trained = True

            from hybrid_grpo.trainer import train  # imports Megatron

            train(world, job)

    def _read_results(self) -> None:
        """Update `state` and find the newest checkpoint.

        This also runs after an error, so `model` is the last saved.
        """
        if self._job is None:
            return
        folder, start = self._job.folder.path, self._job.start
        saved = {step: path for step, path in checkpoints_in(folder).items() if path not in start.damaged}
        saved |= {start.step: start.checkpoint.path} if start.checkpoint else {}
        step = max(saved, default=0)
        lines = (folder / LOG).read_text(encoding="ascii").split("\n")[:-1] if (folder / LOG).exists() else []
        self._checkpoint_to_load = saved.get(step)
        self.state = TrainerState(global_step=step, max_steps=self._job.steps, log_history=[*map(json.loads, lines)])


def _notify_about_accelerate() -> None:
    used = [name for name in ACCELERATE_PLUGINS if os.environ.get(name, "").lower() == "true"]
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        used.append("mixed_precision")
    for name in used:
        notify(f"accelerate's {name} has no effect: it only starts the ranks, and GRPOConfig decides.")


def _prepare_job(world: World, settings: Settings, given: InMemory) -> Job:
    """Prepare the job on each node's first rank. Every rank keeps its own reward functions and tokenizer."""
    job = once_per_node(
        world, lambda: replace(prepare(settings, world.size, world.local_size, given), rewards=RewardContext())
    )
    rewards = replace(given.rewards, hub_commits=job.record.hub_commits)
    return replace(job, rewards=rewards, tokenizer=job.tokenizer if given.tokenizer is None else given.tokenizer)


def _with_script_tokenizer(job: Job, folder: Path) -> Job:
    """Return a job whose checkpoints get the script's tokenizer, which may differ from the model's files."""
    copy_metadata(job.source.folder, folder)
    job.tokenizer.save_pretrained(folder)
    return replace(job, source=replace(job.source, folder=folder))
