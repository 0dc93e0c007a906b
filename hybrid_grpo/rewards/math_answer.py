r"""Finds the final answer in a completion, and compares it with the gold answer.

math-verify compares the answers, but its own search is not used: outside $...$ it reads 2\sqrt{3} as 2, and it merges
boxes that lie far apart.
"""

import logging
import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

from hybrid_grpo.records import Prompt
from hybrid_grpo.rewards.base import describe_row, missing_column

_TEXT_COMMAND = r"\\(?:text\w*|math\w+|mbox|operatorname|begin|end)\s*\{[^{}]*\}"
_BOXED = r"\A\\boxed\{.*\}\Z"
_FUNCTION = r"(?:sqrt|pi|sin|cos|tan|cot|sec|csc|log|ln|exp)\b"
# Two letters are more often a product, such as xy, than a word.
_WORD = (
    rf"(?<![\w\\])(?!{_FUNCTION})"
    r"(?:[A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u024f\u0400-\u04ff]{3,}"
    r"|(?i:a[mnst]|b[ey]|do|go|[hmw]e|i[fnst]|my|no|o[fnr]|so|to|u[ps]))\b"
)
_CJK = r"[\u3000-\u9fff\uac00-\ud7af\uff00-\uffef]+"
# A run of letters next to an operator is a product too, so a word must stand alone or beside another term.
_PROSE = re.compile(rf"\A\W*{_WORD}\W*\Z|{_WORD}[,:.!?*]*\s+[*-]*[\w$\\]|{_WORD}:|[\w$.,%}})]\s+{_WORD}|{_CJK}")
_NOT_WORDS = re.compile(rf"{_BOXED}|{_TEXT_COMMAND}| (?:and|or) ", re.DOTALL)  # "2 and 3" is one answer, a list

# A closing $ follows no space and comes before no digit, which keeps "$5 and $6" as two prices.
# The lengths are bounded because a model that repeats an opening delimiter would make the search quadratic.
_DELIMITED = re.compile(
    r"\$\$(.+?)\$\$|\\\[(.{1,2000}?)\\\]|\\\((.{1,500}?)\\\)|(?<![\\\d])\$([^$\n]*[^$\s])\$(?!\d)", re.DOTALL
)
_BREAK = re.compile(rf"(?:\b[aI] )?{_WORD}(?:['\u2019]\w+)?|{_CJK}|[.!?](?:\s|$)|[;\n]|:\s|\*\*(?!\d)|</?\w+>")

_TAGS = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<=\s)([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s$,]|\\[(), ]|\\q?quad|and|or|\\text\{[\sandor,]*\})*")
# Markdown headings start with #### too, but they are followed by words and by more lines.
_HASHES = re.compile(r"####[ \t]*(?:([-$\d][\d,./]*)[ \t\r]*$|([^#\n]+)\s*\Z)", re.MULTILINE)
_ANNOUNCEMENT = re.compile(r"(?:answer\**(?: is\b:?|:)|答案[是为:\uff1a]+)[\s*]*", re.IGNORECASE)
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|。|\n\n|\n(?=[A-Z][a-z])")
_NUMBER_AND_UNIT = re.compile(r"\$?-?\d[\d,./]*(?: [A-Za-z]+){1,2}\.?")

_PLAIN_NUMBER = re.compile(r"-?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?")
_DECORATION = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]|(?<!\\)\\[,;!]")
_ASSIGNMENT = re.compile(r"\A[A-Za-z] ?= ?")
_FULL_STOP = re.compile(r"(?<!\\right)\.\Z")
# Much longer answers count as wrong: each could take the parser's whole time limit.
_MAX_EXTRA_CHARACTERS = 300
_WORDS = re.compile(r"(?:\\(?:boxed|text\w*)\{)*\(?([^\W\d_]+(?: [^\W\d_]+)*)\)?\}*")

_GOLD_COLUMNS = ("solution", "answer")


def is_prose(text: str) -> bool:
    """Return whether the text has words, and is not just a formula."""
    return bool(_PROSE.search(_NOT_WORDS.sub(" + ", text)))


def formulas(text: str) -> list[str]:
    """Return the formulas in prose, in order: text between math delimiters, and text with a digit between words."""
    found = []
    end = 0
    for match in _DELIMITED.finditer(text):
        found += [*_find_undelimited_formulas(text[end : match.start()]), "".join(match.groups("")).strip()]
        end = match.end()
    return found + _find_undelimited_formulas(text[end:])


def _find_undelimited_formulas(text: str) -> list[str]:
    pieces = (piece.strip(" \t\r,:=*/\"'") for piece in _BREAK.split(text))
    return [_without_stray_bracket(piece) for piece in pieces if re.search(r"\d|\\[a-z]", piece)]


def _without_stray_bracket(piece: str) -> str:
    """Strip an unmatched bracket. Splitting "18 (in all)" at its words leaves "18 (", and "(about 18)" leaves "18)"."""
    piece = piece.rstrip(" (").lstrip(" )")
    return piece.strip("()") if ("(" in piece or "[" in piece) != (")" in piece or "]" in piece) else piece


def final_answer(completion: str) -> str | None:
    """Return the completion's final answer. If it marks no answer, its last formula counts."""
    text, marked = _find_marked_answer(completion)
    if not is_prose(text):
        return text or None
    if announced := _find_announced_answer(text):
        return announced
    return found[-1] if (found := formulas(text)) else text if marked else None


def gold_answer(value: Any) -> str | None:
    """Return the answer in a gold value, or None.

    This is stricter than `final_answer`, because the last number of an unmarked solution is often not its answer.
    """
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        number = Decimal(str(value))
        return f"{number:f}" if number.is_finite() else None
    if not isinstance(value, str):
        return None
    text, marked = _find_marked_answer(value)
    if not re.search(r"\w", text) or _unclosed_braces(text) != 0:
        return None
    if marked or not is_prose(text) or _NUMBER_AND_UNIT.fullmatch(text):
        return final_answer(value)
    return _find_announced_answer(text)


def _find_marked_answer(text: str) -> tuple[str, bool]:
    """Return the part that the text marks as its answer, and whether it marks one."""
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
    """Return the contents of the last box, or of the last list of boxes, as for the roots of an equation."""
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


def _unclosed_braces(text: str) -> int:
    braces = _BRACE.findall(text)
    return braces.count("{") - braces.count("}")


def _find_announced_answer(text: str) -> str | None:
    """Return the answer in the last sentence that says "the answer is"."""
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


def same_answer(gold: str, answer: str) -> bool:
    """Return whether two answers are equal as numbers, words or mathematical expressions."""
    gold, answer = _strip_decoration(gold), _strip_decoration(answer)
    if _PLAIN_NUMBER.fullmatch(gold):
        answer = _ASSIGNMENT.sub("", answer)  # the parser would take "h = 8,000" for a list
    if gold == answer:
        return True
    if _PLAIN_NUMBER.fullmatch(gold) and _PLAIN_NUMBER.fullmatch(answer):
        return _same_number(Decimal(gold.replace(",", "")), Decimal(answer.replace(",", "")))
    gold_words, answer_words = _WORDS.fullmatch(gold), _WORDS.fullmatch(answer)
    if gold_words and answer_words and max(len(gold_words[1]), len(answer_words[1])) > 2:
        # As a product of letters, "east" would equal "seat".
        return gold_words[1].casefold() == answer_words[1].casefold()
    if len(answer) > len(gold) + _MAX_EXTRA_CHARACTERS:
        return False

    from math_verify import verify

    return bool(verify(_parse(gold), _parse(answer), timeout_seconds=None))


def load_parser() -> None:
    """Warm up math-verify, whose first use is slow.

    Its own timeouts are off, because they give a 0 that can't be counted as a failure.
    """
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns of that
    same_answer("1/2", r"\frac{2}{4}")


def _strip_decoration(text: str) -> str:
    text = _DECORATION.sub("", text).replace("\u2212", "-").replace("\u2013", "-").replace("{,}", ",")
    text = _FULL_STOP.sub("", " ".join(text.split()).strip("* ")).strip("* ")
    # In "15 * 23 = 345" the left side is a calculation. SymPy would evaluate the equation to True.
    working, _, result = text.rpartition("=")
    return result.strip() if re.fullmatch(r"[-+*/\u00d7\u00f7=()\d\s.,%]+", working) else text


def _same_number(gold: Decimal, answer: Decimal) -> bool:
    """Compare to six decimal places, as math-verify does, but without treating all tiny numbers as 0."""
    return gold == answer or abs(gold - answer) < min(Decimal("1e-6"), abs(gold) * Decimal("1e-5"))


@lru_cache(maxsize=1024)
def _parse(text: str) -> list[Any]:
    """Return the text's SymPy expression, if it has one, and its normalized LaTeX, which is compared as a string."""
    from math_verify import LatexExtractionConfig, parse

    targets = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(rf"$$\boxed{{{text}}}$$", targets, extraction_mode="first_match", parsing_timeout=None)


def is_right(prompt: Prompt, completion: str) -> bool | None:
    """Return whether the completion's answer is correct, or None if the gold answer can't be parsed."""
    gold = _gold(prompt)
    if gold is None:
        return None
    answer = final_answer(completion)
    return answer is not None and same_answer(gold, answer)


def check_golds(reward: str, prompts: Sequence[Prompt]) -> list[str]:
    """Raise UserError if a row has no gold answer. Returns a notice if some can't be parsed."""
    for prompt in prompts:
        if not _gold_values(prompt):
            raise missing_column(reward, " or ".join(_GOLD_COLUMNS), prompt, "Put the right answer in one.")
    unread = [prompt for prompt in prompts if _gold(prompt) is None]
    if not unread:
        return []
    return [
        f"{reward} can't parse the gold answer in {len(unread)} of {len(prompts)} rows and won't score them. "
        f"The first is {describe_row(unread[0])}: {_gold_values(unread[0])[0]!r:.60}. Put such answers in \\boxed{{}}."
    ]


def _gold(prompt: Prompt) -> str | None:
    return next(filter(None, map(gold_answer, _gold_values(prompt))), None)


def _gold_values(prompt: Prompt) -> list[Any]:
    found = [value for gold in _GOLD_COLUMNS for name, value in prompt.columns.items() if name.strip().lower() == gold]
    verls = prompt.columns.get("reward_model")
    return found or ([verls["ground_truth"]] if isinstance(verls, dict) and "ground_truth" in verls else [])
