"""Tools and environments with TRL's protocol: finds them, describes their tools, and scores `get_reward`."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

from hybrid_grpo.errors import UserError, did_you_mean, notify
from hybrid_grpo.plugins.loader import Plugins, submit_awaitable
from hybrid_grpo.records import Completion, Group, Prompt
from hybrid_grpo.rewards.base import (
    Failure,
    RewardResult,
    describe_exception,
    describe_row,
    list_completions,
    own_traceback,
    to_reward_result,
)

ROUTING_COLUMN = "environment"  # selects a row's environment, if there is a dict of them
_NOT_TOOLS = ("reset", "get_reward", "close")

type Factory = Callable[[], Any]


@dataclass(frozen=True)
class Environments:
    """A run's environment factories, and the tools that every episode has besides its environment's."""

    factories: Mapping[str | None, Factory]  # the key None serves all rows; empty if there are only tools
    tools: tuple[Callable[..., Any], ...] = ()

    @classmethod
    def of(cls, tools: Any, environment_factory: Any) -> "Environments | None":
        """Build it from GRPOTrainer's arguments. Returns None if there are no tools and no factory. Calls neither."""
        if tools is not None and not (isinstance(tools, list | tuple) and all(map(callable, tools))):
            raise UserError(f"tools is {tools!r:.60}. Give a list of functions, with type hints and docstrings.")
        factories = environment_factory
        if not isinstance(factories, Mapping):
            factories = {} if factories is None else {None: factories}
        if not all(map(callable, factories.values())):
            raise UserError(
                f"environment_factory is {environment_factory!r:.60}. Give a class, a function that returns a new "
                "environment, or a dict of those."
            )
        return cls(dict(factories), tuple(tools or ())) if tools or factories else None

    @classmethod
    def named(cls, name: str | None, plugins: Plugins) -> "Environments | None":
        """Look up the value of --environment in the plugins. Returns None for None."""
        if name is None:
            return None
        owners = plugins.owners(name)
        if len(owners) > 1:
            raise UserError(f"--environment {name} is defined in {' and in '.join(owners)}. Rename one of them.")
        if not owners:
            classes = [
                key
                for module in plugins.modules.values()
                for key, value in vars(module).items()
                if inspect.isclass(value)
            ]
            raise UserError(
                f"--environment {name}: no plugin has a class of that name.{did_you_mean(name, classes)} "
                "Give the file that does with --external_plugins."
            )
        return cls({None: vars(plugins.modules[owners[0]])[name]})

    @property
    def name(self) -> str:
        """The value of --environment that stands for a script's objects in messages and in args.json."""
        names = [_name_of(factory) if key is None else str(key) for key, factory in self.factories.items()]
        return "+".join(names or map(_name_of, self.tools))

    @property
    def is_routed(self) -> bool:
        """Whether each row selects its environment by name."""
        return bool(self.factories) and None not in self.factories

    def key_of(self, columns: Mapping[str, Any]) -> str | None:
        """Return the key in `factories` of a row's environment."""
        return columns.get(ROUTING_COLUMN) if self.is_routed else None

    def rewards(self) -> dict[str, "EnvironmentReward"]:
        """Return a reward for each class that has `get_reward`, under the class's name."""
        names = (each.__name__ for each in self._classes if hasattr(each, "get_reward"))
        return {name: EnvironmentReward(name) for name in names}

    def check(self, prompts: Sequence[Prompt]) -> None:
        """Raise UserError if a tool can't be described, or a row doesn't fit its environment."""
        classes = dict(zip(self.factories, self._classes, strict=True))
        for each in classes.values() or [type(None)]:
            tool_schemas(self.tools_of(each))
        resets = {key: _bound_signature(each, "reset") for key, each in classes.items()}
        for prompt in prompts if classes else ():
            if (key := self.key_of(prompt.columns)) not in list(classes):
                raise UserError(
                    f"{describe_row(prompt)}: the column {ROUTING_COLUMN} is {key!r:.40}. Set it to one of "
                    f"environment_factory's keys: {', '.join(map(str, classes))}."
                )
            try:
                resets[key].bind(**self.reset_arguments(prompt.columns))
            except TypeError as error:
                raise UserError(
                    f"{describe_row(prompt)}: {classes[key].__name__}.reset can't take this row ({error}). It gets "
                    f"every column by name ({', '.join(prompt.columns)}), so end its parameters with **kwargs."
                ) from error

    def reset_arguments(self, columns: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in columns.items() if not (self.is_routed and name == ROUTING_COLUMN)}

    def tools_of(self, environment: Any) -> dict[str, Callable[..., Any]]:
        """Return an episode's tools by name: the shared ones, and the public methods of an environment or its class."""
        cls = environment if inspect.isclass(environment) else type(environment)
        tools = {_name_of(tool): tool for tool in self.tools}
        if len(tools) < len(self.tools):
            raise UserError(f"Two tools have one name, among {', '.join(map(_name_of, self.tools))}. Rename one.")
        for name, _ in inspect.getmembers(cls, inspect.isfunction):  # on an instance, this would run its properties
            if name in tools:
                raise UserError(f"{cls.__name__}.{name} has the name of a function in tools. Rename one of them.")
            if not name.startswith("_") and name not in _NOT_TOOLS:
                tools[name] = getattr(environment, name)
        return tools

    @cached_property
    def _classes(self) -> list[type]:
        return [_class_of(factory) for factory in self.factories.values()]


def tool_schemas(tools: Mapping[str, Callable[..., Any]]) -> list[dict[str, Any]]:
    """Describe the tools as JSON schemas, from their type hints and docstrings."""
    from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

    schemas = []
    for name, tool in tools.items():
        try:
            schema = get_json_schema(tool)
        except (DocstringParsingException, TypeHintParsingException, AttributeError, NameError, TypeError) as error:
            raise UserError(
                f"The tool {getattr(tool, '__qualname__', name)} can't be described to the model: {error}. Give it "
                "type hints and a docstring with an Args: section. If it is no tool, start its name with _."
            ) from error
        schemas.append(schema | {"function": schema["function"] | {"name": name}})
    return schemas


def _name_of(function: Any) -> str:
    return getattr(function.func if isinstance(function, partial) else function, "__name__", type(function).__name__)


def _bound_signature(cls: type, method: str) -> inspect.Signature:
    function = inspect.getattr_static(cls, method)
    return inspect.signature(partial(function, None) if inspect.isfunction(function) else getattr(cls, method))


def _class_of(factory: Factory) -> type:
    """Return the class of a factory's environments. If the factory is no class, this builds one and closes it."""
    cls = factory.func if isinstance(factory, partial) else factory
    if not inspect.isclass(cls):
        try:
            environment = factory()
        except (Exception, SystemExit) as error:
            raise UserError(f"The environment {_name_of(factory)} failed to build:\n{own_traceback(error)}") from error
        try:
            if hasattr(environment, "close") and inspect.isawaitable(closing := environment.close()):
                submit_awaitable(closing)()
        except Exception as error:
            notify(f"{type(environment).__name__}.close raised {error!r} when it was called without a reset.")
        cls = type(environment)
    if not callable(getattr(cls, "reset", None)):
        raise UserError(f"The environment {cls.__name__} has no reset method. Add reset(self, **kwargs).")
    return cls


@dataclass
class ToolUse:
    """What rewards get from an episode with tools. It stays on the rank that sampled it: a pickle of it is None."""

    prompt: list[dict[str, Any]] = field(default_factory=list)  # with the first observation
    turns: list[dict[str, Any]] = field(default_factory=list)  # after the prompt, with parsed tool_calls as in TRL
    environment: Any = None
    reward: Any = None  # what get_reward returned or raised, or Unfinished
    release: Callable[[], None] = lambda: None  # call after scoring: then another episode may reuse the environment

    def __reduce__(self) -> tuple[Any, ...]:
        return _nothing, ()


def _nothing() -> None:
    return None


def tool_use_of(completion: Completion) -> ToolUse | None:
    """Return a completion's `ToolUse`, if it is an episode with tools that this rank has sampled."""
    return completion.trajectory.tool_use if completion.trajectory else None


def release_environments(groups: Iterable[Group]) -> None:
    """Let later episodes reuse the environments of these groups, which have been scored."""
    for _, completion in list_completions(groups):
        if use := tool_use_of(completion):
            use.release()


@dataclass(frozen=True)
class EnvironmentReward:
    """The reward that an environment's `get_reward` gave when its episode ended. None for another class's episodes."""

    name: str  # of the class
    in_workers: bool = False

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        return []

    def load(self) -> None:
        pass

    def submit(self, groups: Sequence[Group]) -> Iterable[RewardResult]:
        return [self._result(tool_use_of(each), describe_row(prompt)) for prompt, each in list_completions(groups)]

    def _result(self, use: ToolUse | None, where: str) -> RewardResult:
        if use is None or type(use.environment).__name__ != self.name:
            return RewardResult()
        if isinstance(use.reward, Unfinished):
            late = f"{self.name}.get_reward took over --tool_timeout seconds on {where}."
            return RewardResult(failure=Failure("timeouts", late))
        if isinstance(use.reward, BaseException):
            return RewardResult(failure=describe_exception(self.name, where, use.reward))
        return to_reward_result(self.name, use.reward, where)


class Unfinished:
    """The value of `ToolUse.reward` until `get_reward` returns."""
