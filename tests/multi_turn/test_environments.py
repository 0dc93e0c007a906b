"""Tools and environments with TRL's protocol, in episodes whose model says given lines."""

import asyncio
import pickle
import sqlite3
import threading
import time
from functools import partial
from pathlib import Path

import pytest

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.errors import UserError
from hybrid_grpo.plugins.environments import Environments
from hybrid_grpo.plugins.loader import Plugins
from hybrid_grpo.records import Prompt
from hybrid_grpo.rewards.base import RewardContext
from hybrid_grpo.rewards.manager import RewardManager
from tests.multi_turn.scripted import END, NEXT, TOKENIZER, Reciter, call, play_with_tools, spelt, tool_context
from tests.multi_turn.test_call_formats import tokenizer_with

EXAMPLE = Path(__file__).parents[2] / "examples/guess_number.py"


class Tally:
    """Keeps its state in SQLite, which refuses calls from another thread."""

    def __init__(self):
        self.db, self.resets = sqlite3.connect(":memory:"), 0

    def reset(self, start=0, **row):
        self.total, self.row, self.resets = start, row, self.resets + 1
        return f" Start at {start}."

    def add(self, amount: int) -> int:
        """Add to the total.

        Args:
            amount: How much.
        """
        (self.total,) = self.db.execute("select ? + ?", (self.total, amount)).fetchone()
        if self.total > 99:
            raise ValueError("Too much.")
        return self.total

    def get_reward(self):
        return self.total


async def shout(text: str) -> list:
    """Shout.

    Args:
        text: What.
    """
    await asyncio.sleep(0)
    return [{"type": "text", "text": text.upper()}]


def of(factory, *tools):
    return Environments.of(tools, factory)


def scores(environments, group, *functions, **settings):
    given = {function.__name__: function for function in functions}
    context = RewardContext({"environment": environments.name}, given=given, trl_shapes=True, environments=environments)
    manager = RewardManager(RewardSettings(reward_funcs=tuple(given), **settings), context)
    return [score.rewards for score in manager.score([group])[0].scores]


def results(completion):
    return [each["content"] for each in completion.trajectory.messages if each["role"] == "tool"]


def test_an_episode_runs_tools_and_rewards_see_it_as_in_trl():
    environments, first = of(Tally, shout), f"Hm.</think>So.{call('add', amount='2')}{call('shout', text='a')}"
    group = play_with_tools(environments, Reciter(first + END, f"Done.{END}"), size=2, columns={"start": 5, "x": 1})
    assert group.prompt.text.index('"name": "shout"') < group.prompt.text.index('"name": "add"')
    assert group.prompt.text.endswith(f"Hi Start at 5.{END}\n{NEXT}")
    assert not any(name in group.prompt.text for name in ("reset", "get_reward", "self"))
    replies = "<tool_response>\n7\n</tool_response>\n<tool_response>\nA\n</tool_response>"
    assert spelt(group.completions[0]) == f"[{first}{END}]\n<|im_start|>user\n{replies}{END}\n{NEXT}[Done.{END}]"
    seen = {}

    def spy(environments, completions, prompts, **others):
        seen.update(completions=completions, prompts=prompts, environments=environments)
        return [each.row["x"] for each in environments]

    assert scores(environments, group, spy) == [{"spy": 1, "Tally": 7}] * 2
    assert seen["environments"][0] is not seen["environments"][1]
    assert seen["prompts"][0] == [{"role": "user", "content": "Hi Start at 5."}]
    functions = [{"name": "add", "arguments": {"amount": 2}}, {"name": "shout", "arguments": {"text": "a"}}]
    calls = [{"type": "function", "function": function} for function in functions]
    assert seen["completions"][0] == [
        {"role": "assistant", "reasoning_content": "Hm.", "content": "So.", "tool_calls": calls},
        {"role": "tool", "name": "add", "content": "7"},
        {"role": "tool", "name": "shout", "content": "A"},
        {"role": "assistant", "content": "Done."},
    ]
    assert pickle.loads(pickle.dumps(group)) == group  # without the environments, which can't be pickled


def test_mistakes_go_back_to_the_model_and_are_counted(capsys):
    lines = ["<tool_call>{add}</tool_call>", call("reset"), call("add", size=1), call("add", amount=100), "</think>."]
    thought = call("add", amount=1) + "</think>"  # a call in the reasoning is not run
    sampler = Reciter(thought + lines[0] + END, *(line + END for line in lines[1:]))
    (completion,) = play_with_tools(of(Tally), sampler, length=9999).completions
    malformed, unknown, misnamed, raised = results(completion)
    assert malformed.startswith("{'error': 'The tool call is malformed. Write it as: <tool_call>")
    assert (unknown, raised) == ("{'error': 'Tool reset not found.'}", "{'error': 'Too much.'}")
    assert "Wrong arguments: missing a required argument: 'amount'" in misnamed
    assert completion.trajectory.infos == {"num_turns": 5, "num_tool_calls": 4, "num_tool_failures": 4}
    said = capsys.readouterr().err
    assert 'raise ValueError("Too much.")' in said and "TypeError" not in said


@pytest.mark.parametrize(
    ("name", "line", "reply"),
    [
        (
            "qwen3_5_think",
            "</think><tool_call>\n<function=add>\n<parameter=amount>\n3\n</parameter>\n</function>\n</tool_call>",
            "\n<|im_start|>user\n<tool_response>\n3\n</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n",
        ),
        (
            "glm4moe",
            "<tool_call>add\n<arg_key>amount</arg_key>\n<arg_value>3</arg_value>\n</tool_call>",
            "<|observation|>\n<tool_response>\n3\n</tool_response><|assistant|>",
        ),
        (
            "llama3_1",
            '{"name": "add", "parameters": {"amount": 3}}',
            '<|eot_id|><|start_header_id|>ipython<|end_header_id|>\n\n"3"<|eot_id|>'
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_calls_and_results_have_the_format_of_the_models_template(name, line, reply):
    tokenizer = pickle.loads(pickle.dumps(TOKENIZER))
    tokenizer.chat_template, tokenizer.bos_token = tokenizer_with(name).chat_template, "<|endoftext|>"
    episodes = tool_context(of(Tally), tokenizer=tokenizer)
    (completion,) = play_with_tools(None, Reciter(line + END, f"3{END}"), episodes=episodes).completions
    assert spelt(completion) == f"[{line}{END}]{reply}[3{END}]"


def test_schemas_and_observations_count_as_prompt_as_far_as_the_run_has_planned(capsys):
    class Varied(Tally):
        lengths = iter([1, 50] * 3)

        def reset(self, **row):
            super().reset()
            return "x" * next(self.lengths)

    def written(**flags):
        group = play_with_tools(of(Varied), Reciter("a" * 99), size=2, length=30, **flags)
        prompts = [len(group.prompt.ids) + len(each.ids) - each.length for each in group.completions]
        return sorted(each.length for each in group.completions), max(prompts)

    lengths, longest = written()
    assert lengths == [30, 30] and not capsys.readouterr().err
    assert written(room=longest - 10)[0] == [20, 30]
    assert "Raise --max_length" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"line 1.*: the environment Varied made a prompt of .* Raise --max_length"):
        written(room=longest - 30)


def test_an_environment_without_close_is_reused_only_after_it_has_been_scored():
    environments = of(Tally)
    episodes = tool_context(environments)

    def group_of(start):
        return play_with_tools(
            None, Reciter(call("add", amount=1) + END, END), columns={"start": start}, episodes=episodes
        )

    def total(environments, **others):
        return [each.total * 100 + each.resets for each in environments]

    first, second = group_of(1), group_of(2)
    assert scores(environments, first, total) == [{"total": 201, "Tally": 2}]
    assert scores(environments, group_of(3), total) == [{"total": 402, "Tally": 4}]
    assert scores(environments, second, total) == [{"total": 301, "Tally": 3}]


def test_a_row_selects_its_environment_and_only_that_class_scores_it():
    class Quiet:
        async def reset(self, **row):
            self.row = row

        async def get_reward(self):
            return len(self.row)

    def one(completions, **others):
        return [1] * len(completions)

    environments = of({"tally": partial(Tally), "quiet": lambda: Quiet()})
    group = play_with_tools(environments, Reciter(END), columns={"environment": "quiet", "a": 1})
    assert "add" not in group.prompt.text
    assert scores(environments, group, one) == [{"one": 1, "Tally": None, "Quiet": 1}]


def test_get_reward_fails_like_any_reward():
    release = threading.Event()

    class Broken(Tally):
        def get_reward(self):
            while self.total and not release.is_set():
                time.sleep(0.01)
            return 1 / 0

    def one(completions, **others):
        return [1] * len(completions)

    environments = of(Broken)
    group = play_with_tools(environments, Reciter(END))
    with pytest.raises(UserError, match=r"(?s)The reward Broken raised .* line 1.*ZeroDivisionError"):
        scores(environments, group, one)
    assert scores(environments, group, one, reward_on_error="skip") == [{"one": 1, "Broken": None}]
    hung = play_with_tools(environments, Reciter(END), columns={"start": 1}, tool_timeout=1)
    assert scores(environments, hung, one) == [{"one": 1, "Broken": 0}]


class Undocumented(Tally):
    def helper(self, x): ...


class Strict:
    def reset(self, secret): ...


def add():
    """Add."""


@pytest.mark.parametrize(
    ("tools", "factory", "phrase"),
    [
        (shout, None, "Give a list of functions"),
        (None, Strict(), "Give a class"),
        (None, dict, "dict has no reset method"),
        (None, lambda: 1 / 0, "ZeroDivisionError"),
        (None, Undocumented, "Undocumented.helper can't be described"),
        ([shout, shout], None, "Two tools have one name"),
        ([add], Tally, "Tally.add has the name of a function"),
        (None, Strict, "line 1.*: Strict.reset can't take this row"),
        (None, {"a": Tally}, "line 1.*: the column environment is None"),
    ],
)
def test_a_mistake_shows_before_any_episode(tools, factory, phrase):
    with pytest.raises(UserError, match=phrase):
        Environments.of(tools, factory).check([Prompt("data", 0, (), {"prompt": "Hi"}, "", (), "data.jsonl, line 1")])


def test_the_example_game_is_won_by_following_its_hints():
    plugins = Plugins.load((str(EXAMPLE),))
    with pytest.raises(UserError, match="Did you mean GuessNumber"):
        Environments.named("GuessNumbers", plugins)
    environments = Environments.named("GuessNumber", plugins)
    sampler = Reciter(*(call("guess", number=number) + END for number in (4, 6, 5, 5)), END)
    group = play_with_tools(environments, sampler, columns={"secret": 5, "highest": 8, "prompt": ""})
    hints = ["The secret is higher. Tries left: 4.", "The secret is lower. Tries left: 3.", "Correct."]
    assert results(group.completions[0]) == [*hints, "{'error': 'The game is over.'}"]
    assert [each.value for each in environments.rewards()["GuessNumber"].submit([group])] == [1]
