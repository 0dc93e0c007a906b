"""Whether two final answers are the same."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

_PLAIN_NUMBER = re.compile(r"-?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?")
_DECORATION = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]|(?<!\\)\\[,;!]")
_ASSIGNMENT = re.compile(r"\A[A-Za-z] ?= ?")
_FULL_STOP = re.compile(r"(?<!\\right)\.\Z")
# A model that rambles would cost the parser its whole time limit, again and again.
_MOST_EXTRA_CHARACTERS = 300
_WORDS = re.compile(r"(?:\\(?:boxed|text\w*)\{)*\(?([^\W\d_]+(?: [^\W\d_]+)*)\)?\}*")


def same_answer(gold: str, answer: str) -> bool:
    gold, answer = _undecorated(gold), _undecorated(answer)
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
    if len(answer) > len(gold) + _MOST_EXTRA_CHARACTERS:
        return False

    from math_verify import verify

    return bool(verify(_parsed(gold), _parsed(answer), timeout_seconds=None))


def load_parser() -> None:
    """The slow first use of math-verify. Its own time limits are off, since they give a 0 that no one can count."""
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns of that
    same_answer("1/2", r"\frac{2}{4}")


def _undecorated(text: str) -> str:
    text = _DECORATION.sub("", text).replace("\u2212", "-").replace("\u2013", "-").replace("{,}", ",")
    text = _FULL_STOP.sub("", " ".join(text.split()).strip("* ")).strip("* ")
    # In "15 * 23 = 345" the left side is working. SymPy would turn the whole into True.
    working, _, result = text.rpartition("=")
    return result.strip() if re.fullmatch(r"[-+*/\u00d7\u00f7=()\d\s.,%]+", working) else text


def _same_number(gold: Decimal, answer: Decimal) -> bool:
    """To six decimal places, as math-verify compares, but without taking all tiny numbers for 0."""
    return gold == answer or abs(gold - answer) < min(Decimal("1e-6"), abs(gold) * Decimal("1e-5"))


@lru_cache(maxsize=1024)
def _parsed(text: str) -> list[Any]:
    """A SymPy expression if the text is one, and its normalised LaTeX, which is compared as a string."""
    from math_verify import LatexExtractionConfig, parse

    targets = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(rf"$$\boxed{{{text}}}$$", targets, extraction_mode="first_match", parsing_timeout=None)
