"""A user's batch reward function: its arguments, how it is called, and what happens if it raises."""

import inspect
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.errors import did_you_mean
from hybrid_grpo.plugins.environments import tool_use_of
from hybrid_grpo.plugins.loader import submit_awaitable
from hybrid_grpo.records import Completion, Group, Prompt
from hybrid_grpo.rewards.base import (
    Failure,
    RewardContext,
    RewardError,
    RewardResult,
    call_with_retries,
    check_batch_result,
    describe_exception,
    describe_row,
    finite_numbers,
    list_completions,
    missing_column,
    retry_delays,
    to_reward_result,
)

type Attempt = Callable[[], list[RewardResult]]
_OTHER_ARGUMENTS = ("prompt_id", "request_id", "trainer_state", "log_metric", "log_extra")
# What Python says of completion[0]["content"] and of completion[0].get("content"), if the completion is a string.
_EXPECTED_TURNS = re.compile(r"string indices must be integers|'str' object has no attribute 'get'")


@dataclass(frozen=True)
class Signature:
    """The parameters of a user's function."""

    named: tuple[str, ...]
    required: tuple[str, ...]
    takes_all: bool

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        return cls(
            tuple(p.name for p in named),
            tuple(p.name for p in named if p.default is p.empty),
            any(p.kind is p.VAR_KEYWORD for p in parameters),
        )

    def taken(self, offered: Iterable[str]) -> list[str]:
        """Return the offered argument names that the function accepts."""
        return [name for name in dict.fromkeys(offered) if self.takes_all or name in self.named]

    def check(self, reward: str, prompts: Sequence[Prompt], arguments: Collection[str]) -> None:
        """Raise UserError unless each required parameter is one of `arguments` or a column of every row."""
        columns = [name for name in self.required if name not in arguments]
        for prompt in prompts:
            for name in columns:
                if name not in prompt.columns:
                    fix = (
                        "Add the column, or rename the parameter or give it a default. Besides columns, a function "
                        f"can take {', '.join(arguments)}.{did_you_mean(name, [*prompt.columns, *arguments])}"
                    )
                    raise missing_column(reward, name, prompt, fix)


def call_by_name(function: Callable[..., Any], /, **values: Any) -> Any:
    """Call a function with values by name, even if some of its parameters are positional-only."""
    parameters = inspect.signature(function).parameters.values()
    positional = [values.pop(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_ONLY]
    return function(*positional, **values)


class BatchReward(ABC):
    """A reward that scores a whole batch in the rank's own process, with retries."""

    in_workers = False

    def __init__(self, name: str, settings: RewardSettings) -> None:
        self.name = name
        self._settings = settings

    @abstractmethod
    def begin(self, groups: Sequence[Group]) -> Attempt:
        """Start scoring, and return a function that waits for the results. Only that function raises."""

    def submit(self, groups: Sequence[Group]) -> Iterable[RewardResult]:
        return self._collect(self.begin(groups), groups)

    def _collect(self, attempt: Attempt, groups: Sequence[Group]) -> Iterator[RewardResult]:
        result = call_with_retries(
            self._finish(attempt, groups),
            lambda result: isinstance(result, Failure),
            lambda: self._finish(self.begin(groups), groups),
            retry_delays(self._settings.reward_retries),
        )
        if isinstance(result, Failure) and len(groups) > 1:
            yield from self._score_each_group(groups, result)
        else:
            yield from _outcomes(result, groups)

    def _score_each_group(self, groups: Sequence[Group], failure: Failure) -> Iterator[RewardResult]:
        """Score each group separately, to find the failing rows and keep the other scores.

        A group is never split, because a function may compare its completions.
        """
        for group in groups:
            yield from _outcomes(self._finish(self.begin([group]), [group]), [group])
        if self._settings.reward_on_error == "stop":  # no row fails by itself
            yield RewardResult(failure=failure)

    def _finish(self, attempt: Attempt, groups: Sequence[Group]) -> list[RewardResult] | Failure:
        try:
            return attempt()
        except RewardError:
            raise
        except (Exception, SystemExit) as error:  # a plugin's sys.exit(0) must not look like a finished run
            batch = f"a batch of {len(groups)} rows, the first of them " if len(groups) > 1 else ""
            return describe_exception(self.name, batch + describe_row(groups[0].prompt), error)


def _outcomes(result: list[RewardResult] | Failure, groups: Sequence[Group]) -> list[RewardResult]:
    return [RewardResult(failure=result)] * len(list_completions(groups)) if isinstance(result, Failure) else result


def has_text_prompt(prompt: Prompt) -> bool:
    return isinstance(prompt.columns.get("prompt"), str)


def _reply(completion: Completion) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": completion.text}]


def conversation(prompt: Prompt, completion: Completion) -> list[Any]:
    """Return a copy of the prompt's messages, followed by the completion's."""
    if completion.trajectory:
        return deepcopy([*completion.trajectory.messages])
    return [*deepcopy(prompt.messages), *_reply(completion)]


def _response_ids(_: Prompt, completion: Completion) -> list[Any]:
    """Return the completion's token ids. For an episode, return one list per model message."""
    ids = list(completion.ids)
    return [ids[start:end] for start, end in completion.trajectory.spans] if completion.trajectory else ids


# The list arguments that a function can take, and how to make one entry. They override columns of the same name.
_ENTRIES: dict[str, Callable[[Prompt, Completion], Any]] = {
    "completions": lambda _, completion: completion.text,
    "prompts": lambda prompt, _: prompt.columns["prompt"] if has_text_prompt(prompt) else deepcopy([*prompt.messages]),
    "messages": conversation,
    "completion_ids": lambda _, completion: list(completion.ids),
    "response_token_ids": _response_ids,
    "finish_reason": lambda _, completion: completion.finish_reason,
    "is_truncated": lambda _, completion: completion.finish_reason == "length",
    "dataset": lambda prompt, _: prompt.columns.get("dataset", prompt.dataset),
    "rollout_infos": lambda _, completion: deepcopy(completion.trajectory.infos) if completion.trajectory else {},
}


def _turns(_: Prompt, completion: Completion) -> list[Any]:
    """Return the completion as chat turns. With tools these are all the turns after the prompt, as in TRL."""
    use = tool_use_of(completion)
    return deepcopy(use.turns) if use else _reply(completion)


def _trl_completion(prompt: Prompt, completion: Completion) -> Any:
    return completion.text if has_text_prompt(prompt) and not tool_use_of(completion) else _turns(prompt, completion)


def _trl_prompt(prompt: Prompt, completion: Completion) -> Any:
    return (_prompt_turns if tool_use_of(completion) else _ENTRIES["prompts"])(prompt, completion)


def _prompt_turns(prompt: Prompt, completion: Completion) -> Any:
    use = tool_use_of(completion)
    return deepcopy(use.prompt if use else [*prompt.messages])


def _environment(_: Prompt, completion: Completion) -> Any:
    """Return the episode's environment itself, not a copy."""
    use = tool_use_of(completion)
    return use.environment if use else None


_TRL_ENTRIES = _ENTRIES | {"completions": _trl_completion, "prompts": _trl_prompt}


class FunctionReward(BatchReward):
    """A reward function in the style of TRL or ms-swift, which gets a list for each argument."""

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        settings: RewardSettings,
        context: RewardContext,
        first_is_completions: bool = False,  # ms-swift passes an ORM the completions first, under any name
    ) -> None:
        super().__init__(name, settings)
        self._function, self._context = function, context
        self._signature = Signature.of(function)
        self._entries = dict(_TRL_ENTRIES if context.trl_shapes else _ENTRIES)
        if context.environments or context.flags.get("environment"):  # otherwise a column may have this name
            self._entries["environments"] = _environment
        self._completions = "completions"  # the name of that parameter
        if first_is_completions and self._signature.named and "completions" not in self._signature.named:
            self._completions = self._signature.named[0]
            self._entries[self._completions] = self._entries.pop("completions")
        if settings.reward_completions == "chat":
            self._use_turns()
        elif settings.reward_completions == "text":
            self._entries[self._completions] = _ENTRIES["completions"]
        self._single_values: bool | None = None  # detected on the first batch

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        self._signature.check(self.name, prompts, [*self._entries, *_OTHER_ARGUMENTS])
        return []

    def load(self) -> None:
        pass  # its plugin has been imported

    def begin(self, groups: Sequence[Group]) -> Attempt:
        if self._single_values:
            return self._begin_each(groups)
        attempt = self._begin_call(groups, single_values=False)
        return attempt if self._single_values is False else partial(self._detect_calling_convention, attempt, groups)

    def _detect_calling_convention(self, attempt: Attempt, groups: Sequence[Group]) -> list[RewardResult]:
        """Finish the first call, and find out whether the function needs single values, or completions as turns."""
        try:
            outcomes = attempt()
        except IndexError as error:  # completion[0] of an empty string doesn't show what the function expects
            if self._settings.reward_completions == "auto" and self._expects_turns(groups[0]):
                return self._with_turns(groups, error)
            raise
        except (TypeError, AttributeError) as error:
            if isinstance(error, TypeError):
                self._single_values = False
                with suppress(Exception):
                    return self._with_single_values(groups)
            # No other error counts: `word in completion` also runs on a list of turns, and is always False.
            if self._settings.reward_completions == "auto" and _EXPECTED_TURNS.search(str(error)):
                return self._with_turns(groups, error)
            raise
        self._single_values = False
        return outcomes

    def _expects_turns(self, group: Group) -> bool:
        """Return whether the function, given texts that aren't empty, fails by reading them as chat turns."""
        filled = tuple(replace(completion, text=completion.text or " ") for completion in group.completions)
        try:
            self._begin_call([replace(group, completions=filled)], single_values=False)()
        except Exception as error:
            return bool(_EXPECTED_TURNS.search(str(error)))
        return False

    def _with_single_values(self, groups: Sequence[Group]) -> list[RewardResult]:
        first, *rest = self._begin_each(groups)()
        self._single_values = True
        notice = (
            f"The reward {self.name} raised a TypeError with a list for each column, and works with single values. "
            "So it is called once per prompt, with that row's values."
        )
        return [replace(first, notice=notice), *rest]

    def _with_turns(self, groups: Sequence[Group], error_on_text: Exception) -> list[RewardResult]:
        """Call the function with TRL's shapes, and keep those unless they cause or repeat an error of shape."""
        earlier, self._single_values = dict(self._entries), False
        self._use_turns()
        try:
            first, *rest = self._begin_call(groups, single_values=False)()
        except (TypeError, AttributeError) as error:
            if _EXPECTED_TURNS.search(str(error)) or "list" in str(error):
                self._entries = earlier
                raise error_on_text from None
            raise
        notice = (
            f"The reward {self.name} reads each completion as a list of chat turns, as in TRL, so it gets those and "
            "not strings."
        )
        return [replace(first, notice=notice), *rest]

    def _use_turns(self) -> None:
        """Give the function the prompts and the completions as TRL does for a conversational dataset."""
        self._entries |= {"prompts": _prompt_turns, self._completions: _turns}

    def _begin_each(self, groups: Sequence[Group]) -> Attempt:
        calls = [self._begin_call([group], single_values=True) for group in groups]
        return lambda: [outcome for call in calls for outcome in call()]

    def _begin_call(self, groups: Sequence[Group], single_values: bool) -> Attempt:
        """Call the function. A synchronous function runs now, outside the event loop, so it may start its own loop."""
        log = _Log(self.name, len(list_completions(groups)))
        try:
            result = call_by_name(self._function, **self._arguments(groups, single_values, log))
        except (Exception, SystemExit) as error:
            return partial(_raise, error)
        wait = submit_awaitable(result) if inspect.isawaitable(result) else lambda: result
        return lambda: self._outcomes(wait(), groups, log)

    def _arguments(self, groups: Sequence[Group], single_values: bool, log: "_Log") -> dict[str, Any]:
        """Build the function's arguments. They are copies, so a function that modifies them affects no other call."""
        batch = list_completions(groups)
        columns = [*sorted(self._context.columns), *(name for group in groups for name in group.prompt.columns)]
        places = [(group.id, index) for group in groups for index in range(len(group.completions))]
        others = {
            "prompt_id": [str(group) for group, _ in places],
            "request_id": [f"{group}-{index}" for group, index in places],
            "trainer_state": SimpleNamespace(
                global_step=batch[0][1].policy_version, max_steps=self._context.flags.get("max_steps")
            ),
            "log_metric": log.metric,
            "log_extra": log.extra,
        }

        def value(name: str) -> Any:
            if name in self._entries:
                return [self._entries[name](*pair) for pair in batch]
            if name in columns and single_values:
                return deepcopy(groups[0].prompt.columns.get(name))
            return [deepcopy(prompt.columns.get(name)) for prompt, _ in batch] if name in columns else others[name]

        return {name: value(name) for name in self._signature.taken([*self._entries, *columns, *others])}

    def _outcomes(self, result: Any, groups: Sequence[Group], log: "_Log") -> list[RewardResult]:
        batch = list_completions(groups)
        values = check_batch_result(self.name, result, len(batch))
        outcomes = (
            to_reward_result(self.name, value, describe_row(prompt))
            for value, (prompt, _) in zip(values, batch, strict=True)
        )
        return [log.added_to(outcome, index) for index, outcome in enumerate(outcomes)]


class _Log:
    """Collects what one call reports through TRL's log_metric and log_extra."""

    def __init__(self, reward: str, count: int) -> None:
        self._reward, self._count = reward, count
        self._metrics: dict[str, list[float]] = {}
        self._extras: dict[str, list[Any]] = {}

    def metric(self, name: str, value: float) -> None:
        for key, number in finite_numbers({name: value}).items():
            self._metrics.setdefault(key, []).append(number)

    def extra(self, column: str, values: Any) -> None:
        self._extras.setdefault(column, []).extend(json.loads(json.dumps(list(values), default=_to_json_value)))

    def added_to(self, outcome: RewardResult, index: int) -> RewardResult:
        for column, values in self._extras.items():
            if len(values) != self._count:
                raise RewardError(
                    f"The reward {self._reward} gave log_extra {len(values)} values of {column} for {self._count} "
                    "completions. Give one for each."
                )
        metrics = {name: fmean(values) for name, values in self._metrics.items()}
        extras = {column: values[index] for column, values in self._extras.items()}
        return replace(outcome, metrics={**outcome.metrics, **metrics}, extras=extras)


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _raise(error: BaseException) -> list[RewardResult]:
    raise error
