import json
from datetime import datetime
from itertools import groupby

import pytest

from hybrid_grpo.config.inputs import DataSettings
from hybrid_grpo.data.load import DatasetReader
from hybrid_grpo.data.sft import load_sft_dataset
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.errors import UserError
from tests.support.tiny import TEMPLATE, tiny_tokenizer

ASKED = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
# As reasoning models' templates do, these drop an answer's thoughts, and open the next answer's.
FORGETFUL = TEMPLATE.replace("turn['content']", "turn['content'].split('</think>')[-1]")
THINKING = FORGETFUL + "{% if add_generation_prompt %}<think>{% endif %}"


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


@pytest.fixture
def load(tmp_path, notices):
    def load(*rows, limit=1000, template=TEMPLATE, **flags):
        """The rows as text, cut where the mask changes: so every second piece is learnt."""
        (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        tokenizer = tiny_tokenizer()
        tokenizer.chat_template = template
        notices.clear()
        loaded = load_sft_dataset(
            [str(path)],
            DatasetReader(DataSettings(**flags)),
            ChatTemplate(tokenizer, {}, datetime.now()),
            [tokenizer.eos_token_id],
            limit,
        )
        texts = []
        for row in loaded.rows:
            assert row.loss_mask[0]
            runs = groupby(zip(row.ids, row.loss_mask, strict=True), key=lambda pair: pair[1])
            pieces = [row.prompt_ids, *([token for token, _ in run] for _, run in runs)]
            texts.append([tokenizer.decode(list(piece)) for piece in pieces])
        return texts, tuple(notices)

    return load


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat("hi", "hello"), "answer": "other"},
        {"question": "hi", "answer": "other", "solution": "hello"},
        {"instruction": "hi", "output": "hello"},
        {"prompt": chat("hi"), "completion": chat("", "hello")[1:]},
    ],
)
def test_the_answer_is_learnt_with_its_stop_token(load, row):
    assert load(row) == ([[ASKED, "hello<|im_end|>"]], ())


def test_every_answer_of_a_conversation_is_learnt_and_the_whole_is_the_templates_text(load):
    messages = chat("hi", "one", "hi", "two", "hi", "three")
    [pieces], _ = load({"messages": messages}, system="Be brief.")
    assert pieces[1::2] == ["one<|im_end|>", "two<|im_end|>", "three<|im_end|>"]
    whole = tiny_tokenizer().apply_chat_template(
        [{"role": "system", "content": "Be brief."}, *messages], tokenize=False
    )
    assert "".join(pieces) == whole.rstrip()


@pytest.mark.parametrize(
    ("template", "opened", "answer"),
    [
        (FORGETFUL, "", "<think>hm</think>so"),
        (THINKING, "<think>", "<think>hm</think>so"),
        (THINKING, "<think>", "hm</think>so"),
    ],
    ids=["forgetful", "opened twice", "opened once"],
)
def test_reasoning_is_learnt_even_if_the_template_would_drop_it(load, template, opened, answer):
    [pieces], _ = load({"messages": chat("hi", answer, "hi", answer)}, template=template)
    said = "<think>hm</think>so<|im_end|>".removeprefix(opened)
    assert pieces == [ASKED + opened, said, "\n" + ASKED + opened, said]


def test_a_plain_row_gets_the_tokenizers_end_token(load):
    assert load({"prompt": "2+2=", "completion": 4}, use_chat_template=False)[0] == [["2+2=", "4<|im_end|>"]]


def test_a_row_that_is_too_long_is_dropped_and_one_with_no_answer_is_refused(load):
    rows = {"prompt": "hi", "response": "yes"}, {"prompt": "hi", "response": "yes!"}
    texts, [notice] = load(*rows, limit=25)
    assert (len(texts), notice[:22]) == (1, "Dropped 1 of the 2 row")
    with pytest.raises(UserError, match="every row has over 24 tokens"):
        load(*rows, limit=24)
    with pytest.raises(UserError, match=r"a\.jsonl, line 2: there is no answer"):
        load(rows[0], {"messages": chat("hi", "one", "hi")})
