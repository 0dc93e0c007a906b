"""A user's function of a batch, called with ms-swift's and TRL's keyword arguments."""

import inspect
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import partial
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.rewards.awaiting import begin
from hybrid_grpo.rewards.batch import Attempt, BatchReward
from hybrid_grpo.rewards.results import finite_numbers, listed, outcome_of
from hybrid_grpo.rewards.reward import Outcome, RewardContext, RewardError, pairs, place
from hybrid_grpo.rewards.signature import Signature, call_by_name
from hybrid_grpo.runtime.records import Completion, Group, Prompt


def has_text_prompt(prompt: Prompt) -> bool:
    return isinstance(prompt.columns.get("prompt"), str)


def _reply(completion: Completion) -> list[dict[str, str]]:
    return [{"role": "assistant", "content": completion.text}]


def conversation(prompt: Prompt, completion: Completion) -> list[Any]:
    if completion.trajectory:
        return deepcopy([*completion.trajectory.messages])
    return [*deepcopy(prompt.messages), *_reply(completion)]


def _response_ids(_: Prompt, completion: Completion) -> list[Any]:
    """Of an episode, a list for each message of the model's."""
    ids = list(completion.ids)
    return [ids[start:end] for start, end in completion.trajectory.spans] if completion.trajectory else ids


# One entry of each list that a function can ask for. These hide columns of the same name.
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
_TRL_ENTRIES = _ENTRIES | {
    "completions": lambda prompt, completion: completion.text if has_text_prompt(prompt) else _reply(completion)
}
_OTHERS = ("prompt_id", "request_id", "trainer_state", "log_metric", "log_extra")


class FunctionReward(BatchReward):
    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        settings: RewardSettings,
        context: RewardContext,
        first_is_completions: bool = False,  # whatever it is named, as ms-swift calls an ORM
    ) -> None:
        super().__init__(name, settings)
        self._function, self._context = function, context
        self._signature = Signature.of(function)
        self._entries = dict(_TRL_ENTRIES if context.trl_shapes else _ENTRIES)
        if first_is_completions and self._signature.named and "completions" not in self._signature.named:
            self._entries[self._signature.named[0]] = self._entries.pop("completions")
        self._single_values: bool | None = None  # settled by the first batch

    def check(self, prompts: Sequence[Prompt]) -> list[str]:
        self._signature.check(self.name, prompts, [*self._entries, *_OTHERS])
        return []

    def load(self) -> None:
        pass  # its plugin has been imported

    def begin(self, groups: Sequence[Group]) -> Attempt:
        if self._single_values:
            return self._begin_each(groups)
        whole = self._begin_call(groups, single_values=False)
        return whole if self._single_values is False else partial(self._settle, whole, groups)

    def _settle(self, whole: Attempt, groups: Sequence[Group]) -> list[Outcome]:
        """Some functions are written as if a column were one value, and not a list."""
        try:
            outcomes = whole()
        except TypeError:
            self._single_values = False
            with suppress(Exception):
                return self._with_single_values(groups)
            raise
        self._single_values = False
        return outcomes

    def _with_single_values(self, groups: Sequence[Group]) -> list[Outcome]:
        first, *rest = self._begin_each(groups)()
        self._single_values = True
        notice = (
            f"The reward {self.name} raised a TypeError with a list for each column, and works with single values. "
            "So it is called once per prompt, with that row's values."
        )
        return [replace(first, notice=notice), *rest]

    def _begin_each(self, groups: Sequence[Group]) -> Attempt:
        calls = [self._begin_call([group], single_values=True) for group in groups]
        return lambda: [outcome for call in calls for outcome in call()]

    def _begin_call(self, groups: Sequence[Group], single_values: bool) -> Attempt:
        """A plain function runs now, outside the event loop, so it is free to start one of its own."""
        log = _Log(self.name, len(pairs(groups)))
        try:
            result = call_by_name(self._function, **self._arguments(groups, single_values, log))
        except (Exception, SystemExit) as error:
            return partial(_raise, error)
        wait = begin(result) if inspect.isawaitable(result) else lambda: result
        return lambda: self._outcomes(wait(), groups, log)

    def _arguments(self, groups: Sequence[Group], single_values: bool, log: "_Log") -> dict[str, Any]:
        """Copies, so that a function which edits its arguments changes nothing for the next one or the next epoch."""
        batch = pairs(groups)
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

    def _outcomes(self, result: Any, groups: Sequence[Group], log: "_Log") -> list[Outcome]:
        batch = pairs(groups)
        values = listed(self.name, result, len(batch))
        outcomes = (
            outcome_of(self.name, value, place(prompt)) for value, (prompt, _) in zip(values, batch, strict=True)
        )
        return [log.added_to(outcome, index) for index, outcome in enumerate(outcomes)]


class _Log:
    """What one call reports through TRL's log_metric and log_extra."""

    def __init__(self, reward: str, count: int) -> None:
        self._reward, self._count = reward, count
        self._metrics: dict[str, list[float]] = {}
        self._extras: dict[str, list[Any]] = {}

    def metric(self, name: str, value: float) -> None:
        for key, number in finite_numbers({name: value}).items():
            self._metrics.setdefault(key, []).append(number)

    def extra(self, column: str, values: Any) -> None:
        self._extras.setdefault(column, []).extend(json.loads(json.dumps(list(values), default=_plain)))

    def added_to(self, outcome: Outcome, index: int) -> Outcome:
        for column, values in self._extras.items():
            if len(values) != self._count:
                raise RewardError(
                    f"The reward {self._reward} gave log_extra {len(values)} values of {column} for {self._count} "
                    "completions. Give one for each."
                )
        metrics = {name: fmean(values) for name, values in self._metrics.items()}
        extras = {column: values[index] for column, values in self._extras.items()}
        return replace(outcome, metrics={**outcome.metrics, **metrics}, extras=extras)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _raise(error: BaseException) -> list[Outcome]:
    raise error
