"""The Hermes format, and the calculator example."""

import json
import runpy
import sys
from datetime import datetime
from pathlib import Path

import pytest

from hybrid_grpo.data.template import ChatTemplate
from hybrid_grpo.data.tool_calls import Call, calls_in
from hybrid_grpo.data.tools import as_plain_turns
from hybrid_grpo.errors import UserError
from hybrid_grpo.plugins import swift
from hybrid_grpo.plugins.loader import Plugins
from tests.multi_turn.scripted import END, NEXT, Reciter, play, spelt
from tests.support.tiny import TEMPLATE, tiny_tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples/calculator.py"


def block(text):
    return f"<tool_call>\n{text}\n</tool_call>"


def calculation(expression):
    return block(json.dumps({"name": "calculator", "arguments": {"expression": expression}}))


@pytest.fixture(scope="module")
def example():
    return Plugins.load((str(EXAMPLE),))


@pytest.mark.parametrize(
    ("text", "calls"),
    [
        (block('{"name": "f", "arguments": {"é": 1}}') * 2, [("f", {"é": 1})] * 2),
        (
            block('{"name": "f"}') + block("{") + "<tool_call>" + block('{"name": "g", "arguments": "{}"}'),
            [("g", "{}")],
        ),
        ("Action: f\nAction Input: 1 + 1\nObservation: 3", [("f", "1 + 1")]),
        (block("[" * 100_000) + block("4"), []),
    ],
    ids=["two", "malformed ones are skipped", "ReAct", "none"],
)
def test_calls_are_read(text, calls):
    assert calls_in(text) == [Call(*call) for call in calls]


def test_tools_are_described_by_the_models_template_where_it_can():
    tokenizer, messages = tiny_tokenizer(), [{"role": "system", "content": "S"}, {"role": "user", "content": "U"}]

    def rendered(tools, agent_template="hermes"):
        return ChatTemplate(tokenizer, {}, datetime.now(), agent_template).with_tools(tools, "row").render(messages, "")

    line = '{"type": "function", "function": {"name": "f"}}'
    assert rendered([{"name": "f"}]).startswith("<|im_start|>system\nS\n\n# Tools\n")
    assert f"<tools>\n{line}\n</tools>" in rendered(f"[{line}]") == rendered([{"name": "f"}])
    assert rendered([{"name": "f"}], None) == rendered(None)
    with pytest.raises(UserError, match="row: tools is"):
        rendered("calculator")
    tokenizer.chat_template = "<tools>{{ tools[0] | tojson }}" + TEMPLATE
    assert rendered([{"name": "f"}]).startswith(f"<tools>{line}<|im_start|>system\nS<|im_end|>")


def test_a_rows_own_calls_become_text():
    call = {"function": {"name": "f", "arguments": '{"a": 1}'}}
    (turn,) = as_plain_turns([{"role": "assistant", "content": "Hm.", "tool_calls": [call]}])
    assert turn == {"role": "assistant", "content": "Hm.\n" + block('{"name": "f", "arguments": {"a": 1}}')}


def test_the_calculator_answers_its_own_problems(example, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["calculator.py", str(tmp_path / "sums.jsonl"), "--rows", "1"])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    row = json.loads((tmp_path / "sums.jsonl").read_text())
    calls = calculation(row["prompt"].removeprefix("What is ").removesuffix("?")) + calculation("1/0")
    sampler = Reciter(calls + END, f"Done.{END}")
    group = play(swift.multi_turns["calculator"], sampler, agent_template="hermes", columns=row)
    (completion,) = group.completions
    assert '"name": "calculator"' in group.prompt.text
    results = (f"<tool_response>\n{text}\n</tool_response>" for text in (row["solution"], "Error: division by zero."))
    assert spelt(completion) == f"[{calls}{END}]\n<|im_start|>user\n{'\n'.join(results)}{END}\n{NEXT}[Done.{END}]"
    assert example.find("used_calculator")([completion.trajectory.infos, {}]) == [1, 0]


@pytest.mark.parametrize(
    "expression", ["abs(-1)", "9**9**9", "'a' * 9", "1 +", "1e999", "1e300 * 1e300 / 7", "(" * 199, "1+" * 200, "\0", 4]
)
def test_the_calculator_does_nothing_but_arithmetic(example, expression):
    calculate = example.find("calculate")
    assert calculate("calculator", json.dumps({"expression": expression})).startswith("Error")
    assert calculate("calculator", '{"expression": " -(0.1 + 0.2) / 4"}') == "-0.075"
