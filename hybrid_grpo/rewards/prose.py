"""Tells words from mathematics in text that may or may not put its formulas between delimiters."""

import re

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


def is_prose(text: str) -> bool:
    return bool(_PROSE.search(_NOT_WORDS.sub(" + ", text)))


def formulas(text: str) -> list[str]:
    """The formulas in prose, in order: what is between delimiters, and stretches with a digit between words."""
    found = []
    end = 0
    for match in _DELIMITED.finditer(text):
        found += [*_undelimited(text[end : match.start()]), "".join(match.groups("")).strip()]
        end = match.end()
    return found + _undelimited(text[end:])


def _undelimited(text: str) -> list[str]:
    pieces = (piece.strip(" \t\r,:=*/\"'") for piece in _BREAK.split(text))
    return [_without_stray_bracket(piece) for piece in pieces if re.search(r"\d|\\[a-z]", piece)]


def _without_stray_bracket(piece: str) -> str:
    """Cutting "18 (in all)" at its words leaves "18 (", and cutting "(about 18)" leaves "18)"."""
    piece = piece.rstrip(" (").lstrip(" )")
    return piece.strip("()") if ("(" in piece or "[" in piece) != (")" in piece or "]" in piece) else piece
