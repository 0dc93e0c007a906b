"""Answers that are not mathematics: the letter of a multiple-choice option, and a word or a short phrase."""

import re
from dataclasses import dataclass

from hybrid_grpo.rewards.accuracy.find import (
    ANNOUNCEMENT,
    SENTENCE_END,
    final_answers,
    is_prose,
    last_boxes,
    marked_part,
)

_MARKUP = re.compile(r"\\(?:boxed|text\w*|math\w+|mbox|left|right)\b|\\[()\[\]]|[{}$*`\"\u201c\u201d]")
_LATEX_SPACE = re.compile(r"\\[ ,;:]|\\q?quad|~")

# "A" and "I" are words too, so a word may follow them only if it can't follow an article or a pronoun.
_LABEL = re.compile(
    r"(?i:(?:the )?(?:option|choice|letter|选项) ?)?"
    r"(?!\([a-j]\)(?: ?[+^/]|[-(\w]))"  # a variable, as in (a)(b) and (i)^2
    r"(?:[(\[\uff08](?P<bracketed>[A-Ja-j])[)\]\uff09]|(?P<bare>[A-J])"
    r"(?=\Z|[.:),\u3002\uff0c\uff1a]| [-\u2013\u2014(] ?[^\W\d]{2}"
    r"| (?:because|since|as|is|which)\b|(?<![AI]) [^\W\d]{2}))"
)
_OTHER_LETTER = r"(?:option )?\(?[A-J]\b(?! (?!or\b|and\b|is\b|because\b|since\b)[a-z]|['\u2019])"
_LISTED = re.compile(rf"\)? ?(?:[,/&]|,? ?and) ?{_OTHER_LETTER}| ?\([A-J]\)")
_DISCUSSED = re.compile(rf" (?!because|since)[a-z].*?\b{_OTHER_LETTER}")  # as in "Option A says 5, but C fits"
_ALTERNATIVE = re.compile(rf"\b(?i:or|maybe|perhaps|possibly|could be|might be),? {_OTHER_LETTER}")
_FURTHER_LABEL = re.compile(r"(?<!\S)\(?([A-J])[.):] ")
_DENIAL = re.compile(r"\)? ?(?:is not|isn't|is wrong|is incorrect|can't be|cannot be)\b")
_CHOOSING = re.compile(
    rf"(?i:{ANNOUNCEMENT.pattern}|\b(?:(?:correct|right|best) (?:option|choice)(?: is\b:?|:)"
    r"|(?<!not )(?<!n't )(?:choose|pick|select|go with)\b)[\s*]*)"
    r"|(?<!or )(?<!and )(?<!, )(?=\(?\b[A-J]\)?\** is (?:the )?(?:correct|right|best|answer)\b)"
    r'|(?i:"answer":|\banswer (?:would|must|should) be\b)\s*'
    # A conclusion that is only a letter, as in "So it is B."
    r"|(?:(?<=\w\w[.!])\s+|(?i:\b(?:so|but|thus|therefore|hence|actually),? ))(?i:it is |it's |it must be )?"
    r"(?=[*(]*[A-J][*).]*\s*\Z)"
)

_MAX_WORDS = 6
_PHRASE = re.compile(r"[^\W\d_][\w'\u2019-]*(?:,? [\w&][\w'\u2019-]*|(?<![^\W\d]{4})\. ?[^\W\d_]+)*")
_NO_ANSWER = ("proof", "notfound", "not found", "unknown", "omitted", "null", "nan", "略")  # as datasets mark one
_REASON = re.compile(r",? (?:because|since)\b")
_COPULA = re.compile(r"\b(?:is|are|was|were|it's):? |是")
_YES_OR_NO = ("yes", "no", "true", "false")


@dataclass(frozen=True)
class Choice:
    letter: str
    rest: str  # what follows the letter, such as the option's text


def as_choice(gold: str) -> Choice | None:
    """Return the option that a gold answer such as "C", "(C)" or "C. the mitochondria" names."""
    text = _plain(gold)
    found = re.fullmatch(r"(?i:option )?\(?([A-Ja-j])\)?\.?|\(?([A-J])[.):] (?![A-Z]\.)(.+)", text)
    return Choice((found[1] or found[2]).upper(), found[3] or "") if found else None


def says_choice(gold: Choice, reply: str, is_cut_off: bool) -> bool | None:
    """Return whether the reply chooses this option and no other. None if its answer has the form of no option."""
    text, marked = marked_part(reply)
    parts = last_boxes(text)
    *before, announced = _CHOOSING.split(text)
    is_announced = bool(before) and not parts
    if is_announced and is_cut_off and not marked and not SENTENCE_END.search(announced):
        return False
    choices = [_read_choice(part, is_announced) for part in parts or [announced]]
    if not any(choices):
        return None if not gold.rest else says_phrase(_normalised(gold.rest), reply, is_cut_off)
    if is_cut_off and not (marked or is_announced or len(text) <= 3):  # it may go on to the other options
        return False
    return all(choice and choice.letter == gold.letter and _has_same_text(gold, choice) for choice in choices)


def _read_choice(text: str, is_announced: bool) -> Choice | None:
    """Return the option with which the text starts. Its letter is "?" if the text denies it or offers another."""
    text = _plain(text)
    if not (label := _LABEL.match(text)):
        return None
    letter, rest = (label["bracketed"] or label["bare"]).upper(), text[label.end() :]
    # After "the answer is", the next sentences may explain why the other options are wrong.
    sentence = re.split(r"(?<=.)[.!?] (?!Or\b|Maybe\b|Perhaps\b)", rest)[0]
    others = not is_announced and (
        set(_FURTHER_LABEL.findall(rest)) - {letter} or (label["bare"] and _DISCUSSED.match(rest))
    )
    is_unsure = others or _LISTED.match(rest) or _DENIAL.match(rest) or _ALTERNATIVE.search(sentence)
    return Choice("?" if is_unsure else letter, sentence)


def _has_same_text(gold: Choice, choice: Choice) -> bool:
    """Return False if both give the option's text and these differ, as "E. coli" and "E. faecalis" do."""
    said = _normalised(_REASON.split(choice.rest)[0])
    return not (gold.rest and said) or _normalised(gold.rest) in said


def as_phrase(gold: str) -> str | None:
    """Return a gold answer that is a word or a short phrase, in the form in which those are compared."""
    text = _plain(gold)
    is_sentence = text.endswith(".") and text.count(" ") > 1
    text = text.removesuffix(".")
    if is_sentence or not _PHRASE.fullmatch(text) or text.count(" ") >= _MAX_WORDS:
        return None
    if re.search(r"\d", text) and not re.match(r"[A-Z][a-z]{2}", text):  # "Apollo 11" is a name, and "about 5" is not
        return None
    has_word = any(is_prose(word) for word in text.split() if word not in ("and", "or"))  # unlike "x and y"
    return _normalised(text) if has_word and text.casefold() not in _NO_ANSWER else None


def says_phrase(phrase: str, reply: str, is_cut_off: bool) -> bool:
    """Return whether the reply's answer is this phrase and nothing else, without regard to case."""
    text, marked = marked_part(reply)
    if boxes := last_boxes(text):
        joined = ", ".join(boxes)
        letters = re.sub(r"\\cdot|\\times|[\s,]", "", _plain(joined))  # the gold may be a product, such as mgh
        return phrase in map(_normalised, (joined, letters)) or all(phrase == _normalised(box) for box in boxes)
    if phrase == _normalised(text):
        return True
    if is_cut_off and not marked:
        text = text[: max((end.end() for end in SENTENCE_END.finditer(text)), default=0)]
    *before, announced = ANNOUNCEMENT.split(text)
    sentences = [each for each in SENTENCE_END.split(announced) if each.strip()] or [""]
    if before:
        is_unsure = re.match(r"\s*(?:Or|Maybe|Perhaps)\b", "".join(sentences[1:2]))
        return not is_unsure and any(_is_phrase(phrase, each) for each in (sentences[0], announced))
    if is_cut_off and not marked:
        return False
    if phrase in _YES_OR_NO:  # "Yes, it is." comes first, and must be the only such word
        verdicts = {word.casefold() for word in re.findall(r"(?i)\b(yes|no|true|false)\b(?! \w)", text)}
        if _is_phrase(phrase, re.split(r"[,.!\n]", text)[0]):
            return verdicts <= {phrase, {"yes": "true", "no": "false"}.get(phrase)}
    if all(_is_phrase(phrase, each) for each in final_answers(text) or [""]):  # as in "so we get $\text{east}$"
        return True
    subject, *rest = _COPULA.split(_REASON.split(sentences[-1])[0])
    is_unsure = re.search(r"(?i)\b(?:or|not|maybe|perhaps)\b|n't|不|或", " ".join([subject, *rest[:-1]]))
    return bool(rest) and not is_unsure and _is_phrase(phrase, rest[-1])


def _is_phrase(phrase: str, text: str) -> bool:
    return phrase == _normalised(_REASON.split(text)[0])


def _plain(text: str) -> str:
    """Strip LaTeX's and Markdown's formatting."""
    return " ".join(_MARKUP.sub("", _LATEX_SPACE.sub(" ", text)).split())


def _normalised(text: str) -> str:
    words = re.findall(r"[^\W_]+[+#]*|[-+=<>^/](?=\d)|\A-(?=\w)|\|", _plain(text).casefold())
    return " ".join(words[1:] if words[1:] and words[0] in ("a", "an", "the") else words)
