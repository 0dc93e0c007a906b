"""Tool calls in the formats that real chat templates ask for, and how a row's tools reach the prompt."""

import json
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import pytest

from hybrid_grpo.config.inputs import DataSettings
from hybrid_grpo.data.dataset import PromptMaker
from hybrid_grpo.data.load import DatasetReader, DatasetSpec
from hybrid_grpo.data.store import PromptWriter
from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.data.tool_calls import GLM, HERMES, LLAMA, QWEN_XML, Call, calls_in
from hybrid_grpo.errors import collect_notices
from tests.support.tiny import tiny_tokenizer


def tool(name, **types):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}


RUN = tool("run", code="string", pin="string", times="integer", options="object")
ARGUMENTS = {"code": '    if a < b:\n        print("é")', "pin": "007", "times": 3, "options": {"fast": [1, None]}}
QUESTION = {"role": "user", "content": "Go."}


def tokenizer_with(name):
    """The tiny tokenizer, with a real model's chat template from those that TRL ships."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (Path(find_spec("trl").origin).parent / f"chat_templates/{name}.jinja").read_text()
    tokenizer.bos_token = "<|endoftext|>"
    return tokenizer


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        *((name, HERMES) for name in ("qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507")),
        *((name, QWEN_XML) for name in ("qwen3_coder", "qwen3_5_think", "qwen3_5_nothink")),
        *((name, GLM) for name in ("glm4moe", "glm4_7")),
        *((name, LLAMA) for name in ("llama3_1", "llama3_2")),
    ],
)
def test_a_call_that_the_models_template_writes_is_read_back_unchanged(name, expected):
    tokenizer = tokenizer_with(name)
    template = ChatTemplate(tokenizer, {}, datetime.now(), "auto").with_tools([RUN], "")
    assert template.call_format == expected
    prompt = template.render([QUESTION], "")
    assert prompt == tokenizer.apply_chat_template([QUESTION], [RUN], tokenize=False, add_generation_prompt=True)
    call = {"type": "function", "function": {"name": "run", "arguments": json.dumps(ARGUMENTS)}}
    text = template.render(
        [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], "", add_generation_prompt=False
    )
    turn = text.rpartition("assistant")[2].removeprefix("<|end_header_id|>").removesuffix("<|eot_id|>")
    assert calls_in(turn, template.call_format, [RUN]) == [Call("run", ARGUMENTS)]


@pytest.mark.parametrize("name", ["smollm2", "llama3", "deepseekv3"])
def test_a_template_without_a_known_format_gets_hermes_and_a_notice(name):
    template = ChatTemplate(tokenizer_with(name), {}, datetime.now(), "auto").with_tools([RUN], "")
    with collect_notices() as notices:
        template.notify_about_tool_format()
    assert template.call_format == HERMES and "Hermes" in notices[0]
    assert json.dumps(RUN) in template.render([QUESTION], "")


@pytest.mark.parametrize(("name", "expected"), [("qwen3_coder", QWEN_XML), ("glm4moe", GLM), ("llama3_1", HERMES)])
def test_hermes_reads_the_format_that_its_prompt_asks_for_and_its_own(name, expected):
    template = ChatTemplate(tokenizer_with(name), {}, datetime.now(), "hermes").with_tools([RUN], "")
    assert template.call_format == expected
    assert calls_in('<tool_call>{"name": "f", "arguments": {}}</tool_call>', expected) == [Call("f", {})]


@pytest.mark.parametrize(
    ("call_format", "text", "calls"),
    [
        (
            HERMES,
            'Hm.<tool_call>{"name": </tool_call><tool_call>{"name": "f", "arguments": {}}</tool_call>',
            [None, "f"],
        ),
        (HERMES, "<tool_call></tool_call><tool_call>[1]</tool_call>", [None, None]),
        (QWEN_XML, "<tool_call><function=f><parameter=a>1</tool_call><tool_call><function=g></function>", [None, "g"]),
        (GLM, '<tool_call>{"name": "f"}</tool_call><tool_call>g</tool_call>', [None, "g"]),
        (LLAMA, '{"name": "f", "parameters": {', [None]),
        (LLAMA, '<|python_tag|>{"name": "f", "parameters": {}}', ["f"]),
        (LLAMA, '{"name": "Bob"}', []),
        (LLAMA, 'Write {"name": "f", "parameters": {}}', []),
    ],
)
def test_a_malformed_call_is_told_from_plain_text_and_hides_no_other(call_format, text, calls):
    parsed = map(call_format.parse, call_format.split(text)[1])
    assert [call and call.name for call in parsed] == calls


def prompts_of(rows, tokenizer=None, has_environment=False, **flags):
    settings = DataSettings(**flags)
    maker = PromptMaker(settings, tokenizer or tokenizer_with("qwen2_5"), 9999, has_environment=has_environment)
    reader = DatasetReader(settings)
    source = reader.read(DatasetSpec.parse("", str(rows))) if isinstance(rows, Path) else reader.in_memory("rows", rows)
    with collect_notices() as notices:
        return [prompt.text for prompt in maker.make(source, PromptWriter())], notices


def test_tools_and_calls_from_arrow_have_no_keys_of_other_rows(tmp_path):
    def row(name, key):
        call = {"type": "function", "function": {"name": name, "arguments": {key: "x"}}}
        turns = [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "1"}]
        return {"messages": turns, "schemas": [tool(name, **{key: "string"})]}

    rows, flags = (
        [row("tide", "harbour"), row("stock", "sku")],
        {"agent_template": "auto", "columns": {"schemas": "tools"}},
    )
    table = pytest.importorskip("datasets").Dataset.from_list(rows)
    table.to_parquet(tmp_path / "rows.parquet")
    texts, notices = prompts_of(rows, **flags)
    assert json.dumps(rows[0]["schemas"][0]) in texts[0] and not notices
    assert prompts_of(tmp_path / "rows.parquet", **flags)[0] == prompts_of(table, **flags)[0] == texts
    rows[0]["schemas"][0]["function"]["parameters"]["properties"]["harbour"]["default"] = None
    assert '"default": null' in prompts_of(rows, **flags)[0][0]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({}, "pass --agent_template auto"),
        ({"agent_template": "auto", "use_chat_template": False}, "give the prompt as messages"),
        ({"has_environment": True}, "the environment's tools instead"),
    ],
)
def test_a_tools_column_that_is_not_shown_gets_one_notice(flags, phrase):
    texts, (notice,) = prompts_of([{"prompt": "Go.", "tools": tools} for tools in ([], [RUN], [RUN])], **flags)
    assert phrase in notice and "rows, row 1" in notice and "Does it." not in texts[1]


@pytest.mark.parametrize(
    "prompt",
    ["<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n", [{"role": "user", "content": "[INST] Go. [/INST]"}]],
)
def test_a_rendered_prompt_gets_a_notice_unless_it_is_used_as_it_is(prompt):
    _, (notice,) = prompts_of([{"prompt": "Use <think> tags."}, {"prompt": prompt}, {"prompt": prompt}])
    assert "--use_chat_template false" in notice and "rows, row 1" in notice
    if isinstance(prompt, str):
        assert prompts_of([{"prompt": prompt}], use_chat_template=False) == ([prompt], [])


def test_with_an_environment_a_row_needs_no_prompt():
    rows = [{"secret": 3}, {"prompt": [{"role": "user", "content": ""}]}]
    texts, _ = prompts_of(rows, tiny_tokenizer(), has_environment=True)
    assert texts == ["<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n"] * 2
