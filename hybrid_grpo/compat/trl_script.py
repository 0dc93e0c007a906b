"""The arguments that a script gives to `GRPOTrainer`, as the settings and inputs of a run."""

from collections.abc import Mapping, Sized
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from hybrid_grpo.checkpoint.write import copy_metadata
from hybrid_grpo.compat.trl_config import GRPOConfig
from hybrid_grpo.compat.trl_objects import ScriptRewards
from hybrid_grpo.compat.trl_translation import DEFAULTS, Translation, lora_flags
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.launch import once_per_node
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import UserError, notify
from hybrid_grpo.job import InMemory, Job, prepare
from hybrid_grpo.plugins.environments import Environments
from hybrid_grpo.rewards.base import RewardContext

TRL_DATA_FLAGS = {"prompt_column": "prompt", "use_chat_template": False}
EMPTY_PROMPTS = [{"prompt": [{"role": "user", "content": ""}]}] * 1024  # for an environment that writes its own
NO_TRAIN_DATASET = "train_dataset is required. Give a datasets.Dataset, or a list of dicts, with a prompt."


@dataclass(frozen=True)
class Script:
    """The arguments that a script gave to GRPOTrainer."""

    model_name: str
    model_dtype: torch.dtype | None  # of a loaded model
    adapter_config: Any  # of a PeftModel
    args: Any
    reward_funcs: Any
    reward_processing_classes: Any
    train_dataset: Any
    eval_dataset: Any
    processing_class: Any
    peft_config: Any
    environments: Environments | None

    def translated(self, resume: Any) -> tuple[Settings, InMemory]:
        """Return the script's arguments as the settings and in-memory inputs of `hybrid-grpo train`."""
        asked = self._arguments(resume)
        rewards = ScriptRewards.of(self.reward_funcs, self.reward_processing_classes, asked.flags)
        rows = self._training_rows(asked)
        settings = asked.settings(self._defaults(asked), model=self.model_name, **rewards.flags)
        self._check_data(asked, settings, rows)
        if self.eval_dataset is not None and not asked.evaluates:
            notify("eval_dataset has no effect on train() without eval_strategy or eval_on_start.")
        held = self.eval_dataset if asked.evaluates else None
        context = replace(rewards.context, environments=self.environments)
        return settings, InMemory(rows, held, self.processing_class, context)

    def _arguments(self, resume: Any) -> Translation:
        asked = Translation(arguments_of(self.args) | ({} if resume is None else {"resume_from_checkpoint": resume}))
        no_dropout = bool(asked.choice("disable_dropout"))
        if self.adapter_config is not None:
            if self.peft_config is not None or asked.flags.get("adapters"):
                raise UserError(
                    "The model is a PeftModel, so its own adapter is trained. Leave out peft_config and adapters. "
                    "To train a new adapter on top, give model.merge_and_unload()."
                )
            asked.set("tuner_type", "lora", "the model's adapter")
            asked.set("lora_dropout", 0.0 if no_dropout else self.adapter_config.lora_dropout, "the adapter's dropout")
        elif self.peft_config is not None:
            for flag, value in lora_flags(self.peft_config, no_dropout).items():
                asked.set(flag, value, f"peft_config's {flag}")
        if self.environments:
            asked.set("environment", self.environments.name, "tools or environment_factory")
        return asked

    def _defaults(self, asked: Translation) -> dict[str, Any]:
        """Return the defaults that depend on the script.

        As in TRL, bf16=False only turns mixed precision off, and bfloat16 weights stay bfloat16.
        """
        loaded = "bfloat16" if self.model_dtype == torch.bfloat16 else asked.choice("dtype")
        defaults = {"torch_dtype": loaded or ("float32" if asked.choice("bf16") is False else None)}
        if self.environments and "max_episode_length" not in asked.flags:
            defaults["completion_length_limit_scope"] = "total"  # TRL's max_completion_length covers all turns
        reads_files = self.train_dataset is None and asked.flags.get("dataset")
        return defaults | ({} if reads_files else TRL_DATA_FLAGS)

    def _training_rows(self, asked: Translation) -> Any:
        """Return train_dataset. As in TRL, a single environment needs none."""
        has_one_environment = self.environments and self.environments.factories and not self.environments.is_routed
        if self.train_dataset is not None or asked.flags.get("dataset") or not has_one_environment:
            return self.train_dataset
        if not asked.flags.get("max_steps"):
            raise UserError("Without a train_dataset there are no epochs. Give max_steps in GRPOConfig.")
        return EMPTY_PROMPTS

    def _check_data(self, asked: Translation, settings: Settings, rows: Any) -> None:
        if rows is None and not settings.data.dataset and self.eval_dataset is None:
            raise UserError(NO_TRAIN_DATASET)
        held = self.eval_dataset.values() if isinstance(self.eval_dataset, Mapping) else [self.eval_dataset]
        if any(each is not None and not isinstance(each, Sized) for each in (rows, *held)):
            raise UserError("A streamed dataset is not supported: all rows are read first. Give list(dataset.take(N)).")
        evaluation = settings.evaluation
        has_rows = self.eval_dataset is not None or evaluation.val_dataset or evaluation.split_dataset_ratio
        if asked.evaluates and not has_rows:
            raise UserError("There are no rows to evaluate on. Give eval_dataset, or split_dataset_ratio.")
        if self.args.load_best_model_at_end and not asked.evaluates:
            raise UserError("load_best_model_at_end needs evaluations. Give eval_strategy and eval_dataset.")
        if not isinstance(self.processing_class, PreTrainedTokenizerBase | None):
            raise UserError(f"processing_class is a {type(self.processing_class).__name__}. Give a tokenizer.")


def arguments_of(config: Any) -> dict[str, Any]:
    """Return the arguments that a script gave to our GRPOConfig or to TRL's, without a subclass's own fields."""
    if isinstance(config, GRPOConfig):
        return config.to_dict()
    trl_classes = [cls for cls in type(config).__mro__ if cls.__module__.startswith("trl.")]
    if not any(cls.__name__ == "GRPOConfig" for cls in trl_classes):
        raise UserError(f"args is a {type(config).__name__}. Give a GRPOConfig, from hybrid_grpo or from trl.")
    given = {}
    for field in (field for field in fields(trl_classes[0]) if field.init):  # TRL doesn't record which were given
        value = getattr(config, field.name)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        is_given = value != default and not _is_derived(config, field.name, value)
        if is_given or field.name in (*DEFAULTS, "max_completion_length"):  # TRL's releases differ in these defaults
            given[field.name] = value
    return given


def _is_derived(config: Any, name: str, value: Any) -> bool:
    """Return whether TRL's __post_init__ computes this value when the argument is left out."""
    match name:
        case "generation_batch_size" | "disable_tqdm" | "local_rank":
            return True  # TRL sets both generation_batch_size and steps_per_generation from whichever was given
        case "steps_per_generation":
            return bool(value == config.gradient_accumulation_steps)
        case "gradient_checkpointing" | "activation_checkpointing":
            return value is True  # so the planner decides
        case "accelerator_config":
            return bool(value == type(value)())
        case "debug" | "fsdp" | "fsdp_config" | "dataloader_pin_memory" | "pad_to_multiple_of":
            return not value
    return False


def starting_from(settings: Settings, model: str, adapter: str | None) -> Settings:
    """Return the settings with these files. As in TRL, a PeftModel's starting adapter is also the KL reference."""
    if adapter is None:
        return settings.changed(model=model)
    needs_reference = settings.loss.beta and not (settings.model.ref_model or settings.model.ref_adapters)
    return settings.changed(model=model, adapters=adapter, **({"ref_adapters": adapter} if needs_reference else {}))


def prepare_job(world: World, settings: Settings, given: InMemory) -> Job:
    """Prepare the job on each node's first rank. Every rank keeps its own reward functions and tokenizer."""
    job = once_per_node(
        world, lambda: replace(prepare(settings, world.size, world.local_size, given), rewards=RewardContext())
    )
    rewards = replace(given.rewards, hub_commits=job.record.hub_commits)
    return replace(job, rewards=rewards, tokenizer=job.tokenizer if given.tokenizer is None else given.tokenizer)


def with_script_tokenizer(job: Job, folder: Path) -> Job:
    """Return a job whose checkpoints get the script's tokenizer, which may differ from the model's files."""
    copy_metadata(job.source.folder, folder)
    job.tokenizer.save_pretrained(folder)
    return replace(job, source=replace(job.source, folder=folder))
