"""Compares two numbers or mathematical expressions."""

import logging
import re
from decimal import Decimal
from functools import lru_cache
from typing import Any

_PLAIN_NUMBER = re.compile(r"-?(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?")
_DECORATION = re.compile(r"\\?\$|(?<!\\)\\[()\[\]]|(?<!\\)\\[,;!]")
_ASSIGNMENT = re.compile(r"\A[A-Za-z] ?= ?")
_FULL_STOP = re.compile(r"(?<!\\right)\.\Z")
# Much longer answers count as wrong: each could take the parser's whole time limit.
_MAX_EXTRA_CHARACTERS = 300

_SUPERSCRIPTS = re.compile("[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_FROM_SUPERSCRIPT = str.maketrans("⁺⁻⁰¹²³⁴⁵⁶⁷⁸⁹", "+-0123456789")
_TIMES_TEN = re.compile(
    r"(-?\d+(?:\.\d+)?) ?(?:\\times|\\cdot|[*x\u00d7\u00b7]) ?10 ?(?:\^|\*\*) ?[{(]? ?([-+]?\d{1,3}) ?[})]?"
)
_E_NOTATION = re.compile(r"(?<![\w.])(\d+(?:\.\d+)?)[eE]([-+]?\d{1,3})(?![\w.^])")
_MAY_BE_EULER = re.compile(r"(?<![\w.])\d+e[-+]\d(?!\d)")  # as in 2e-1
# math-verify drops words, as if they were units.
_DENIAL_OR_HEDGE = re.compile(r"(?<![\w\\])(?:not|maybe|perhaps|possibly)\b", re.IGNORECASE)
_TINY, _RELATIVE_TOLERANCE = 1e-3, 1e-5


def same_answer(gold: str, answer: str) -> bool:
    """Return whether two answers are equal as numbers or as mathematical expressions."""
    gold, answer = _strip_decoration(gold), _strip_decoration(answer)
    if gold == answer:
        return True
    if (number := _to_number(gold)) is not None:
        answer = _ASSIGNMENT.sub("", answer)  # the parser would take "h = 8,000" for a list
        if (other := _to_number(answer)) is not None:
            return _same_number(number, other)
    if not answer or len(answer) > len(gold) + _MAX_EXTRA_CHARACTERS:
        return False
    if _DENIAL_OR_HEDGE.search(answer) and not _DENIAL_OR_HEDGE.search(gold):
        return False
    if _same_expression(*(_E_NOTATION.sub(r"\1 \\times 10^{\2}", text) for text in (gold, answer))):
        return True
    return any(map(_MAY_BE_EULER.search, (gold, answer))) and _same_expression(
        *(re.sub(r"(?<=\d)e(?=[-+])", " e ", text) for text in (gold, answer))
    )


def load_parser() -> None:
    """Warm up math-verify, whose first use is slow.

    Its own timeouts are off, because they give a 0 that can't be counted as a failure.
    """
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns of that
    same_answer("1/2", r"\frac{2}{4}")


def _strip_decoration(text: str) -> str:
    text = _DECORATION.sub("", text).replace("\u2212", "-").replace("\u2013", "-").replace("{,}", ",")
    text = _SUPERSCRIPTS.sub(lambda power: f"^{{{power[0].translate(_FROM_SUPERSCRIPT)}}}", text)
    text = _FULL_STOP.sub("", " ".join(text.split()).strip("* ")).strip("* ")
    # In "15 * 23 = 345" the left side is a calculation. SymPy would evaluate the equation to True.
    working, _, result = text.rpartition("=")
    return result.strip() if re.fullmatch(r"[-+*/\u00d7\u00f7=()\d\s.,%]+", working) else text


def _to_number(text: str) -> Decimal | None:
    """Return the exact value of a plain number, which may be in scientific notation."""
    if scientific := _TIMES_TEN.fullmatch(text):
        return Decimal("e".join(scientific.groups()))
    return Decimal(text.replace(",", "")) if _PLAIN_NUMBER.fullmatch(text) else None


def _same_number(gold: Decimal, answer: Decimal) -> bool:
    """Compare to six decimal places, as math-verify does, but without treating all tiny numbers as 0."""
    return gold == answer or abs(gold - answer) < min(Decimal("1e-6"), abs(gold) * Decimal(_RELATIVE_TOLERANCE))


def _same_expression(gold: str, answer: str) -> bool:
    from math_verify import verify

    golds, answers = _parse(gold), _parse(answer)
    return bool(verify(golds, answers, timeout_seconds=None)) and _same_tiny_values(golds[0], answers[0])


def _same_tiny_values(gold: Any, answer: Any) -> bool:
    """Compare the tiny values in two expressions by their ratio. math-verify rounds, so that to it they are all 0."""
    import sympy

    golds, answers = _tiny_values(gold), _tiny_values(answer)
    if isinstance(gold, sympy.Tuple | sympy.MatrixBase) and type(gold) is type(answer):  # here the order counts
        return len(golds) == len(answers) and all(map(_is_close, golds, answers))
    return all(any(_is_close(one, other) for other in answers) for one in golds) and all(
        any(_is_close(one, other) for one in golds) for other in answers
    )


def _is_close(gold: Any, answer: Any) -> bool:
    return bool(abs(gold - answer) < abs(gold) * _RELATIVE_TOLERANCE)


def _tiny_values(expression: Any) -> list[Any]:
    """Return the values near 0 of an expression, or of the parts of a set, a tuple, an equation or a matrix."""
    import sympy

    if isinstance(expression, sympy.MatrixBase):
        return [value for part in expression.flat() for value in _tiny_values(part)]
    if not isinstance(expression, sympy.Expr) or isinstance(expression, sympy.MatrixExpr):
        return [value for part in getattr(expression, "args", ()) for value in _tiny_values(part)]
    # A variable gets an arbitrary value, so that a tiny coefficient shows.
    value = expression.xreplace(dict.fromkeys(expression.free_symbols, sympy.Rational(103, 97)))
    if value.atoms(sympy.Integral, sympy.Sum, sympy.Product, sympy.Limit, sympy.Derivative):
        return []
    size = abs(value := value.doit().evalf(30))
    # An expression that cancels to 0 leaves a rounding error, which SymPy marks as not comparable.
    return [value] if size.is_comparable and 0 < size < _TINY else []


@lru_cache(maxsize=1024)
def _parse(text: str) -> list[Any]:
    """Return the text's SymPy expression, if it has one, and its normalized LaTeX, which is compared as a string."""
    from math_verify import LatexExtractionConfig, parse

    targets = [LatexExtractionConfig(boxed_match_priority=0)]
    return parse(rf"$$\boxed{{{text}}}$$", targets, extraction_mode="first_match", parsing_timeout=None)
