import sys
from dataclasses import replace
from textwrap import dedent

import pytest

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.rewards.scorer import Scorer
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Completion, Group, Prompt, Score

HI = {"role": "user", "content": "hi"}
FIRST = Prompt("a.jsonl", 0, (HI,), {"prompt": "hi", "tags": ["x"]}, "", (), "a.jsonl, line 1")
SECOND = Prompt("b.jsonl", 2, (HI,), {"messages": [HI], "level": 2}, "", (), "b.jsonl, line 3")
GROUPS = [
    Group(0, FIRST, (Completion((1, 2), (), "stop", "a", 0), Completion((3,), (), "length", "bb", 0))),
    Group(1, SECOND, (Completion((4,), (), "stop", "ccc", 0),)),
]


@pytest.fixture
def scorer(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def scorer(source, *names, weights=None, more=(), columns=()):
        path = tmp_path / "plugin.py"
        path.write_text(dedent(source))
        plugins = tuple(map(str, (path, *more)))
        settings = RewardSettings(reward_funcs=names or ("f",), reward_weights=weights, external_plugins=plugins)
        return Scorer(settings, columns)

    return scorer


def totals(scorer, groups=GROUPS):
    return [score.total for group in scorer.score(groups) for score in group.scores]


def test_a_function_gets_the_arguments_of_both_peers_and_every_column(scorer):
    with pytest.raises(LookupError) as raised:
        scorer("def f(**given): raise LookupError(given)").score(GROUPS)
    assert raised.value.args[0] == {
        "completions": ["a", "bb", "ccc"],
        "prompts": ["hi", "hi", [HI]],
        "messages": [[HI, {"role": "assistant", "content": text}] for text in ("a", "bb", "ccc")],
        "completion_ids": [[1, 2], [3], [4]],
        "response_token_ids": [[1, 2], [3], [4]],
        "finish_reason": ["stop", "length", "stop"],
        "is_truncated": [False, True, False],
        "dataset": ["a.jsonl", "a.jsonl", "b.jsonl"],
        "prompt": ["hi", "hi", None],
        "tags": [["x"], ["x"], None],
        "level": [None, None, 2],
    }


def test_a_function_gets_only_what_its_signature_takes(scorer):
    assert totals(scorer("def f(completions, /, scale=2): return [scale * len(c) for c in completions]")) == [2, 4, 6]


def test_a_column_of_few_rows_is_passed_in_a_batch_that_has_none_of_them(scorer):
    sparse = scorer("def f(**given): return [level is None for level in given['level']]", columns=["level"])
    assert totals(sparse, GROUPS[:1]) == [1, 1]


def test_a_function_cannot_change_the_rows(scorer):
    source = """
        def f(tags, messages):
            tags[0].clear()
            messages[0][0]["content"] = "changed"
            return [0, 0, 0]
    """
    scorer(source).score(GROUPS)
    assert (FIRST.columns["tags"], FIRST.messages[0]["content"]) == (["x"], "hi")


def test_the_total_weighs_the_rewards_that_apply(scorer):
    source = """
        import numpy
        def f(): return [1, None, None]
        def g(): return numpy.array([0.5, 2, numpy.nan])
    """
    scored = scorer(source, "f", "g", weights=(3, -2)).score(GROUPS)
    assert [group.group for group in scored] == GROUPS
    assert [group.scores for group in scored] == [
        (Score({"f": 1, "g": 0.5}, 2), Score({"f": None, "g": 2}, -4)),
        (Score({"f": None, "g": None}, None),),
    ]


def test_no_groups_call_no_function(scorer):
    assert scorer("def f(): raise AssertionError").score([]) == []


def test_async_functions_run_together_on_a_loop_that_lasts(scorer):
    source = """
        import asyncio
        both = asyncio.Barrier(2)
        async def f(completions):
            await asyncio.wait_for(both.wait(), 5)
            return [len(text) for text in completions]
        g = lambda completions: f(completions)
    """
    together = scorer(source, "f", "g")
    assert totals(together) == totals(together) == [2, 4, 6]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("[1.0]", "1 values for 3 completions"),
        ("1.0", "1.0. Return a list"),
        ("[0, 0, float('-inf')]", "-inf for a completion of b.jsonl, line 3"),
        ("[0, '1', 0]", "'1' for"),
        ("[[1], [1], [1]]", r"\[1\] for"),
    ],
)
def test_a_bad_result_names_the_function(scorer, result, message):
    with pytest.raises(UserError, match=f"reward f returned {message}"):
        scorer(f"def f(): return {result}").score(GROUPS)


@pytest.mark.parametrize("keyword", ["def", "async def"])
def test_an_exception_keeps_its_traceback_and_names_the_function(scorer, keyword):
    with pytest.raises(ZeroDivisionError, match="Raised by the reward f") as raised:
        scorer(f"{keyword} f(): return 1 / 0").score(GROUPS)
    assert raised.traceback[-1].path.name == "plugin.py"


def test_the_check_names_the_row_that_lacks_a_required_column(scorer):
    needs_tags = scorer("def f(completions, tags, level=None, **others): pass")
    assert needs_tags.check([FIRST, replace(SECOND, columns={"tags": None})]) == []
    with pytest.raises(UserError, match=r"b.jsonl, line 3: .* f needs the column tags. Columns found: messages, level"):
        needs_tags.check([FIRST, SECOND])


def test_a_plugin_imports_its_neighbours(scorer, tmp_path):
    (tmp_path / "plugin_neighbour.py").write_text("def f(): return [7, 8, 9]")
    assert totals(scorer("from plugin_neighbour import f")) == [7, 8, 9]


@pytest.mark.parametrize(
    ("source", "names", "message"),
    [
        ("def brief(): pass", ["breif"], r"Did you mean brief\? Available: accuracy, format, brief\."),
        ("def f(): pass", ["f", "f"], "f more than once"),
        ("def accuracy(): pass", ["accuracy"], "in the built-in rewards and in .*plugin.py"),
        ("class F: pass", ["F"], "F is a class"),
        ("x = 1\nimport not_installed", ["f"], r"(?s)plugin.py\", line 2.*No module named 'not_installed'"),
        ("x = 1\ndef f(:", ["f"], r"(?s)plugin.py\", line 2.*SyntaxError"),
        ("raise SystemExit(0)", ["f"], "failed to import"),
    ],
)
def test_a_reward_that_cannot_be_loaded_says_why(scorer, source, names, message):
    with pytest.raises(UserError, match=message):
        scorer(source, *names)


def test_a_second_plugin_must_exist_and_may_not_redefine_a_reward(scorer, tmp_path):
    other = tmp_path / "other.py"
    with pytest.raises(UserError, match=r"--external_plugins .*other.py: no such file"):
        scorer("def f(): pass", more=[other])
    other.write_text("def f(): pass")
    with pytest.raises(UserError, match=r"f is defined in .*plugin.py and in .*other.py"):
        scorer("def f(): pass", more=[other])
