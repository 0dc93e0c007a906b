"""From all that a script gave `GRPOTrainer` to the settings and the objects that a job is prepared from."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from hybrid_grpo.algorithm.batching import total_steps
from hybrid_grpo.compat.config import GRPOConfig
from hybrid_grpo.compat.lora import lora_flags
from hybrid_grpo.compat.rewards import ScriptRewards
from hybrid_grpo.compat.translation import Translation
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.job import InMemory
from hybrid_grpo.runtime.errors import UserError

AS_TRL_READS_ROWS = {"prompt_column": "prompt", "use_chat_template": False}


@dataclass(frozen=True)
class Script:
    model_name: str
    model_dtype: torch.dtype | None  # of a loaded model
    args: GRPOConfig
    reward_funcs: Any
    reward_processing_classes: Any
    train_dataset: Any
    eval_dataset: Any
    processing_class: Any
    peft_config: Any

    def translated(self, resume: Any, ranks: int) -> tuple[Settings, InMemory, list[str]]:
        """Returns notices too."""
        asked = self._arguments(resume)
        rewards = ScriptRewards.of(self.reward_funcs, self.reward_processing_classes, asked.flags)
        settings = asked.settings(self._defaults(asked), model=self.model_name, **rewards.flags)
        self._check_data(asked, settings)
        if asked.once_an_epoch:
            epoch = settings.changed(num_train_epochs=1, max_steps=None).batch
            steps = total_steps(epoch, ranks, len(self.train_dataset))
            settings = settings.changed(**dict.fromkeys(asked.once_an_epoch, steps))
        if self.eval_dataset is not None and not asked.evaluates:
            asked.notices.append("eval_dataset has no effect without eval_strategy or eval_on_start.")
        held = self.eval_dataset if asked.evaluates else None
        return settings, InMemory(self.train_dataset, held, self.processing_class, rewards.context), asked.notices

    def _arguments(self, resume: Any) -> Translation:
        if not isinstance(self.args, GRPOConfig):
            raise UserError(f"args is a {type(self.args).__module__} object. Import GRPOConfig from hybrid_grpo.")
        asked = Translation(self.args.to_dict() | ({} if resume is None else {"resume_from_checkpoint": resume}))
        if self.peft_config is not None:
            for flag, value in lora_flags(self.peft_config, bool(asked.choice("disable_dropout"))).items():
                asked.set(flag, value, f"peft_config's {flag}")
        return asked

    def _defaults(self, asked: Translation) -> dict[str, Any]:
        """As in TRL, bf16=False only turns mixed precision off, and weights in bfloat16 stay so."""
        loaded = "bfloat16" if self.model_dtype == torch.bfloat16 else asked.choice("dtype")
        dtype = loaded or ("float32" if asked.choice("bf16") is False else None)
        return {"torch_dtype": dtype} | ({} if self.train_dataset is None else AS_TRL_READS_ROWS)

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
