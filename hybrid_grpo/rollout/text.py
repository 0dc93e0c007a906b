"""Turns a completion's tokens into text, and finds the tokens and words that end a completion."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

_ANSWER = "XanswerX"


def completion_text(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], stop_ids: Collection[int]) -> str:
    """Return the text that rewards see. It keeps tags such as <think> and <answer>, even if they are special tokens.

    Stop tokens, padding and the chat template's turn markers are left out. Ids that the tokenizer lacks give no text,
    and a character that was cut short gives U+FFFD.
    """
    special = _special_ids(tokenizer)
    hidden = _marker_ids(tokenizer) | special.intersection(stop_ids)
    return _decode(tokenizer, [token for token in ids if token not in hidden])


def completes_stop_word(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int], words: Sequence[str]) -> bool:
    """Return whether the text of `ids` ends with the token that completes a word. Call this after every token."""
    # A token has at least one byte. The extra token keeps the leading space that some tokenizers strip.
    recent = ids[-max(len(word.encode()) for word in words) - 1 :]
    text = _decode(tokenizer, recent)
    return any(word in text for word in words)


def turn_end_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    """Return the special token that follows the assistant's text in the chat template, if there is one."""
    after = _render(tokenizer, "Hi", _ANSWER, "Go on").partition(_ANSWER)[2].lstrip()
    first = tokenizer.encode(after, add_special_tokens=False)[:1]
    return first[0] if first and first[0] in _special_ids(tokenizer) else None


@lru_cache(maxsize=4)
def _special_ids(tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    added = (number for number, token in tokenizer.added_tokens_decoder.items() if token.special)
    return frozenset([*added, *tokenizer.all_special_ids])


@lru_cache(maxsize=4)
def _marker_ids(tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Return the special tokens that are never part of a message: BOS and its kin, and those around a user's turn."""
    named = tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id
    # With a system turn, since a template's default system prompt may show the tags that it asks for.
    texts = (_render(tokenizer, "Hi", system=system) for system in ("Hi", None))
    around = tokenizer.encode(next(filter(None, texts), ""), add_special_tokens=False)
    return _special_ids(tokenizer).intersection([*named, *around])


def _render(tokenizer: PreTrainedTokenizerBase, *texts: str, system: str | None = None) -> str:
    """Render alternating user and assistant turns. Empty if there is no chat template, or if it refuses them."""
    turns = [{"role": "system", "content": system}] if system else []
    turns += [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
    try:
        return tokenizer.apply_chat_template(turns, tokenize=False)
    except (TemplateError, TypeError, ValueError):
        return ""


def _decode(tokenizer: PreTrainedTokenizerBase, ids: Sequence[int]) -> str:
    return tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
