"""Translates TRL's and PEFT's arguments to the settings of `hybrid-grpo train`."""

from collections.abc import Mapping
from dataclasses import fields
from math import sqrt
from typing import Any

from hybrid_grpo.config.flags import flags_of, validated
from hybrid_grpo.config.peers import translation
from hybrid_grpo.config.peers.table import parsed
from hybrid_grpo.config.peers.trl import MODE, NO_LIMIT, TRL
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.errors import UserError, did_you_mean, notify

DEFAULTS: dict[str, Any] = {
    "output_dir": "trainer_output",
    "tuner_type": "full",
    "per_device_train_batch_size": 8,
    "temperature": 1.0,
    "top_k": 0,
    "beta": 0.0,
    "loss_type": "dapo",
    "learning_rate": 1e-6,
    "lr_scheduler_type": "linear",
    "adam_beta2": 0.999,
    "weight_decay": 0.0,
    "logging_steps": 10,
    "report_to": "none",
    "use_vllm": False,
}
GDPO_EPSILON = 1e-4
LARGEST_IMPORTANCE_WEIGHT = 3.0
LIMIT = "rollout_importance_sampling_threshold"

PEFT_TARGETS = ("q_proj", "v_proj")  # PEFT's default, for each supported family for which it has one
PEFT_TRANSLATED_FIELDS = ("r", "lora_alpha", "lora_dropout", "target_modules", "use_rslora")
PEFT_METADATA_FIELDS = ("task_type", "base_model_name_or_path", "peft_version")

FLAGS = {flag.name: flag for flag in flags_of(Settings)}
TRAINER_ARGUMENTS = ("model", "reward_funcs")
KNOWN = {*FLAGS, *TRL}


def lora_flags(config: Any, disable_dropout: bool) -> dict[str, Any]:
    """Translate PEFT's LoraConfig to flags. Raises UserError for any option beyond plain LoRA."""
    if getattr(config, "peft_type", None) != "LORA":
        raise UserError(f"peft_config is a {type(config).__name__}, and only LoRA is supported. Give a LoraConfig.")
    plain = type(config)()
    for name in (
        field.name for field in fields(config) if field.name not in PEFT_TRANSLATED_FIELDS + PEFT_METADATA_FIELDS
    ):
        if (value := getattr(config, name)) != getattr(plain, name):
            raise UserError(f"peft_config has {name}={value!r}, and only plain LoRA is supported. Leave that out.")
    if config.task_type not in (None, "CAUSAL_LM"):
        raise UserError(f"peft_config has task_type={config.task_type!r}, which generates no text. Use 'CAUSAL_LM'.")
    targets = config.target_modules or PEFT_TARGETS
    return {
        "tuner_type": "lora",
        "lora_rank": config.r,
        "lora_alpha": config.lora_alpha * (sqrt(config.r) if config.use_rslora else 1),
        "lora_dropout": 0.0 if disable_dropout else config.lora_dropout,
        "target_modules": [targets] if isinstance(targets, str) else sorted(targets),
    }


class Translation(translation.Translation):
    """The flags that TRL's arguments stand for. `settings` raises one UserError for all that are refused."""

    rows = TRL
    DEFAULTS = DEFAULTS

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        super().__init__(FLAGS)
        self.dtype: str | None = None  # of model_init_kwargs
        for name, value in arguments.items():
            if name in TRAINER_ARGUMENTS:
                self.mistakes.append(f"{name} is an argument of GRPOTrainer, not of GRPOConfig. Give it there.")
            elif name not in KNOWN:
                self.mistakes.append(f"GRPOConfig has no argument {name}.{did_you_mean(name, KNOWN)}")
            elif value is not None:
                self.add(name, str(value).removeprefix("torch.") if name == "torch_dtype" else value, name)
            elif name == "max_completion_length":
                self.mistakes.append(f"{name} can't be None: memory is planned for it. Give a number of tokens.")
            elif name == "vllm_importance_sampling_clip_max":
                self.defaults[LIMIT] = NO_LIMIT
        self.finish()

    @property
    def evaluates(self) -> bool:
        asked = ("eval_strategy", "eval_on_start", "val_dataset", "split_dataset_ratio")
        return any(self.flags.get(flag) for flag in asked)

    def choice(self, name: str) -> Any:
        """Return an argument's value, or with "dtype" the one in model_init_kwargs. None if it was not given."""
        return self.dtype if name == "dtype" else super().choice(name)

    def settings(self, defaults: Mapping[str, Any], **overrides: Any) -> Settings:
        """Return validated settings. From lowest priority: TRL's defaults, `defaults`, the arguments, `overrides`."""
        labels = {name: self.labels.get(name, name) for name in FLAGS}
        values = {**self.defaults, **defaults, **self.flags, **overrides}
        return validated(Settings, values, labels, problems=self.problems)

    def combine(self) -> None:
        if self.choice("use_cpu") and gpu_count():
            self.refuse("use_cpu", "a GPU can't be hidden from inside. Start the script with CUDA_VISIBLE_DEVICES=-1")
        if isinstance(kwargs := self.choice("model_init_kwargs"), Mapping):
            dtype = kwargs.get("dtype") or kwargs.get("torch_dtype") or "auto"
            self.dtype = None if dtype == "auto" else str(dtype).removeprefix("torch.")
        if "infer_backend" in self.flags:
            del self.defaults["use_vllm"]
        if parsed(self.flags.get("beta")) and not self.flags.get("kl_in_reward"):
            self.defaults["use_bias_correction_kl"] = True
        elif self.flags.get("use_bias_correction_kl") is True:  # TRL's default, with no KL term to correct
            del self.flags["use_bias_correction_kl"]
        self._combine_aggregation()
        self._correct_for_vllm()
        self._combine_intervals()

    def spelled(self, name: str) -> str:
        return name

    def with_value(self, label: str, value: Any) -> str:
        return f"{label}={value!r:.100}"

    def _combine_aggregation(self) -> None:
        if self.choice("multi_objective_aggregation") == "normalize_then_sum":
            if self.flags.get("scale_rewards") not in ("group", "gdpo"):
                self.drop("scale_rewards", "with multi_objective_aggregation='normalize_then_sum'")
            self.flags["scale_rewards"] = "gdpo"
        if self.flags.get("scale_rewards") == "gdpo":
            self.defaults["gdpo_epsilon"] = GDPO_EPSILON

    def _correct_for_vllm(self) -> None:
        """Follow TRL, which corrects for vLLM's probabilities by default, and for no other sampler's."""
        uses_vllm = self.flags.get("use_vllm") or self.flags.get("infer_backend") == "vllm"
        if uses_vllm and self.choice("vllm_importance_sampling_correction") is not False:
            self.defaults[MODE] = "sequence_product_mask"
            self.defaults.setdefault(LIMIT, LARGEST_IMPORTANCE_WEIGHT)
            return
        if uses_vllm:
            self.defaults[MODE] = "none"  # unset, it would be turned on for an FP8 model
        if self.choice("vllm_importance_sampling_mode"):
            self.drop(MODE, "without use_vllm=True and vllm_importance_sampling_correction=True")

    def _combine_intervals(self) -> None:
        if self.flags.get("eval_strategy") == "no":  # TRL's default, which leaves eval_on_start on
            del self.flags["eval_strategy"]
        if not self.evaluates:
            self.drop("eval_steps", "without eval_strategy='steps'")
        elif self.flags.get("eval_strategy") == "steps":
            self.defaults["eval_steps"] = self.flags.get("logging_steps", DEFAULTS["logging_steps"])
        if self.flags.get("save_strategy") == "no":
            notify("save_strategy='no' still saves the last step: trainer.model is read from it.")
        if "data_seed" in self.flags:
            notify("data_seed only draws and holds out rows: seed decides the order of the prompts.")
