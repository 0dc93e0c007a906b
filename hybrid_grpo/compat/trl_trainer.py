"""`GRPOTrainer`, which runs a TRL script's own process as one rank of a training run."""

import json
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from huggingface_hub import CommitInfo
from transformers.trainer_callback import TrainerControl, TrainerState
from transformers.trainer_utils import TrainOutput, speed_metrics

from hybrid_grpo.checkpoint.folder import Manifest, checkpoint_path
from hybrid_grpo.checkpoint.write import copy_metadata
from hybrid_grpo.compat import trl_callbacks, trl_evaluation, trl_models
from hybrid_grpo.compat.trl_accelerator import Accelerator, notify_about_accelerate
from hybrid_grpo.compat.trl_callbacks import BestModel, CallbackFailed, ScriptCallbacks, as_logs, is_evaluation
from hybrid_grpo.compat.trl_config import GRPOConfig
from hybrid_grpo.compat.trl_script import (
    NO_TRAIN_DATASET,
    Script,
    arguments_of,
    prepare_job,
    starting_from,
    with_script_tokenizer,
)
from hybrid_grpo.compat.trl_weights import Files, ScriptWeights
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.launch import run_here
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError, collect_notices, notify, printable, show
from hybrid_grpo.files import write_atomically
from hybrid_grpo.hub import CARD, HubRepo, copy_model, model_card
from hybrid_grpo.job import Job
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.plugins.environments import Environments
from hybrid_grpo.reporting.summary import summary

# Methods that TRL's training loop calls and ours doesn't, so overriding them would do nothing.
TRL_HOOKS = (
    *("compute_loss", "_compute_loss", "training_step", "prediction_step", "_prepare_inputs", "log"),
    *("_generate", "_generate_and_score_completions", "_calculate_rewards", "_save_checkpoint"),
    *("create_optimizer", "create_scheduler", "get_train_dataloader", "_get_train_sampler"),
)
INSTEAD_OF_ARGUMENTS = {
    "tokenizer": "Call it processing_class",
    "quantization_config": "Give GRPOConfig(quant_method='fp8') or an FP8 checkpoint's name",
    "optimizers": "Megatron-Core's AdamW trains, so set its values in GRPOConfig",
    "rollout_func": "Use tools, environment_factory, or a multi_turn_scheduler",
}


class GRPOTrainer:
    """Runs a TRL script on the loop of `hybrid-grpo train`. docs/trl.md has the differences."""

    _process_has_trained: ClassVar[bool] = False

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Sequence[Any] | None = None,
        *,
        peft_config: Any = None,
        tools: Any = None,
        environment_factory: Any = None,
        **unsupported: Any,
    ) -> None:
        self._reject_unsupported(unsupported)
        self._weights = ScriptWeights(model)
        self._peft_config, self._rewards = peft_config, (reward_funcs, reward_processing_classes)
        self._environments = Environments.of(tools, environment_factory)
        self._job: Job | None = None
        self._callbacks: ScriptCallbacks | None = None  # while train() runs
        self._trained_with: tuple[dict[str, Any], Any] = {}, None  # the arguments, and eval_dataset
        self._repo: HubRepo | None = None
        self.args = args or GRPOConfig(f"{Path(self._weights.name).name or 'model'}-GRPO")
        self.train_dataset, self.eval_dataset, self.processing_class = train_dataset, eval_dataset, processing_class
        self.tools, self.environment_factory = tools, environment_factory
        self.hub_model_id: str | None = None
        self.accelerator = Accelerator()
        self.state = TrainerState(
            is_world_process_zero=self.is_world_process_zero(), is_local_process_zero=self.is_local_process_zero()
        )
        self.callback_handler = trl_callbacks.callback_handler(callbacks or ())
        self.callback_handler.model = _ModelForCallbacks(self)
        if self._weights.adapter_config is not None:
            trl_models.check_trainable(model, lora=True)
        settings = self._settings()
        BestModel.of(self.args)
        if self._weights.loaded is not None:
            trl_models.check_trainable(model, lora=settings.model.tuner_type == "lora")
        self._call("on_init_end")

    @property
    def model(self) -> Any:
        """The model, with the trained weights after train().

        A model given by name is loaded on the CPU at first use.
        """
        if self._callbacks and self._callbacks.is_calling:
            raise UserError(
                "A callback can't use the model during the training, because Megatron-Core holds its weights. "
                "Set control.should_save, and read the checkpoint or call save_model() in on_save."
            )
        return self._weights.model()

    @model.setter
    def model(self, model: Any) -> None:
        self._weights.replace(model)

    def train(self, resume_from_checkpoint: str | Path | bool | None = None) -> TrainOutput:
        """Train the model. `resume_from_checkpoint=True` resumes from the newest checkpoint in output_dir, if any."""
        if GRPOTrainer._process_has_trained:
            raise UserError(
                "This process has trained already, and Megatron-Core and vLLM can start only once in a process. "
                "Start a new process, and resume there with train(resume_from_checkpoint=True)."
            )
        started, callbacks = time.time(), ScriptCallbacks(self.callback_handler, self.args, self.state)
        if self._weights.loaded is not None:
            trl_models.move(self._weights.loaded, "cpu")
        try:
            self._callbacks = callbacks
            run_here(lambda world: self._train(world, resume_from_checkpoint, callbacks))
        except CallbackFailed as failure:  # the run has saved, and the script may expect its callback's own exception
            raise (failure.__cause__ or failure) from None
        finally:
            self._callbacks = None
            self._read_results(callbacks)
        metrics = self._train_metrics(started, callbacks.start.step)
        if self._weights.loaded is not None:
            trl_models.move(self.model, self.accelerator.device)
        if self._repo and self._weights.checkpoint:
            try:
                self._repo.upload(self._weights.checkpoint, self._card(), revision=self.args.hub_revision)
            except UserError as error:  # the script has yet to call save_model()
                show(f"Warning: {error}")
        if callbacks.has_begun:
            self._call("on_train_end")
        return TrainOutput(self.state.global_step, metrics["train_loss"], metrics)

    def evaluate(
        self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """Return the model's rewards on `eval_dataset`, by default the trainer's. All ranks call this together.

        If train() has evaluated these weights on these rows, that result is returned.
        """
        if self._callbacks:
            raise UserError("evaluate() can't run inside train(). In a callback, set control.should_evaluate = True.")
        if isinstance(eval_dataset, str):
            if not (isinstance(self.eval_dataset, Mapping) and eval_dataset in self.eval_dataset):
                raise UserError(f"The trainer's eval_dataset is no dict with the key {eval_dataset!r}. Give the rows.")
            eval_dataset = self.eval_dataset[eval_dataset]
        metrics: dict[str, float] = {}
        device = None if self._weights.loaded is None else self._weights.loaded.device
        if device:
            trl_models.move(self._weights.loaded, "cpu")
        try:
            run_here(lambda world: metrics.update(self._evaluate(world, eval_dataset)))
        finally:
            if device:
                trl_models.move(self._weights.loaded, device)
        metrics["eval_runtime"] = metrics["eval_time"]
        metrics = {metric_key_prefix + name.removeprefix("eval"): value for name, value in metrics.items()}
        self._call("on_evaluate", metrics=metrics)
        return metrics

    def save_model(self, output_dir: str | Path | None = None) -> None:
        """Save the model, or its adapter, and the tokenizer. Only the first rank writes."""
        if not self.is_world_process_zero():
            return
        folder, checkpoint = (
            self._folder(output_dir),
            self._weights.checkpoint if self._weights.loaded is None else None,
        )
        if self._callbacks and self._job:
            checkpoint = checkpoint_path(self._job.folder.path, self.state.global_step)
        if checkpoint and checkpoint.is_dir():  # copying needs no memory, however large the model is
            copy_model(checkpoint, folder)
        else:
            if self._weights.checkpoint:  # for a vision-language model's processor, which the object doesn't have
                copy_metadata(self._weights.checkpoint, folder)
            self.model.save_pretrained(folder)
        self._tokenizer().save_pretrained(folder)

    def log_metrics(self, split: str, metrics: Mapping[str, Any]) -> None:
        """Print the metrics on the first rank."""
        if self.is_world_process_zero():
            width = max(map(len, metrics), default=0)
            shown = {name: f"{value:.6g}" if isinstance(value, float) else value for name, value in metrics.items()}
            lines = [f"{split} metrics", *(f"  {name:<{width}}  {shown[name]}" for name in sorted(shown))]
            print(printable("\n".join(lines)))

    def save_metrics(self, split: str, metrics: Mapping[str, Any], combined: bool = True) -> None:
        """Write the metrics to <split>_results.json, and with `combined` add them to all_results.json."""
        if self.is_world_process_zero():
            own, everything = self._folder() / f"{split}_results.json", self._folder() / "all_results.json"
            write_atomically(own, json.dumps(metrics, indent=2, sort_keys=True, default=float) + "\n")
            if combined:
                earlier = json.loads(everything.read_bytes()) if everything.exists() else {}
                write_atomically(everything, json.dumps(earlier | json.loads(own.read_bytes()), indent=2) + "\n")

    def save_state(self) -> None:
        """Write `state` to trainer_state.json. A resume doesn't need that file."""
        if self.is_world_process_zero():
            self.state.save_to_json(self._folder() / "trainer_state.json")

    def create_model_card(
        self, model_name: str | None = None, dataset_name: str | None = None, tags: str | Sequence[str] | None = None
    ) -> None:
        """Write a README.md for the hub to output_dir."""
        if self.is_world_process_zero():
            (self._folder() / CARD).write_text(self._card(model_name, dataset_name, tags), encoding="utf-8")

    def push_to_hub(
        self,
        commit_message: str | None = None,
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Save the model and its card to output_dir, and upload them. `card` goes to `create_model_card`."""
        self._call("on_push_begin")
        self.save_model()
        if not self.is_world_process_zero():
            return None
        if token or not self._repo:
            self._create_repo(self._settings(), token, private)
        self.create_model_card(**card)
        assert self._repo
        text = (self._folder() / CARD).read_text(encoding="utf-8")
        arguments = self._folder(), text, commit_message, revision or self.args.hub_revision
        upload = self._repo.upload
        return upload(*arguments) if blocking else self._repo.api.run_as_future(upload, *arguments)

    def add_callback(self, callback: Any) -> None:
        trl_callbacks.add_callback(self.callback_handler, callback)

    def pop_callback(self, callback: Any) -> Any:
        return self.callback_handler.pop_callback(callback)

    def remove_callback(self, callback: Any) -> None:
        self.callback_handler.remove_callback(callback)

    def is_world_process_zero(self) -> bool:
        return self.accelerator.is_main_process

    def is_local_process_zero(self) -> bool:
        return self.accelerator.is_local_main_process

    def end(self) -> None:
        self.accelerator.end_training()

    def _reject_unsupported(self, unsupported: Mapping[str, Any]) -> None:
        for name, value in unsupported.items():
            if value not in (None, [], (None, None)):
                fix = INSTEAD_OF_ARGUMENTS.get(name, "Leave it out")
                raise UserError(f"GRPOTrainer has no argument {name}, or doesn't support it. {fix}.")
        if hooks := [name for name in TRL_HOOKS if hasattr(self, name)]:
            raise UserError(
                f"{type(self).__name__}.{hooks[0]} would never be called: the loop is not TRL's. Remove it."
            )

    def _script(self) -> Script:
        """Return the current arguments. A script may change them until it calls train()."""
        model = (
            self._weights.name or trl_models.COPY,
            getattr(self._weights.loaded, "dtype", None),
            self._weights.adapter_config,
        )
        data = self.train_dataset, self.eval_dataset, self.processing_class
        return Script(*model, self.args, *self._rewards, *data, self._peft_config, self._environments)

    def _settings(self) -> Settings:
        with collect_notices():  # train() translates again, and shows the notices then
            return self._script().translated(None)[0]

    def _folder(self, path: str | Path | None = None) -> Path:
        """Create and return a folder, by default output_dir."""
        folder = Path(path or self.args.output_dir).expanduser()
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _call(self, event: str, **arguments: Any) -> None:
        """Call the callbacks outside the training, where they can ask for nothing."""
        self.callback_handler.processing_class = self.processing_class
        getattr(self.callback_handler, event)(self.args, self.state, TrainerControl(), **arguments)

    def _tokenizer(self) -> Any:
        if self.processing_class is None:
            if not self._weights.name:
                raise UserError("The model has no name to find its tokenizer by. Give processing_class=.")
            source = self._job.source if self._job else ModelSource.open(self._weights.name)
            self.processing_class = source.load_tokenizer(self._settings().rewards.trust_remote_code)
        return self.processing_class

    def _card(
        self, name: str | None = None, dataset: str | None = None, tags: str | Sequence[str] | None = None
    ) -> str:
        name = name or Path(self.hub_model_id or self.args.hub_model_id or self._folder().resolve()).name
        return model_card(
            name, self._job.settings if self._job else None, dataset, [tags] if isinstance(tags, str) else tags or ()
        )

    def _create_repo(self, settings: Settings, token: str | None = None, private: bool | None = None) -> None:
        output = settings.output if private is None else settings.output.changed(hub_private_repo=private)
        self._repo = HubRepo.create(output, token or self.args.hub_token)
        self.hub_model_id = self._repo.id

    def _train(self, world: World, resume: Any, callbacks: ScriptCallbacks) -> None:
        with world.sync_errors(), collect_notices() as notices:
            settings, given = self._script().translated(resume)
            if given.train is None and not settings.data.dataset:
                raise UserError(NO_TRAIN_DATASET)
            if world.is_main and settings.output.push_to_hub:  # now, so that a wrong token or name costs no training
                self._create_repo(settings)
            files: Files = self._weights.name, None
            if world.is_main and self._weights.loaded is not None:  # as under DDP, the first rank's weights count
                trl_models.check_trainable(self._weights.loaded, lora=settings.model.tuner_type == "lora")
                files = trl_models.on_disk(self._weights.loaded, self._tokenizer(), settings)
            notify_about_accelerate()
            trl_callbacks.notify_about_uncalled_events(self.callback_handler)
        files, self.hub_model_id = world.gather((files, self.hub_model_id))[0]
        with TemporaryDirectory(prefix="hybrid-grpo-") as scratch:
            job = prepare_job(world, starting_from(settings, *files), given)
            if world.is_main:
                show(f"{job.summary}\n{summary([], notices)}".rstrip())
                if given.tokenizer is not None:
                    job = with_script_tokenizer(job, Path(scratch))
            callbacks.restore(job, world)
            self._job, self._trained_with = job, (deepcopy(arguments_of(self.args)), self.eval_dataset)
            self.processing_class = self.callback_handler.processing_class = job.tokenizer
            GRPOTrainer._process_has_trained = True

            from hybrid_grpo.trainer import run_job  # imports Megatron

            run_job(world, job, callbacks)

    def _read_results(self, callbacks: ScriptCallbacks) -> None:
        """Find the checkpoint that holds the trained model. This also runs after an error, and finds the last saved."""
        if self._job is None:
            return
        checkpoint = callbacks.finish()
        if self.args.load_best_model_at_end and self.state.best_model_checkpoint:
            checkpoint = Path(self.state.best_model_checkpoint)
        elif self.args.load_best_model_at_end and self.is_world_process_zero():
            notify("load_best_model_at_end found no checkpoint of the best evaluation, so the model is the last saved.")
        self._weights.set_trained(self._job, checkpoint)

    def _train_metrics(self, started: float, first_step: int) -> dict[str, float]:
        """Return the metrics of train()'s result. The rates leave out the steps before a resume."""
        assert self._job
        steps = self.state.global_step - first_step
        losses = [line["loss"] for line in self.state.log_history if line.get("loss") is not None]
        speed = speed_metrics("train", started, steps * self._job.settings.batch.global_batch_size, steps)
        return speed | {"train_loss": fmean(losses) if losses else 0.0, "epoch": self.state.epoch}

    def _evaluate(self, world: World, rows: Any) -> dict[str, float]:
        """Return the metrics under their names in logging.jsonl."""
        is_own = rows is None or rows is self.eval_dataset
        with ExitStack() as copies:
            with world.sync_errors(), collect_notices():
                script = self._script() if is_own else replace(self._script(), eval_dataset=rows)
                settings, given = trl_evaluation.on_eval_rows(*script.translated(None), script.eval_dataset, is_own)
                files = self._weights.files(self._tokenizer(), settings, copies) if world.is_main else None
                earlier = self._evaluation_of(files) if is_own and files else None
            files, earlier = world.gather((files, earlier))[0]
            if earlier:
                return as_logs(earlier)
            assert files
            started = time.perf_counter()
            if self._job:
                settings = settings.changed(max_steps=self._job.steps)  # for a reward's trainer_state
            metrics = trl_evaluation.evaluate(world, settings, given, *files) | {"time": time.perf_counter() - started}
        return {f"eval_{name}": value for name, value in metrics.items()}

    def _evaluation_of(self, files: Files) -> dict[str, Any] | None:
        """Return train()'s evaluation of these files, unless the script has changed its arguments or rows since."""
        arguments, rows = self._trained_with
        if not (self._weights.checkpoint and str(self._weights.checkpoint) in files):
            return None
        if rows is not self.eval_dataset or arguments != arguments_of(self.args):
            return None
        step = Manifest.read(self._weights.checkpoint).step
        return next((line for line in self.state.log_history if line["step"] == step and is_evaluation(line)), None)


class _ModelForCallbacks:
    """The `model` that callbacks get. It stands for `trainer.model`, which is loaded only if a callback uses it."""

    def __init__(self, trainer: GRPOTrainer) -> None:
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer.model, name)

    def __call__(self, *inputs: Any, **named_inputs: Any) -> Any:
        return self._trainer.model(*inputs, **named_inputs)
