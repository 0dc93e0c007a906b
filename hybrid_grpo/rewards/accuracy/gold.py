"""Finds a row's gold answer: chooses the column, and reads the answer in it."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from hybrid_grpo.records import Prompt
from hybrid_grpo.rewards.accuracy.find import (
    announced_sentences,
    final_answers,
    formulas,
    is_prose,
    last_boxes,
    marked_part,
    reply_of,
    unclosed_braces,
)
from hybrid_grpo.rewards.accuracy.words import as_choice, as_phrase
from hybrid_grpo.rewards.base import describe_row, missing_column

_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_NUMBER_AND_UNIT = re.compile(r"\$?-?\d[\d,./]*(?:[eE][-+]?\d+)?(?: [A-Za-z]+){1,2}\.?")
_LIST_OF_STRINGS = re.compile(r"""\[\s*["'].*["']\s*\]""", re.DOTALL)


def gold_answers(prompt: Prompt) -> list[str]:
    """Return the answers that count as right: one, unless the gold is a list. Empty if none can be parsed."""
    return next(filter(None, map(_read_answers, _gold_values(prompt))), [])


def check_golds(reward: str, prompts: Sequence[Prompt]) -> list[str]:
    """Raise UserError if a row has no gold answer. Returns notices of those that can't be parsed, and of lists."""
    unread, several = list[int](), list[int]()
    for index, prompt in enumerate(prompts):
        if not _gold_values(prompt):
            raise missing_column(reward, "solution or answer", prompt, "Put the right answer in one.")
        if (count := len(gold_answers(prompt))) != 1:
            (several if count else unread).append(index)
    notices = []
    if unread:
        first = prompts[unread[0]]
        notices.append(
            f"{reward} can't parse the gold answer in {len(unread)} of {len(prompts)} rows and won't score them. "
            f"The first is {describe_row(first)}: {_gold_values(first)[0]!r:.60}. Put such answers in \\boxed{{}}."
        )
    if several:
        notices.append(
            f"In {len(several)} of {len(prompts)} rows the gold is a list, and {reward} accepts any one answer in it. "
            f'The first is {describe_row(prompts[several[0]])}. If all are needed, write one string, such as "2, 3".'
        )
    return notices


def _gold_values(prompt: Prompt) -> list[Any]:
    """Return the values of the gold columns, best first. One that holds just the answer beats a worked solution."""
    nested = prompt.columns.get("reward_model")  # verl's
    columns = [*prompt.columns.items(), *(nested.items() if isinstance(nested, Mapping) else ())]
    solutions, *others = (
        [value for name, value in columns if str(name).strip().lower() == wanted]
        for wanted in ("solution", "answer", "ground_truth")
    )
    answers = [value for values in others for value in values]
    numbers = [value for value in solutions if _NUMBER.fullmatch(str(value))]
    return [*numbers, *filter(_is_bare, answers), *solutions, *answers]


def _is_bare(value: Any) -> bool:
    if not isinstance(value, str) or _as_list(value):
        return True
    return not is_prose(value) or _is_short_answer(value.strip())


def _is_short_answer(text: str) -> bool:
    """Return whether a text that has words is an answer by itself."""
    return bool(as_phrase(text) or _NUMBER_AND_UNIT.fullmatch(text) or (len(text) < 100 and as_choice(text)))


def _as_list(text: str) -> list[Any]:
    """Parse a list of strings that was saved as text. Numbers in brackets are left alone: [0, 2] is an interval."""
    if _LIST_OF_STRINGS.fullmatch(text := text.strip()):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return list(parse(text))
    return []


def _read_answers(value: Any) -> list[str]:
    values = (isinstance(value, str) and _as_list(value)) or value
    answers = map(_read_answer, values if isinstance(values, list | tuple) else [values])
    return list(dict.fromkeys(filter(None, answers)))


def _read_answer(value: Any) -> str | None:
    """Return the answer in one gold value, or None.

    This is stricter than for a completion, because the last number of an unmarked solution is often not its answer.
    """
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, int | float | Decimal):
        number = Decimal(str(value))
        return f"{number:f}" if number.is_finite() else None
    if not isinstance(value, str):
        return None
    text, marked = marked_part(reply := reply_of("", value, is_cut_off=False))
    if boxes := last_boxes(text):
        return ", ".join(boxes)
    if not re.search(r"\w", text) or unclosed_braces(text) != 0:
        return None
    sentences = announced_sentences(text)
    if not sentences and not _NUMBER_AND_UNIT.fullmatch(text) and _is_short_answer(text):
        return text
    if marked or not is_prose(text) or _NUMBER_AND_UNIT.fullmatch(text):
        return ", ".join(final_answers(reply)) or (text if marked else None)
    found = {_read_announced(sentence) for sentence in sentences} - {None}
    return found.pop() if len(found) == 1 else None


def _read_announced(sentence: str) -> str | None:
    """Return the answer that follows "the answer is", unless the sentence has several numbers to choose from."""
    if not is_prose(sentence) or sentence.isalpha() or as_choice(sentence):
        return sentence or None
    found = formulas(sentence)
    return found[-1] if len(found) == 1 or (found and "=" in found[-1]) else None
