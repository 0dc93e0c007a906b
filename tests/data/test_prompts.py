import json
import pickle
from datetime import datetime

import pytest
from tokenizers.processors import TemplateProcessing

from hybrid_grpo.config.algorithm import EvaluationSettings
from hybrid_grpo.config.inputs import DataSettings
from hybrid_grpo.data.dataset import PromptMaker, load_splits
from hybrid_grpo.data.load import DatasetReader
from hybrid_grpo.errors import UserError
from tests.support.tiny import tiny_tokenizer


def turn(role, content):
    return {"role": role, "content": content}


HI = turn("user", "hi")


@pytest.fixture
def tokenizer():
    return tiny_tokenizer()


@pytest.fixture
def load(tmp_path, monkeypatch, tokenizer):
    monkeypatch.chdir(tmp_path)

    def load(*rows, limit=1000, dataset=("a.jsonl",), **flags):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        data = DataSettings(dataset=dataset, **flags)
        return load_splits(PromptMaker(data, tokenizer, limit), DatasetReader(data), EvaluationSettings())

    return load


@pytest.mark.parametrize(
    "row",
    [
        {"question": "hi", "answer": "4"},
        {"Problem": "hi"},
        {"query": "hi", "question": None},
        {"instruction": "hi", "input": ""},
        {"prompt": "hi", "question": "other"},
        {"prompt": [HI]},
        {"Conversations": [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]},
        {"question": "hi", "conversations": [{"from": "human", "value": "other"}]},
        {"messages": json.dumps([turn("User", "hi")])},
        {"messages": [HI, turn("assistant", "the worked answer")], "problem": "other"},
        {"messages": [turn("user", [{"type": "text", "text": "hi"}]) | {"tool_calls": None}]},
    ],
)
def test_each_shape_of_row_gives_the_same_prompt_and_keeps_its_columns(load, tokenizer, row):
    [prompt] = load(row).train
    assert prompt.text == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.decode(list(prompt.ids)) == prompt.text
    assert prompt.messages == (HI,)
    assert prompt.columns == row


def test_input_follows_its_instruction(load):
    assert load({"instruction": "add", "input": "1 2"}).train[0].messages == (turn("user", "add\n1 2"),)


def test_earlier_assistant_turns_stay(load):
    chat = [HI, turn("assistant", "hello"), HI]
    assert load({"messages": [*chat, turn("assistant", "bye")]}).train[0].messages == tuple(chat)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a", "label": 1}, "missing or empty. Columns found: text, label"),
        ({"question": "a", "problem": "b"}, "question and problem could each be the prompt"),
        ({"question": {"en": "a"}}, "question must be text"),
        ({"messages": "hi"}, "must be a list of turns"),
        ({"messages": [turn("customer", "hi")]}, "with a role among"),
        ({"messages": [turn("user", [{"type": "image"}])]}, "Write each turn as"),
        ({"messages": [turn("assistant", "hi")]}, "no user turn"),
        ({"question": "\ud83d"}, "half of a character"),
    ],
)
def test_a_row_with_no_usable_prompt_is_named(load, row, message):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{message}"):
        load({"question": "fine"}, row)


def test_a_rows_own_system_prompt_wins_over_the_flag(load):
    rows = {"question": "hi"}, {"messages": [turn("system", "turn"), HI]}, {"question": "hi", "system": "column"}
    assert [prompt.messages for prompt in load(*rows, system=r"one\ntwo").train] == [
        (turn("system", text), HI) for text in ("one\ntwo", "turn", "column")
    ]


def test_a_system_file_is_read_with_its_backslashes(load, tmp_path):
    (tmp_path / "system.txt").write_bytes(b"\xef\xbb\xbfuse \\neq\r\n")
    assert load({"question": "hi"}, system="system.txt").train[0].messages[0] == turn("system", "use \\neq\n")


def test_a_system_prompt_may_be_longer_than_a_file_name(load):
    assert load({"question": "hi"}, system="x" * 500).train[0].messages[0] == turn("system", "x" * 500)


@pytest.mark.parametrize(("file", "message"), [("no.txt", "no such file"), ("a.txt", "empty"), ("a.md", "only .txt")])
def test_a_file_name_never_becomes_the_system_prompt(load, tmp_path, file, message):
    (tmp_path / "a.txt").touch()
    (tmp_path / "a.md").write_text("Be brief.")
    with pytest.raises(UserError, match=f"--system {file}.*{message}"):
        load({"question": "hi"}, system=file)


def test_prompts_over_the_limit_are_dropped_and_counted(load, notices):
    rows = [{"question": "x" * length} for length in (6, 5, 500, 4)]
    template_tokens = 19
    loaded = load(*rows, limit=template_tokens + 5)
    assert [prompt.row for prompt in loaded.train] == [1, 3]
    assert notices == ["Dropped 2 of the 4 prompts of a.jsonl, which have over 24 tokens."]
    with pytest.raises(UserError, match=r"shortest \(a.jsonl, line 4\) has 23. Raise --max_length"):
        load(*rows, limit=template_tokens + 3)


def test_datasets_are_joined_in_order_and_survive_pickling(load, tmp_path, tokenizer):
    (tmp_path / "b.jsonl").write_text('\n{"prompt": "last"}')
    loaded = load(*({"question": row} for row in range(1030)), dataset=("a.jsonl", "b.jsonl"))
    assert [(prompt.dataset, prompt.row, prompt.where) for prompt in loaded.train[-2:]] == [
        ("a.jsonl", 1029, "a.jsonl, line 1030"),
        ("b.jsonl", 0, "b.jsonl, line 2"),
    ]
    assert "1029" in tokenizer.decode(list(loaded.train[-2].ids))
    assert pickle.loads(pickle.dumps(loaded)) == loaded


@pytest.mark.parametrize("written_by_template", [1, 2])
def test_a_template_and_a_tokenizer_that_both_add_bos_give_one(load, tokenizer, written_by_template):
    tokenizer.bos_token = bos = "<|endoftext|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = "{{ bos_token }}" * written_by_template + tokenizer.chat_template
    assert load({"question": "hi"}).train[0].ids.count(tokenizer.bos_token_id) == 1


def test_every_prompt_shows_the_same_moment(load, tokenizer):
    tokenizer.chat_template = "{% if strftime_now is defined %}{{ strftime_now('%Y-%m-%d %H:%M:%S.%f') }}{% endif %}"
    before = datetime.now()
    [text] = {prompt.text for prompt in load(*[{"question": "hi"}] * 5).train}
    assert before <= datetime.fromisoformat(text) <= datetime.now()


@pytest.mark.parametrize(
    ("template", "message"),
    [(None, "--model has no chat template"), ("{{ raise_exception('no system role') }}", "line 1: .*no system role")],
)
def test_a_missing_or_refusing_template_is_explained(load, tokenizer, template, message):
    tokenizer.chat_template = template
    with pytest.raises(UserError, match=message):
        load({"question": "hi"})


@pytest.mark.parametrize("flags", [{"truncation_strategy": "left", "limit": 22}, {"max_prompt_length": 22}])
def test_a_long_prompt_can_lose_its_start_instead(load, tokenizer, notices, flags):
    loaded = load({"question": "hi"}, {"question": "the start, and the end"}, **flags)
    short, long = loaded.train
    assert short == load({"question": "hi"}).train[0]
    assert long.text == "d the end<|im_end|>\n<|im_start|>assistant\n"
    assert list(long.ids) == tokenizer.encode(long.text)
    assert notices == ["Cut the start off 1 of the 2 prompts of a.jsonl, to leave 22 tokens."]


def test_variables_reach_the_template_and_one_that_it_lacks_is_reported(load, tokenizer, notices):
    tokenizer.chat_template += "{% if enable_thinking is false %}<think></think>{% endif %}"
    loaded = load({"question": "hi"}, chat_template_kwargs={"enable_thinking": False, "thinking": False})
    assert loaded.train[0].text == load({"question": "hi"}).train[0].text + "<think></think>"
    [notice] = notices
    assert ": thinking has no effect" in notice
    with pytest.raises(UserError, match="can't set tokenize"):
        load({"question": "hi"}, chat_template_kwargs={"tokenize": True})


def test_without_the_template_a_string_is_tokenized_as_it_is_and_a_chat_is_still_rendered(load, tokenizer):
    tokenizer.bos_token = bos = "<|endoftext|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=f"{bos} $A", special_tokens=[(bos, tokenizer.bos_token_id)]
    )
    plain, marked, chat = load(
        {"prompt": "2+2="}, {"prompt": bos + "2+2="}, {"prompt": [HI]}, use_chat_template=False
    ).train
    assert list(plain.ids) == list(marked.ids) == tokenizer("2+2=")["input_ids"]
    assert chat.text.startswith("<|im_start|>user")
    tokenizer.chat_template = None
    assert load({"prompt": "2+2="}, use_chat_template=False).train[0].ids == plain.ids
    with pytest.raises(UserError, match="no place for --system"):
        load({"prompt": "2+2="}, use_chat_template=False, system="Be brief.")
