"""The names that ms-swift's reward plugins import, in modules that exist only once a plugin is loaded."""

import logging
import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from typing import Any

orms: dict[str, Any] = {}


class ORM:
    def __init__(self, args: Any = None, **others: Any) -> None:
        self.args = args


def _get_logger(*args: Any, **kwargs: Any) -> logging.Logger:
    return logging.getLogger("swift")


_REWARDS = {"ORM": ORM, "AsyncORM": ORM, "orms": orms}
_MODULES: dict[str, dict[str, Any]] = {
    "swift": {},
    "swift.plugin": _REWARDS,
    "swift.plugin.orm": _REWARDS,
    "swift.rewards": _REWARDS,
    "swift.rewards.orm": _REWARDS,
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
