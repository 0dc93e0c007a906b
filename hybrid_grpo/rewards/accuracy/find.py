r"""Finds the final answer in a completion or in a worked solution.

math-verify compares the answers, but its own search is not used: outside $...$ it reads 2\sqrt{3} as 2, and it merges
boxes that lie far apart.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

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

_THOUGHT_NAME = r"(?:seed:)?think(?:ing)?|thought|reasoning"
_THOUGHT_START = re.compile(rf"<(?:{_THOUGHT_NAME})>|\[THINK\]|<\|begin_of_thought\|>")
_THOUGHT_END = re.compile(rf"</(?:{_THOUGHT_NAME})>|\[/THINK\]|<\|end_of_thought\|>")
_OPENED_BY_TEMPLATE = re.compile(rf"(?:{_THOUGHT_START.pattern})\s*\Z")

_TAGS = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_NEXT_TAGS = re.compile(r"(?:[\s,.]|or|and|maybe)*<answer>(.*?)</answer>", re.DOTALL)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<=\s)([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_LISTED_BOXES = re.compile(r"(?:[\s$,]|\\[(), ]|\\q?quad|and|or|\\text\{[\sandor,]*\})*")
# Markdown headings start with #### too, but they are followed by words and by more lines.
_HASHES = re.compile(r"####[ \t]*(?:([-$\d][\d,./]*)[ \t\r]*$|([^#\n]+)\s*\Z)", re.MULTILINE)
ANNOUNCEMENT = re.compile(r"(?:answer\**(?: is\b:?|:)|答案[是为:\uff1a]+)[\s*]*", re.IGNORECASE)
SENTENCE_END = re.compile(r"(?<!\\)[.!?](?:\s|$)|。|\n\n|\n(?=[A-Z][a-z])")

# The patterns below read the text around a formula. _SPACE is what may stand between a formula and the next word.
_SPACE = r"(?:[\s$*]|\\[()\[\]])*"
_CONTEXT = 200  # characters on each side
_NEGATION_BEFORE = re.compile(
    r"(?:(?:\bnot|n['\u2019]t|\bcannot|\bnever|\bneither|\bnor|\brather than|\binstead of|\banything but)"
    # "Is" needs its subject: "the number that are not is 84" denies nothing.
    r"(?: (?:be|equal|to|think|believe|that|it's|the|(?:it|answer)(?: is)?))*|不是|不等于|\\neq?|≠| !=)"
    rf"{_SPACE}\Z",
    re.IGNORECASE,
)
_NEGATION_AFTER = re.compile(
    rf"{_SPACE},? ?(?:(?:which|that) )?(?:(?:is|was|would be) (?:wrong|incorrect)\b(?! answers)"
    r"|(?:is not|isn['\u2019]t|can['\u2019]t be|cannot be) (?:correct|right|the (?:correct |right |final )?answer))"
)
_DOUBT = r"(?:maybe|perhaps|possibly|alternatively|it (?:could|might|may) (?:also )?be|可能是?)"
_OR = re.compile(
    rf"{_SPACE}(?P<unit>[a-z]+(?: [a-z]+)??)??[\s,.;(*\uff0c]*"
    rf"(?:(?:or(?: else)?|或者?是?)|(?P<doubt>(?:or,? |but |或者?)?{_DOUBT}(?: it is| it's)?)),?{_SPACE}",
    re.IGNORECASE,
)
_ASIDE = re.compile(r"[,(] ?or\b(?! maybe| perhaps| possibly)|alternatively", re.IGNORECASE)
_NEXT_WORD = re.compile(r"(?:[ $*]|\\\))*[a-z]")
_AND = re.compile(rf"{_SPACE}and{_SPACE}")
_BETWEEN = re.compile(rf"\b(?:is|be|lies|somewhere) between{_SPACE}\Z")
_SIMPLE_NUMBER = re.compile(r"(?:[A-Za-z] ?= ?)?\\?\$?-?\d[\d,.]*")


@dataclass(frozen=True)
class _Mention:
    """A formula or a box, and its place in the text."""

    text: str
    start: int
    end: int
    is_boxed: bool = False


def reply_of(prompt: str, completion: str, is_cut_off: bool) -> str:
    """Return what follows the completion's thought, or else a marked answer before it. Empty if the thought never ends.

    A chat template may open the thought at the end of the prompt, so that the completion has no opening tag.
    """
    *thoughts, reply = _THOUGHT_END.split(completion)
    starts_in_thought = _OPENED_BY_TEMPLATE.search(prompt[-100:])
    if thoughts and not reply.strip() and not starts_in_thought:  # a prompt may ask for the answer first
        before, *opened = _THOUGHT_START.split(thoughts[0])
        return before if opened and marked_part(before)[1] else ""
    if not (_THOUGHT_START.search(reply) or (not thoughts and starts_in_thought)):
        return reply
    only_forgot_the_tag = not is_cut_off and reply.rstrip().endswith("</answer>")
    return "<answer>" + reply.rpartition("<answer>")[2] if only_forgot_the_tag else ""


def final_answers(reply: str, is_cut_off: bool = False) -> list[str]:
    """Return the final answer, along with any others that the reply offers in its place. Empty if it has none.

    If it marks or announces no answer, its last formula counts, unless the reply was cut off at the length limit.
    """
    text, marked = marked_part(reply)
    if boxes := last_boxes(text):
        return boxes
    if not is_prose(text):
        return [text] if text else []
    if announced := _announced_answers(text, is_cut_off and not marked):
        return announced
    mentions = _find_formulas(text)
    stated = [each for each in mentions if not _is_denied(text, each)]
    if not stated or (is_cut_off and not marked):
        return []
    return _with_alternatives(text, mentions, mentions.index(stated[-1]))


def marked_part(reply: str) -> tuple[str, bool]:
    """Return the text in <answer> tags or after ####, or else all the text, and whether the reply marks an answer."""
    tags = _TAGS.match(reply, max(reply.find("<answer>"), 0))
    text, parts = reply, []
    while tags:  # pairs that follow each other offer several answers
        parts.append(tags[1].strip())
        text, tags = " or ".join(dict.fromkeys(parts)), _NEXT_TAGS.match(reply, tags.end())
    if any(each.text for each in _find_boxes(text)):
        return text, True
    if hashes := _HASHES.findall(text):
        return "".join(hashes[-1]).strip(), True
    return text.strip(), bool(parts)


def last_boxes(text: str) -> list[str]:
    """Return the contents of the last box that the text doesn't deny, and of the answers that are listed with it."""
    boxes = [each for each in _find_boxes(text) if each.text]
    last = next((each for each in reversed(boxes) if not _is_denied(text, each)), None)
    if last is None:
        return [""] if boxes else []  # which equals no gold answer
    # Only the formulas around this box can be alternatives to it.
    index = boxes.index(last)
    before = _find_formulas(text, max(boxes[index - 1].end if index else 0, last.start - _CONTEXT), last.start)
    after = _find_formulas(text, last.end, min([last.end + _CONTEXT, *(each.start for each in boxes[index + 1 :])]))
    mentions = [*boxes[:index], *before, last, *after]
    # Words in a box are the answer itself, not prose around it.
    return [
        rf"\boxed{{{each}}}" if is_prose(each) else each
        for each in _with_alternatives(text, mentions, index + len(before))
    ]


def announced_sentences(text: str) -> list[str]:
    """Return what follows each "the answer is" or "answer:", up to the end of its sentence."""
    return [SENTENCE_END.split(rest, 1)[0].strip() for rest in ANNOUNCEMENT.split(text)[1:]]


def _announced_answers(text: str, is_cut_off: bool) -> list[str]:
    """Return the answer in the last sentence that says "the answer is", and its alternatives."""
    *before, rest = ANNOUNCEMENT.split(text)
    sentence, *later = SENTENCE_END.split(rest, 1)
    if not before or (is_cut_off and not later):
        return []
    if is_prose(sentence):
        mentions = _find_formulas(rest, 0, len(sentence))
    else:
        mentions = [_Mention(sentence.strip(), 0, len(sentence))] if sentence.strip() else []
    stated = [each for each in mentions if not _is_denied(rest, each)]
    if (mentions and not stated) or _NEGATION_BEFORE.search(before[-1][-60:]):
        # After a denial, only what follows can be the answer.
        return final_answers("".join(later), is_cut_off) or [""]
    if not stated:
        return [sentence.strip()] if sentence.strip().isalpha() else []
    index = mentions.index(stated[-1] if "=" in sentence else stated[0])
    return _with_alternatives(rest, mentions + _find_formulas(rest, len(sentence), len(sentence) + _CONTEXT), index)


def _is_denied(text: str, mention: _Mention) -> bool:
    """Return whether the text says that this is not the answer, as in "not 84" and "84 is wrong"."""
    return bool(
        _NEGATION_BEFORE.search(text[max(mention.start - 60, 0) : mention.start])
        or _NEGATION_AFTER.match(text[mention.end : mention.end + _CONTEXT])
    )


def _with_alternatives(text: str, mentions: list[_Mention], index: int) -> list[str]:
    """Return the text of the mention at `index`, and of its neighbours that "or" and the like join to it."""
    first = last = index
    while first > 0 and _are_alternatives(text, mentions[first - 1], mentions[first]):
        first -= 1
    while last + 1 < len(mentions) and _are_alternatives(text, mentions[last], mentions[last + 1]):
        last += 1
    return list(dict.fromkeys(each.text for each in mentions[first : last + 1]))


def _are_alternatives(text: str, left: _Mention, right: _Mention) -> bool:
    gap, both_boxed = text[left.end : right.start], left.is_boxed and right.is_boxed
    if both_boxed and _BETWEEN_LISTED_BOXES.fullmatch(gap):
        return True
    if len(gap) > 60:
        return False
    if _AND.fullmatch(gap):
        return bool(_BETWEEN.search(text[max(left.start - 60, 0) : left.start]))
    if not (word := _OR.fullmatch(gap)):
        return False
    # A number that starts a phrase is a remark: "120, or 10 dozen" and "18. Alternatively, 9 eggs at $2 give that".
    if not (right.is_boxed or word["unit"]) and _ASIDE.search(gap) and _NEXT_WORD.match(text, right.end):
        return False
    if word["doubt"] or both_boxed:
        return True
    # "Or" also restates: "90 minutes, or 1.5 hours", "2x = 10, or x = 5" and "\boxed{2\sqrt{3}}, or 3.46".
    if word["unit"] and not text[right.end : right.end + 60].lstrip(" $*").startswith(word["unit"]):
        return False
    if _SIMPLE_NUMBER.fullmatch(left.text) and _SIMPLE_NUMBER.fullmatch(right.text):
        return True
    return not any(each.is_boxed or "=" in each.text for each in (left, right))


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


def _find_formulas(text: str, start: int = 0, end: int | None = None) -> list[_Mention]:
    mentions = []
    for formula in filter(None, formulas(text[start:end])):
        found = text.index(formula, start)
        mentions.append(_Mention(formula, found, start := found + len(formula)))
    return mentions


def _find_boxes(text: str) -> Iterable[_Mention]:
    end = 0
    while box := _BOX.search(text, end):
        close = box.end() if box[1] else _closing_brace(text, box.end())
        if close is None:
            return
        end = close if box[1] else close + 1
        yield _Mention(box[1] or text[box.end() : close].strip(), box.start(), end, is_boxed=True)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def unclosed_braces(text: str) -> int:
    braces = _BRACE.findall(text)
    return braces.count("{") - braces.count("}")
