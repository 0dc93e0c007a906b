"""The names that ms-swift's plugins import, in modules that exist only once a plugin is loaded."""

import logging
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

from hybrid_grpo.rewards import swift_turns as turns

orms: dict[str, Any] = {}
multi_turns: dict[str, Any] = {}


class ORM:
    def __init__(self, args: Any = None, **others: Any) -> None:
        self.args = args


def _get_logger(*args: Any, **kwargs: Any) -> logging.Logger:
    return logging.getLogger("swift")


_REWARDS = {"ORM": ORM, "AsyncORM": ORM, "orms": orms}
_SCHEDULERS = {"MultiTurnScheduler": turns.MultiTurnScheduler, "multi_turns": multi_turns}
_PROTOCOL = {
    "RolloutInferRequest": turns.RolloutInferRequest,
    "RolloutOutput": turns.RolloutOutput,
    "RequestConfig": turns.RequestConfig,
    "ChatCompletionResponse": turns.ChatCompletionResponse,
    "ChatCompletionResponseChoice": turns.ChatCompletionResponseChoice,
}
_MODULES: dict[str, dict[str, Any]] = {
    "swift": {},
    "swift.infer_engine": _PROTOCOL,
    "swift.infer_engine.protocol": _PROTOCOL,
    "swift.plugin": _REWARDS | _SCHEDULERS,
    "swift.plugin.multi_turn": _SCHEDULERS,
    "swift.plugin.orm": _REWARDS,
    "swift.rewards": _REWARDS,
    "swift.rewards.orm": _REWARDS,
    "swift.rollout": _SCHEDULERS,
    "swift.rollout.multi_turn": _SCHEDULERS,
    "swift.utils": {"get_logger": _get_logger},
}


def install() -> None:
    """Also where ms-swift is installed: each of its versions has only some of these modules."""
    for name, members in _MODULES.items():
        module = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        vars(module).update(members)
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
