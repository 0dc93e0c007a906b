"""`GRPOConfig`, and the translation of TRL's and PEFT's arguments to the flags of `hybrid-grpo train`."""

from collections.abc import Mapping
from dataclasses import fields
from enum import Enum
from math import sqrt
from pathlib import PurePath
from typing import Any

from hybrid_grpo.config.flags import flags_of, validated
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.errors import UserError, collect_notices, did_you_mean, notify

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

RENAMED = {
    "mask_truncated_completions": "overlong_filter",
    "sapo_temperature_pos": "tau_pos",
    "sapo_temperature_neg": "tau_neg",
    "vllm_max_model_length": "vllm_max_model_len",
    "vllm_importance_sampling_cap": "rollout_importance_sampling_threshold",
    "vllm_importance_sampling_clip_max": "rollout_importance_sampling_threshold",
    "vllm_importance_sampling_clip_min": "rollout_importance_sampling_floor",
    "activation_checkpointing": "gradient_checkpointing",
    "train_type": "tuner_type",
}

# For each value that an argument can have, the flags that it sets.
CHOICES: dict[str, dict[Any, dict[str, Any]]] = {
    "bf16": {True: {"torch_dtype": "bfloat16"}, False: {}},
    "disable_dropout": {True: {}, False: {}},  # only an adapter has dropout
    "eval_strategy": {"no": {}, "steps": {}, "epoch": {}},
    "save_strategy": {"no": {}, "steps": {}, "epoch": {}},
    "logging_strategy": {"steps": {}, "epoch": {}},
    "multi_objective_aggregation": {"sum_then_normalize": {}, "normalize_then_sum": {}},
    "save_only_model": {True: {"save_state_limit": 0}, False: {}},
    "use_cpu": {True: {}, False: {}},
    "vllm_enable_sleep_mode": {True: {"sleep_level": 2}, False: {"sleep_level": 0}},
    "vllm_importance_sampling_correction": {True: {}, False: {}},
    "vllm_importance_sampling_mode": {
        "token_truncate": {"rollout_importance_sampling_mode": "token_truncate"},
        "token_mask": {"rollout_importance_sampling_mode": "token_mask"},
        "sequence_truncate": {"rollout_importance_sampling_mode": "sequence_product_truncate"},
        "sequence_mask": {"rollout_importance_sampling_mode": "sequence_product_mask"},
    },
}

# These arguments accept only None, or a value that describes what this trainer does anyway.
FIXED: dict[str, tuple[Any, ...]] = {
    "auto_find_batch_size": (False,),
    "cast_lm_head_to_fp32": (False,),
    "dataloader_drop_last": (False,),
    "do_train": (True,),
    "fp16": (False,),
    "fsdp": ("", False),
    "generation_kwargs": ({},),
    "ignore_data_skip": (False,),
    "label_smoothing_factor": (0,),
    "load_best_model_at_end": (False,),
    "logging_first_step": (True,),
    "lr_scheduler_kwargs": ({},),
    "min_p": (0,),
    "neftune_noise_alpha": (0,),
    "optim": ("adamw_torch", "adamw_torch_fused"),
    "overwrite_output_dir": (False,),
    "push_to_hub": (False,),
    "remove_unused_columns": (False,),
    "repetition_penalty": (1,),
    "save_on_each_node": (False,),
    "save_safetensors": (True,),
    "shuffle_dataset": (True,),
    "sync_ref_model": (False,),
    "top_entropy_quantile": (1,),
    "vllm_model_impl": ("vllm",),
}

# These change no result. A value other than False gets a notice with the reason.
NO_EFFECT = {
    name: reason
    for reason, names in {
        "the prompts are tokenized once, at start-up": (
            "dataloader_persistent_workers dataloader_pin_memory dataloader_prefetch_factor"
        ),
        "Megatron-Core runs the model, with a fused loss": (
            "activation_checkpointing_kwargs ddp_find_unused_parameters gradient_checkpointing_kwargs tf32 "
            "torch_compile torch_empty_cache_steps use_cache use_liger_kernel use_liger_loss"
        ),
        "the sampler manages its own cache": "cache_implementation use_transformers_paged",
        "eval_strategy decides whether to evaluate": "do_eval",
        "the first rank logs, to stderr and output_dir": (
            "disable_tqdm log_level log_on_each_node logging_dir num_completions_to_print"
        ),
    }.items()
    for name in names.split()
}

# Keys of model_init_kwargs that say how transformers would run the model, and not which weights it has.
UNUSED_MODEL_KWARGS = ("attn_implementation", "device_map", "low_cpu_mem_usage", "use_cache")


PEFT_TARGETS = ("q_proj", "v_proj")  # PEFT's default for each family that is supported
PEFT_TRANSLATED_FIELDS = ("r", "lora_alpha", "lora_dropout", "target_modules", "use_rslora")
PEFT_METADATA_FIELDS = ("task_type", "base_model_name_or_path", "peft_version")

FLAGS = {flag.name: flag for flag in flags_of(Settings)}
TRAINER_ARGUMENTS = ("model", "reward_funcs")
KNOWN = {
    *FLAGS,
    *RENAMED,
    *CHOICES,
    *FIXED,
    *NO_EFFECT,
    "model_init_kwargs",
}
NEVER = 10**9  # steps
MODE = "rollout_importance_sampling_mode"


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


class GRPOConfig:
    """TRL's arguments with TRL's defaults, and every flag of `hybrid-grpo train`. Each is checked as it is set."""

    def __init__(self, output_dir: Any = None, **arguments: Any) -> None:
        self._update(arguments if output_dir is None else {"output_dir": output_dir, **arguments})

    def __setattr__(self, name: str, value: Any) -> None:
        self._update({name: value})

    def __getattr__(self, name: str) -> Any:
        """Return the default of an argument that was not given, or None if it is chosen automatically."""
        if name not in KNOWN:
            raise AttributeError(f"GRPOConfig has no argument {name}")
        flag = FLAGS.get(RENAMED.get(name, name))
        return DEFAULTS.get(name, flag.info.default if flag and not flag.info.is_required() else None)

    def __repr__(self) -> str:
        return f"GRPOConfig({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def to_dict(self) -> dict[str, Any]:
        """Return the arguments that were given."""
        return dict(vars(self))

    def _update(self, arguments: dict[str, Any]) -> None:
        with collect_notices():  # train() translates again, and shows the notices then
            translation = Translation(vars(self) | arguments)
        # The model and the rewards come with the trainer, so placeholders let the other values be checked now.
        weights = translation.flags.get("reward_weights")
        rewards = [str(index) for index in range(len(weights) if weights and isinstance(weights, list) else 1)]
        translation.settings({}, model="model", reward_funcs=rewards, reward_model=())
        vars(self).update(arguments)


class Translation:
    """The flags that TRL's arguments stand for. Each argument without effect gets a notice."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.flags: dict[str, Any] = {}
        self._labels: dict[str, str] = {}
        self._choices: dict[str, Any] = {}
        for name, value in arguments.items():
            self._add_argument(name, _to_plain_value(value))
        if self.choice("use_cpu") and gpu_count():
            raise UserError("use_cpu=True can't hide a GPU. Start the script with CUDA_VISIBLE_DEVICES=-1.")
        self._defaults = self._trl_defaults()
        self._translate_aggregation()
        self._correct_for_vllm()
        self._translate_intervals()

    def set(self, flag: str, value: Any, label: str) -> None:
        """Set a flag. `label` names the argument behind it, for error messages."""
        if self.flags.get(flag, value) != value:
            raise UserError(f"{label} and {self._labels[flag]} contradict each other. Give one of the two.")
        self.flags[flag], self._labels[flag] = value, label

    def choice(self, name: str) -> Any:
        """Return the value of an argument in CHOICES, or of model_init_kwargs's "dtype". None if it was not given."""
        return self._choices.get(name)

    @property
    def evaluates(self) -> bool:
        asked = any(self.flags.get(flag) for flag in ("eval_on_start", "val_dataset", "split_dataset_ratio"))
        return asked or self.choice("eval_strategy") in ("steps", "epoch")

    @property
    def once_an_epoch(self) -> list[str]:
        """The interval flags that must be set to the number of steps in an epoch."""
        return [f"{kind}_steps" for kind in ("eval", "save", "logging") if self.choice(f"{kind}_strategy") == "epoch"]

    def settings(self, defaults: Mapping[str, Any], **overrides: Any) -> Settings:
        """Return validated settings. From lowest priority: TRL's defaults, `defaults`, the arguments, `overrides`."""
        labels = {name: self._labels.get(name, name) for name in FLAGS}
        return validated(Settings, {**self._defaults, **defaults, **self.flags, **overrides}, labels)

    def _add_argument(self, name: str, value: Any) -> None:
        _check_known(name, value)
        if value is None:
            return
        if name in FIXED:
            _check_among(name, value, FIXED[name])
        elif name in NO_EFFECT:
            if value is not False:
                notify(f"{name} has no effect: {NO_EFFECT[name]}.")
        elif name in CHOICES:
            _check_among(name, value, tuple(CHOICES[name]))
            self._choices[name] = value
            for flag, chosen in CHOICES[name][value].items():
                self.set(flag, chosen, f"{name}={value!r}")
        elif name == "model_init_kwargs":
            self._add_model_kwargs(value)
        else:
            self.set(*_translate_value(RENAMED.get(name, name), value), name)

    def _add_model_kwargs(self, kwargs: Any) -> None:
        if not isinstance(kwargs, Mapping):
            raise UserError(f"model_init_kwargs can't be {kwargs!r}: give a dict.")
        for key, value in kwargs.items():
            label = f"model_init_kwargs[{key!r}]"
            if key == "trust_remote_code" and value is not None:
                self.set(key, value, label)
            elif key in UNUSED_MODEL_KWARGS or value in (None, "auto"):
                notify(f"{label} has no effect: Megatron-Core loads and runs the model.")
            elif key not in ("dtype", "torch_dtype"):
                raise UserError(f"{label} is not supported. Load the model yourself, and give it to GRPOTrainer.")
            else:  # bf16=True over float32 weights is mixed precision, which is what bfloat16 means here
                self._choices["dtype"] = str(value).removeprefix("torch.")

    def _trl_defaults(self) -> dict[str, Any]:
        defaults = dict(DEFAULTS)
        if "infer_backend" in self.flags:
            del defaults["use_vllm"]
        if self.flags.get("beta") and not self.flags.get("kl_in_reward"):
            defaults["use_bias_correction_kl"] = True
        return defaults

    def _translate_aggregation(self) -> None:
        if self.choice("multi_objective_aggregation") == "normalize_then_sum":
            if self.flags.get("scale_rewards") not in ("group", "gdpo"):
                self._drop("scale_rewards", "with multi_objective_aggregation='normalize_then_sum'")
            self.flags["scale_rewards"] = "gdpo"
        if self.flags.get("scale_rewards") == "gdpo":
            self._defaults["gdpo_epsilon"] = GDPO_EPSILON

    def _correct_for_vllm(self) -> None:
        """Follow TRL, which corrects for vLLM's probabilities by default, and for no other sampler's."""
        uses_vllm = self.flags.get("use_vllm") or self.flags.get("infer_backend") == "vllm"
        if uses_vllm and self.choice("vllm_importance_sampling_correction") is not False:
            self._defaults |= CHOICES["vllm_importance_sampling_mode"]["sequence_mask"]
            self._defaults["rollout_importance_sampling_threshold"] = LARGEST_IMPORTANCE_WEIGHT
        elif self.choice("vllm_importance_sampling_mode"):
            self._drop(MODE, "without use_vllm=True and vllm_importance_sampling_correction=True")

    def _translate_intervals(self) -> None:
        if not self.evaluates:
            self._drop("eval_steps", "without eval_strategy='steps'")
        elif self.choice("eval_strategy") == "steps":
            self._defaults["eval_steps"] = self.flags.get("logging_steps", DEFAULTS["logging_steps"])
        if self.choice("save_strategy") == "no":
            self._drop("save_steps", "with save_strategy='no'")
            self._defaults["save_steps"] = NEVER
            notify("save_strategy='no' still saves the last step: trainer.model is read from it.")
        for flag in self.once_an_epoch:
            self._drop(flag, "with a strategy of 'epoch'")
        if "data_seed" in self.flags:
            notify("data_seed only draws and holds out rows: seed decides the order of the prompts.")

    def _drop(self, flag: str, reason: str) -> None:
        if self.flags.pop(flag, None) is not None:
            notify(f"{self._labels[flag]} has no effect {reason}.")


def _to_plain_value(value: Any) -> Any:
    """Convert paths, enums and tuples to the plain values that flags take."""
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, list | tuple):
        return [_to_plain_value(item) for item in value]
    return value.value if isinstance(value, Enum) else value


def _translate_value(flag: str, value: Any) -> tuple[str, Any]:
    """Translate the values that only TRL accepts, and return the flag and its value."""
    if flag == "scale_rewards" and isinstance(value, bool):
        return flag, "group" if value else "none"
    if flag == "warmup_steps" and isinstance(value, float) and 0 < value < 1:
        return "warmup_ratio", value
    if flag == "resume_from_checkpoint" and isinstance(value, bool):
        return flag, "auto" if value else None
    return flag, str(value).removeprefix("torch.") if flag == "torch_dtype" else value


def _check_known(name: str, value: Any) -> None:
    if name in TRAINER_ARGUMENTS:
        raise UserError(f"{name} is an argument of GRPOTrainer, not of GRPOConfig. Give it there.")
    if name not in KNOWN:
        raise UserError(
            f"GRPOConfig has no argument {name}, or doesn't support it.{did_you_mean(name, KNOWN)} "
            "docs/migrating.md lists those that it takes."
        )
    if name == "max_completion_length" and value is None:
        raise UserError("max_completion_length can't be None: memory is planned for it. Give a number of tokens.")


def _check_among(name: str, value: Any, allowed: tuple[Any, ...]) -> None:
    if value not in allowed:
        raise UserError(f"{name}={value!r} is not supported. Leave it out, or use {' or '.join(map(repr, allowed))}.")
