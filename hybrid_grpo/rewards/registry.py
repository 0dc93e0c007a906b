"""Builds rewards from the names in --reward_funcs and --reward_model."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from hybrid_grpo.config.rewards import RewardSettings, split_file
from hybrid_grpo.errors import UserError, did_you_mean
from hybrid_grpo.plugins.loader import Plugins
from hybrid_grpo.rewards.base import Classifier, Reward, RewardContext, own_traceback
from hybrid_grpo.rewards.builtin import BUILT_INS, BuiltInReward
from hybrid_grpo.rewards.function import FunctionReward, Signature
from hybrid_grpo.rewards.per_sample import MARK, PluginReward
from hybrid_grpo.rewards.workers import WorkerPool


@dataclass(frozen=True)
class RewardRegistry:
    settings: RewardSettings
    context: RewardContext
    plugins: Plugins
    pool: WorkerPool

    def reward(self, name: str) -> Reward:
        """Build the reward of this name: a script's object, a reward model, a plugin's function or a built-in."""
        given = self.context.given.get(name, Classifier(name) if name in self.settings.reward_model else None)
        if isinstance(given, Classifier):
            from hybrid_grpo.rewards.model import ModelReward  # imports torch

            return ModelReward(name, given, self.settings, self.context)
        if given is not None:
            return FunctionReward(name, given, self.settings, self.context)
        if self.plugins.is_registered(name) or split_file(name):  # as in ms-swift, orms may replace a built-in
            return self._from_plugin(name)
        owners = self.plugins.owners(name)
        if name in BUILT_INS:
            owners = ["the built-in rewards", *owners]
        if len(owners) > 1:
            raise UserError(
                f"--reward_funcs {name} is defined in {' and in '.join(owners)}. Rename a plugin's function."
            )
        if not owners:
            raise self._unknown_reward_error(name)
        return self.pool.add(name, BuiltInReward(name, self.settings)) if name in BUILT_INS else self._from_plugin(name)

    def _from_plugin(self, name: str) -> Reward:
        found = self.plugins.find(name)
        function = self._instantiate(name, found) if inspect.isclass(found) else found
        if not callable(function):
            raise UserError(
                f"--reward_funcs {name} is {found!r:.60}, which can't be called. Give it a __call__ method."
            )
        signature = Signature.of(function)
        if MARK not in signature.named:
            return FunctionReward(
                name, function, self.settings, self.context, first_is_completions=function is not found
            )
        if function is not found:
            raise UserError(f"--reward_funcs {name} is a class that takes {MARK}. Name an instance of it instead.")
        is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        return self.pool.add(name, PluginReward(name, self.plugins.files_of(name), signature, is_async))

    def _instantiate(self, name: str, cls: Callable[..., Any]) -> Any:
        """Instantiate a reward class as ms-swift does: with the settings as `args`, or those that its constructor
        names.
        """
        flags = {**self.context.flags, **self.settings.model_dump(mode="json")}
        signature = Signature.of(cls)
        values = {flag: flags[flag] for flag in signature.named if flags.get(flag) is not None}
        if signature.taken(["args"]):
            values["args"] = SimpleNamespace(**flags)
        try:
            return cls(**values)
        except (Exception, SystemExit) as error:
            raise UserError(f"The class of the reward {name} failed to build:\n{own_traceback(error)}") from error

    def _unknown_reward_error(self, name: str) -> UserError:
        available = [*BUILT_INS, *self.plugins.names()]
        return UserError(
            f"--reward_funcs {name} is not a known reward.{did_you_mean(name, available)} "
            f"Available: {', '.join(available)}. For a function of your own, give its file with --external_plugins, "
            "or write FILE.py:NAME."
        )
