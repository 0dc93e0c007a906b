r"""Finds the final answer in a completion or a gold value.

math-verify's own search is not used: outside $...$ it reads 2\sqrt{3} as 2, and it merges boxes that lie far apart.
"""

import re
from decimal import Decimal
from typing import Any

from hybrid_grpo.rewards.prose import formulas, is_prose

_TAGS = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<=\s)([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s$,]|\\[(), ]|\\q?quad|and|or|\\text\{[\sandor,]*\})*")
# Markdown headings start with #### too, but they are followed by words and by more lines.
_HASHES = re.compile(r"####[ \t]*(?:([-$\d][\d,./]*)[ \t\r]*$|([^#\n]+)\s*\Z)", re.MULTILINE)
_ANNOUNCEMENT = re.compile(r"(?:answer\**(?: is\b:?|:)|答案[是为:\uff1a]+)[\s*]*", re.IGNORECASE)
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|。|\n\n|\n(?=[A-Z][a-z])")
_NUMBER_AND_UNIT = re.compile(r"\$?-?\d[\d,./]*(?: [A-Za-z]+){1,2}\.?")


def final_answer(completion: str) -> str | None:
    """Where a completion marks no answer, its last formula counts."""
    text, marked = _narrow(completion)
    if not is_prose(text):
        return text or None
    if announced := _announced(text):
        return announced
    return found[-1] if (found := formulas(text)) else text if marked else None


def gold_answer(value: Any) -> str | None:
    """Stricter than for a completion: the last number of an unmarked solution is too often not its answer."""
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        number = Decimal(str(value))
        return f"{number:f}" if number.is_finite() else None
    if not isinstance(value, str):
        return None
    text, marked = _narrow(value)
    if not re.search(r"\w", text) or _depth(text) != 0:
        return None
    if marked or not is_prose(text) or _NUMBER_AND_UNIT.fullmatch(text):
        return final_answer(value)
    return _announced(text)


def _narrow(text: str) -> tuple[str, bool]:
    """The part that the text marks as its answer, and whether it marks any."""
    text = text.rpartition("</think>")[2]
    tags = _TAGS.match(text, max(text.find("<answer>"), 0))
    if tags:
        text = tags[1]
    if boxed := _last_boxes(text):
        # Words in a box are the answer itself, not prose around it.
        return (rf"\boxed{{{boxed}}}" if is_prose(boxed) else boxed), True
    if hashes := _HASHES.findall(text):
        return "".join(hashes[-1]).strip(), True
    return text.strip(), tags is not None


def _last_boxes(text: str) -> str:
    """What is in the last box, or in the last list of boxes, as with the roots of an equation."""
    contents: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        close = box.end() if box[1] else _closing_brace(text, box.end())
        if close is None:
            break
        if not _BETWEEN_LISTED_BOXES.fullmatch(text, end, box.start()):
            contents = []
        contents.append(box[1] or text[box.end() : close].strip())
        end = close if box[1] else close + 1
    return ", ".join(dict.fromkeys(filter(None, contents)))


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def _depth(text: str) -> int:
    braces = _BRACE.findall(text)
    return braces.count("{") - braces.count("}")


def _announced(text: str) -> str | None:
    """The answer in the last sentence that says "the answer is"."""
    *before, rest = _ANNOUNCEMENT.split(text)
    if not before:
        return None
    sentence = _SENTENCE_END.split(rest)[0].strip()
    if not is_prose(sentence):
        return sentence or None
    found = formulas(sentence)
    if not found:
        return sentence if sentence.isalpha() else None
    return found[-1] if "=" in sentence else found[0]
