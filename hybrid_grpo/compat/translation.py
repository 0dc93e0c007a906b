"""From TRL's arguments to the flags of `hybrid-grpo train`."""

from collections.abc import Mapping
from enum import Enum
from pathlib import PurePath
from typing import Any

from hybrid_grpo.compat import names
from hybrid_grpo.config.flags import flags_of, validated
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.runtime.errors import UserError, did_you_mean
from hybrid_grpo.runtime.world import gpu_count

FLAGS = {flag.name: flag for flag in flags_of(Settings)}
OF_THE_TRAINER = ("model", "reward_funcs")
KNOWN = {*FLAGS, *names.RENAMED, *names.CHOICES, *names.FIXED, *names.NO_EFFECT, "model_init_kwargs"}
NEVER = 10**9  # steps
MODE = "rollout_importance_sampling_mode"


class Translation:
    """Flags, each with the name of the argument that set it, and notices of the arguments that set none."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.flags: dict[str, Any] = {}
        self.notices: list[str] = []
        self._labels: dict[str, str] = {}
        self._choices: dict[str, Any] = {}
        for name, value in arguments.items():
            self._take(name, _plain(value))
        if self.choice("use_cpu") and gpu_count():
            raise UserError("use_cpu=True can't hide a GPU. Start the script with CUDA_VISIBLE_DEVICES=-1.")
        self._defaults = self._trl_defaults()
        self._aggregate()
        self._correct_for_vllm()
        self._schedule()

    def set(self, flag: str, value: Any, label: str) -> None:
        if self.flags.get(flag, value) != value:
            raise UserError(f"{label} and {self._labels[flag]} contradict each other. Give one of the two.")
        self.flags[flag], self._labels[flag] = value, label

    def choice(self, name: str) -> Any:
        """The value of one of names.CHOICES, or of model_init_kwargs's "dtype"; None if it was left out."""
        return self._choices.get(name)

    @property
    def evaluates(self) -> bool:
        asked = any(self.flags.get(flag) for flag in ("eval_on_start", "val_dataset", "split_dataset_ratio"))
        return asked or self.choice("eval_strategy") in ("steps", "epoch")

    @property
    def once_an_epoch(self) -> list[str]:
        """The flags that are to be an epoch's number of steps."""
        return [f"{kind}_steps" for kind in ("eval", "save", "logging") if self.choice(f"{kind}_strategy") == "epoch"]

    def settings(self, defaults: Mapping[str, Any], **overrides: Any) -> Settings:
        labels = {name: self._labels.get(name, name) for name in FLAGS}
        return validated(Settings, {**self._defaults, **defaults, **self.flags, **overrides}, labels)

    def _take(self, name: str, value: Any) -> None:
        _check_known(name, value)
        if value is None:
            return
        if name in names.FIXED:
            _check_among(name, value, names.FIXED[name])
        elif name in names.NO_EFFECT:
            self.notices += [f"{name} has no effect: {names.NO_EFFECT[name]}."] * (value is not False)
        elif name in names.CHOICES:
            _check_among(name, value, tuple(names.CHOICES[name]))
            self._choices[name] = value
            for flag, chosen in names.CHOICES[name][value].items():
                self.set(flag, chosen, f"{name}={value!r}")
        elif name == "model_init_kwargs":
            self._take_model_kwargs(value)
        else:
            self.set(*_respelled(names.RENAMED.get(name, name), value), name)

    def _take_model_kwargs(self, kwargs: Any) -> None:
        if not isinstance(kwargs, Mapping):
            raise UserError(f"model_init_kwargs can't be {kwargs!r}: give a dict.")
        for key, value in kwargs.items():
            label = f"model_init_kwargs[{key!r}]"
            if key == "trust_remote_code" and value is not None:
                self.set(key, value, label)
            elif key in names.IDLE_MODEL_KWARGS or value in (None, "auto"):
                self.notices.append(f"{label} has no effect: Megatron-Core loads and runs the model.")
            elif key not in ("dtype", "torch_dtype"):
                raise UserError(f"{label} is not supported. Load the model yourself, and give it to GRPOTrainer.")
            else:  # bf16=True over float32 weights is mixed precision, which is what bfloat16 means here
                self._choices["dtype"] = str(value).removeprefix("torch.")

    def _trl_defaults(self) -> dict[str, Any]:
        defaults = dict(names.DEFAULTS)
        if "infer_backend" in self.flags:
            del defaults["use_vllm"]
        if self.flags.get("beta") and not self.flags.get("kl_in_reward"):
            defaults["use_bias_correction_kl"] = True
        return defaults

    def _aggregate(self) -> None:
        if self.choice("multi_objective_aggregation") == "normalize_then_sum":
            if self.flags.get("scale_rewards") not in ("group", "gdpo"):
                self._drop("scale_rewards", "with multi_objective_aggregation='normalize_then_sum'")
            self.flags["scale_rewards"] = "gdpo"
        if self.flags.get("scale_rewards") == "gdpo":
            self._defaults["gdpo_epsilon"] = names.GDPO_EPSILON

    def _correct_for_vllm(self) -> None:
        """TRL corrects for vLLM's probabilities unless told not to, and for no other sampler's."""
        uses_vllm = self.flags.get("use_vllm") or self.flags.get("infer_backend") == "vllm"
        if uses_vllm and self.choice("vllm_importance_sampling_correction") is not False:
            self._defaults |= names.CHOICES["vllm_importance_sampling_mode"]["sequence_mask"]
            self._defaults["rollout_importance_sampling_threshold"] = names.LARGEST_IMPORTANCE_WEIGHT
        elif self.choice("vllm_importance_sampling_mode"):
            self._drop(MODE, "without use_vllm=True and vllm_importance_sampling_correction=True")

    def _schedule(self) -> None:
        if not self.evaluates:
            self._drop("eval_steps", "without eval_strategy='steps'")
        elif self.choice("eval_strategy") == "steps":
            self._defaults["eval_steps"] = self.flags.get("logging_steps", names.DEFAULTS["logging_steps"])
        if self.choice("save_strategy") == "no":
            self._drop("save_steps", "with save_strategy='no'")
            self._defaults["save_steps"] = NEVER
            self.notices.append("save_strategy='no' still saves the last step: trainer.model is read from it.")
        for flag in self.once_an_epoch:
            self._drop(flag, "with a strategy of 'epoch'")
        if "data_seed" in self.flags:
            self.notices.append("data_seed only draws and holds out rows: seed decides the order of the prompts.")

    def _drop(self, flag: str, reason: str) -> None:
        if self.flags.pop(flag, None) is not None:
            self.notices.append(f"{self._labels[flag]} has no effect {reason}.")


def _plain(value: Any) -> Any:
    """As a flag would have it."""
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.value if isinstance(value, Enum) else value


def _respelled(flag: str, value: Any) -> tuple[str, Any]:
    """Values that only TRL has."""
    if flag == "scale_rewards" and isinstance(value, bool):
        return flag, "group" if value else "none"
    if flag == "warmup_steps" and isinstance(value, float) and 0 < value < 1:
        return "warmup_ratio", value
    if flag == "resume_from_checkpoint" and isinstance(value, bool):
        return flag, "auto" if value else None
    return flag, str(value).removeprefix("torch.") if flag == "torch_dtype" else value


def _check_known(name: str, value: Any) -> None:
    if name in OF_THE_TRAINER:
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
