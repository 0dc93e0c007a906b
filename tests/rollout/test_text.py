"""What rewards see of a completion, and where a completion ends."""

import pytest

from hybrid_grpo.rollout.text import completes_stop_word, completion_text, turn_end_id
from tests.support.tiny import tiny_tokenizer

TAGS = ["<think>", "</think>", "<answer>", "</answer>", "[THINK]", "<|begin_of_box|>"]
GLM = "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}{% endfor %}"
GEMMA = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    "<start_of_turn>{{ m.role }}\n{{ m.content }} <end_of_turn>\n{% endfor %}"
)


def tokenizer_with(tokens, template=None):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": tokens}, replace_extra_special_tokens=False)
    tokenizer.chat_template = template or tokenizer.chat_template
    return tokenizer


def test_tags_stay_in_the_text_and_turn_markers_do_not():
    asks_for_tags = "{% if messages[0].role != 'system' %}Use <think>.{% endif %}" + tiny_tokenizer().chat_template
    tokenizer = tokenizer_with([*TAGS, "<stop>"], asks_for_tags)
    text = "[THINK]<think>7</think> <answer><|begin_of_box|>42</answer>."
    ids = tokenizer.encode(f"<|im_start|>{text}<|im_end|><stop>")
    stop_ids = tokenizer.encode("<stop>.")  # an ordinary token that stops a completion keeps its text
    assert completion_text(tokenizer, [*ids, 9999], stop_ids) == text


@pytest.mark.parametrize(
    ("template", "end"),
    [(None, "<|im_end|>"), (GLM, "<|user|>"), (GEMMA, "<end_of_turn>"), ("{{ messages | join('\n') }}", None)],
)
def test_the_end_of_a_turn_comes_from_the_chat_template(template, end):
    tokenizer = tokenizer_with(["<|user|>", "<|assistant|>", "<start_of_turn>", "<end_of_turn>"], template)
    assert turn_end_id(tokenizer) == (end and tokenizer.convert_tokens_to_ids(end))


def test_a_model_without_a_template_has_no_turn_end():
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    assert turn_end_id(tokenizer) is None


@pytest.mark.parametrize("word", ["[end]", "é€", "\n\n", "</answer>", "r>x", "swer"])
def test_a_word_is_found_at_the_token_that_completes_it(word):
    tokenizer = tokenizer_with(TAGS)
    ids = tokenizer.encode("a [en é\n[end] é€\n\n</answer>xyz")
    first = next(end for end in range(len(ids)) if completes_stop_word(tokenizer, ids[: end + 1], ["never", word]))
    assert word in tokenizer.decode(ids[: first + 1]) and word not in tokenizer.decode(ids[:first])
