"""From the names in --reward_funcs to rewards."""

import inspect
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.rewards.accuracy import Accuracy
from hybrid_grpo.rewards.format import Format
from hybrid_grpo.rewards.function import FunctionReward
from hybrid_grpo.rewards.plugins import import_plugin
from hybrid_grpo.rewards.reward import Reward
from hybrid_grpo.runtime.errors import UserError, did_you_mean

BUILT_INS: dict[str, Callable[[], Reward]] = {"accuracy": Accuracy, "format": Format}


def load_rewards(settings: RewardSettings, columns: Collection[str]) -> dict[str, Reward]:
    for name in settings.reward_funcs:
        if settings.reward_funcs.count(name) > 1:
            raise UserError(f"--reward_funcs has {name} more than once. Name it once and use --reward_weights.")
    files = {Path(file).resolve(): file for file in settings.external_plugins}.values()
    plugins = {file: import_plugin(file) for file in files}
    return {name: _find(name, plugins, columns) for name in settings.reward_funcs}


def _find(name: str, plugins: Mapping[str, ModuleType], columns: Collection[str]) -> Reward:
    found = {file: value for file, module in plugins.items() if callable(value := vars(module).get(name))}
    if (name in BUILT_INS) + len({id(value) for value in found.values()}) > 1:
        owners = ["the built-in rewards"] * (name in BUILT_INS) + list(found)
        raise UserError(f"--reward_funcs {name} is defined in {' and in '.join(owners)}. Rename a plugin's function.")
    if name in BUILT_INS:
        return BUILT_INS[name]()
    if not found:
        raise _unknown(name, plugins)
    file, function = found.popitem()
    if inspect.isclass(function):
        raise UserError(f"--reward_funcs {name} is a class in {file}. Name a function, or an instance of the class.")
    return FunctionReward(name, function, columns)


def _unknown(name: str, plugins: Mapping[str, ModuleType]) -> UserError:
    available = [*BUILT_INS, *(function for module in plugins.values() for function in _own_functions(module))]
    return UserError(
        f"--reward_funcs {name} is not a known reward.{did_you_mean(name, available)} "
        f"Available: {', '.join(available)}. For a function of your own, give its file with --external_plugins."
    )


def _own_functions(module: ModuleType) -> list[str]:
    return [
        name
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__ and not name.startswith("_")
    ]
