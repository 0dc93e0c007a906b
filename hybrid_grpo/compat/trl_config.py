"""`GRPOConfig`: a dataclass with TRL's arguments, for scripts to fill, parse and subclass."""

import json
import logging
from dataclasses import field, fields, make_dataclass
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any, get_args, get_origin

from hybrid_grpo.compat.trl_translation import DEFAULTS, FLAGS, KNOWN, LARGEST_IMPORTANCE_WEIGHT, Translation
from hybrid_grpo.config.peers.table import Status, new_name, parsed
from hybrid_grpo.config.peers.trl import TRL
from hybrid_grpo.config.settings import Settings
from hybrid_grpo.distributed.node import rank_variables, started_by_launcher
from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.errors import collect_notices

if TYPE_CHECKING:
    import torch

# Our flags in these groups are fields too. The others are kept in one field, OTHER_FLAGS, because in a parser they
# would clash with the fields of a script's own dataclasses, such as `lora_alpha` and `reward_funcs`.
FIELD_GROUPS = ("batch", "parallel", "memory", "checkpoints", "health")
OTHER_FLAGS = "train_flags"

# A parser passes every field, so a field's default is None, for "not given". These fields have TRL's default instead:
# None has a meaning of its own for the first two, and the parser offers --no_NAME only for a default of True.
FIELD_DEFAULTS = {
    "max_completion_length": FLAGS["max_completion_length"].info.default,
    "vllm_importance_sampling_clip_max": LARGEST_IMPORTANCE_WEIGHT,
    "vllm_importance_sampling_correction": True,
}
# What a script reads for an argument that was not given, where neither DEFAULTS nor the flag's default is TRL's.
READ_DEFAULTS: dict[str, Any] = FIELD_DEFAULTS | {
    "data_seed": None,
    "dataloader_num_workers": None,
    "eval_strategy": "no",
    "max_steps": -1,
    "report_to": [],
    "train_type": None,
    "use_bias_correction_kl": True,
    "vllm_importance_sampling_cap": None,
    "vllm_importance_sampling_clip_min": None,
}


def _kind(name: str) -> Any:
    """Return the type that HfArgumentParser converts an argument's text to. A dict is read as JSON text."""
    row = TRL.get(name)
    flag = FLAGS.get((new_name(row) if row else name) or "")
    kind = flag.kind if flag else TRL[name].kind
    if kind is list or get_origin(kind) is tuple:
        return list[float] if get_args(kind)[:1] == (float,) else list[str]
    if name in ("logging_steps", "save_steps", "eval_steps"):
        return float
    return kind if kind in (bool, int, float) else str


FIELDS = dict.fromkeys([*TRL, *(name for group in FIELD_GROUPS for name in Settings.groups()[group].model_fields)])
_Fields: Any = make_dataclass(
    "_Fields",
    [
        *((name, _kind(name), field(default=FIELD_DEFAULTS.get(name), repr=name != "hub_token")) for name in FIELDS),
        (OTHER_FLAGS, str, field(default=None)),
    ],
    init=False,
    repr=False,
    eq=False,
)
for _name in (*FIELDS, OTHER_FLAGS):
    delattr(_Fields, _name)  # so that __getattr__ answers for an argument that was not given


class GRPOConfig(_Fields):
    """TRL's arguments with TRL's defaults, and every flag of `hybrid-grpo train`. Each is checked as it is set.

    A subclass may add fields and attributes of its own, which the trainer leaves alone.
    """

    def __init__(self, output_dir: Any = None, **arguments: Any) -> None:
        arguments = {"output_dir": output_dir, **arguments}
        flags = {name: arguments.pop(name) for name in list(arguments) if name not in (*FIELDS, OTHER_FLAGS)}
        for name, value in arguments.items():
            setattr(self, name, value)
        self.__dict__[OTHER_FLAGS] = self.train_flags | flags
        self.__post_init__()

    def __post_init__(self) -> None:
        _check(self.to_dict())
        self.__dict__["_is_complete"] = True

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own(name):
            super().__setattr__(name, value)
            return
        state = dict(self.__dict__)
        if name == OTHER_FLAGS:
            state[name] = dict(parsed(value) or {})
        elif name not in FIELDS:
            state[OTHER_FLAGS] = self.train_flags | {name: value}
        elif value == FIELD_DEFAULTS.get(name) or (value is None and name == "vllm_importance_sampling_correction"):
            state.pop(name, None)
        else:
            state[name] = _as_trl_keeps(name, value)
        if state.get("_is_complete"):  # before that, a subclass's __init__ is still setting the fields one by one
            _check(_arguments(state))
        super().__setattr__("__dict__", state)

    def __getattr__(self, name: str) -> Any:
        """Return the default of an argument that was not given, or None if it is chosen automatically."""
        if name == OTHER_FLAGS:
            return {}
        if name not in KNOWN:
            raise AttributeError(f"GRPOConfig has no argument {name}")
        if name in self.train_flags:
            return self.train_flags[name]
        if name == "do_eval":
            return self.eval_strategy != "no"
        if name == "metric_for_best_model":
            return "reward" if self.load_best_model_at_end else None
        if name == "greater_is_better":
            return not metric.endswith("loss") if (metric := self.metric_for_best_model) else None
        if name == "local_rank":
            return _rank_variable("LOCAL_RANK", -1)
        return _default(name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"

    def to_dict(self) -> dict[str, Any]:
        """Return the arguments that were given, without a subclass's own fields, and with the hub's token hidden."""
        arguments = _arguments(self.__dict__)
        return arguments | {"hub_token": "<HUB_TOKEN>"} if "hub_token" in arguments else arguments

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)

    @property
    def world_size(self) -> int:
        return _rank_variable("WORLD_SIZE", 1)

    @property
    def process_index(self) -> int:
        return _rank_variable("RANK", 0)

    @property
    def local_process_index(self) -> int:
        return _rank_variable("LOCAL_RANK", 0)

    @property
    def should_save(self) -> bool:
        return self.process_index == 0

    @property
    def should_log(self) -> bool:
        return self.local_process_index == 0

    @property
    def n_gpu(self) -> int:
        """The number of GPUs that this process uses."""
        return min(gpu_count(), 1)

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device("cuda", self.local_process_index % gpu_count()) if self.n_gpu else torch.device("cpu")

    def get_process_log_level(self) -> int:
        """Return the level for a script's own logger: log_level, or log_level_replica on a node's other ranks."""
        level = self.log_level if self.should_log else self.log_level_replica
        return logging.getLevelNamesMapping().get(level.upper(), logging.WARNING)

    def _is_own(self, name: str) -> bool:
        """Return whether a name is a subclass's own field or attribute, and not an argument or a misspelt one."""
        if name in FIELDS or name == OTHER_FLAGS or type(self) is GRPOConfig:
            return False
        return name in {own.name for own in fields(self)} or not get_close_matches(name, KNOWN, cutoff=0.9)


def _arguments(state: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in state.items() if name in FIELDS} | state.get(OTHER_FLAGS, {})


def _check(arguments: dict[str, Any]) -> None:
    with collect_notices():  # train() translates again, and shows the notices then
        translation = Translation(arguments)
    # The model and the rewards come with the trainer, so placeholders let the other values be checked now.
    weights = translation.flags.get("reward_weights")
    rewards = [str(index) for index in range(len(weights) if weights and isinstance(weights, list) else 1)]
    translation.settings({}, model="model", reward_funcs=rewards, reward_model=())


def _default(name: str) -> Any:
    if name in READ_DEFAULTS:
        return [] if name == "report_to" else READ_DEFAULTS[name]
    row = TRL.get(name)
    if row and row.status in (Status.NO_EFFECT, Status.UNSUPPORTED):
        return row.neutral[0] if row.neutral else None
    flag = FLAGS.get(name) or FLAGS.get(new_name(TRL[name]) or "")
    return DEFAULTS.get(flag.name, flag.info.default) if flag and not flag.info.is_required() else None


def _as_trl_keeps(name: str, value: Any) -> Any:
    """Return a parser's value as a script expects to read it: JSON text as a dict, and whole steps as an int."""
    if isinstance(value, str) and value.startswith("{") and name.endswith(("_kwargs", "_config")):
        return parsed(value)
    if isinstance(value, float) and name.endswith("_steps") and value.is_integer():
        return int(value)
    return "no" if value is False and name.endswith("_strategy") else value  # YAML reads a bare `no` as False


def _rank_variable(name: str, default: int) -> int:
    return int(rank_variables().get(name, default)) if started_by_launcher() else default
