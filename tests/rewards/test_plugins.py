from dataclasses import replace

import pytest
from pydantic import ValidationError

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.errors import UserError
from hybrid_grpo.records import Score
from hybrid_grpo.rewards.base import RewardContext, RewardError
from hybrid_grpo.rewards.manager import RewardManager
from tests.rewards.batches import FIRST, GROUPS, HI, SECOND, groups_of, totals


def arguments(groups=GROUPS, **context):
    """Of a script's own function, which has a built-in's name."""
    seen = {}

    def record(**given):
        seen.update(given)
        return [0] * len(given["completions"])

    RewardManager(RewardSettings(reward_funcs=("format",)), RewardContext(given={"format": record}, **context)).score(
        groups
    )
    return seen


def test_a_function_gets_the_arguments_of_both_peers_and_every_column():
    given = arguments()
    assert callable(given.pop("log_metric")) and callable(given.pop("log_extra")) and given.pop("trainer_state")
    assert given == {
        "prompt_id": ["0", "0", "1"],
        "request_id": ["0-0", "0-1", "1-0"],
        "rollout_infos": [{}, {}, {}],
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


def test_a_function_gets_only_what_its_signature_takes(reward_manager):
    assert totals(reward_manager("def f(completions, /, scale=2): return [scale * len(c) for c in completions]")) == [
        2,
        4,
        6,
    ]


def test_a_column_of_few_rows_is_passed_in_a_batch_that_has_none_of_them(reward_manager):
    sparse = reward_manager(
        "def f(**given): return [level is None for level in given['level']]", context={"columns": ["level"]}
    )
    assert totals(sparse, GROUPS[:1]) == [1, 1]


def test_a_function_cannot_change_the_rows(reward_manager):
    source = """
        def f(tags, messages):
            tags[0].clear()
            messages[0][0]["content"] = "changed"
            return [0, 0, 0]
    """
    reward_manager(source).score(GROUPS)
    assert (FIRST.columns["tags"], FIRST.messages[0]["content"]) == (["x"], "hi")


def test_the_total_weighs_the_rewards_that_apply(reward_manager):
    source = """
        import numpy
        def f(): return [1, None, None]
        def g(): return numpy.array([0.5, 2, numpy.nan])
    """
    scored = reward_manager(source, "f", "g", reward_weights=(3, -2)).score(GROUPS)
    assert [group.group for group in scored] == GROUPS
    assert [group.scores for group in scored] == [
        (Score({"f": 1, "g": 0.5}, 2), Score({"f": None, "g": 2}, -4)),
        (Score({"f": None, "g": None}, None),),
    ]


def test_no_groups_call_no_function(reward_manager):
    assert reward_manager("def f(): raise AssertionError").score([]) == []


def test_async_functions_run_together_on_a_loop_that_lasts(reward_manager):
    source = """
        import asyncio
        both = asyncio.Barrier(2)
        async def f(completions):
            await asyncio.wait_for(both.wait(), 5)
            return [len(text) for text in completions]
        g = lambda completions: f(completions)
    """
    together = reward_manager(source, "f", "g")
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
def test_a_bad_result_names_the_function(reward_manager, result, message):
    with pytest.raises(RewardError, match=f"reward f returned {message}"):
        reward_manager(f"def f(): return {result}", reward_on_error="zero").score(GROUPS)


def test_the_check_names_the_row_that_lacks_a_required_column(reward_manager):
    needs_tags = reward_manager("def f(completions, tags, level=None, **others): pass")
    assert needs_tags.check([FIRST, replace(SECOND, columns={"tags": None})]) == []
    with pytest.raises(
        UserError, match=r"b.jsonl, line 3 \(row 2\): .* f needs the column tags. Columns found: messages, level"
    ):
        needs_tags.check([FIRST, SECOND])


def test_a_plugin_imports_its_neighbours(reward_manager, tmp_path):
    (tmp_path / "plugin_neighbour.py").write_text("def f(): return [7, 8, 9]")
    assert totals(reward_manager("from plugin_neighbour import f")) == [7, 8, 9]


@pytest.mark.parametrize(
    ("source", "names", "message"),
    [
        ("def brief(): pass", ["breif"], r"Did you mean brief\? Available: accuracy, format, .*, brief\."),
        ("def accuracy(): pass", ["accuracy"], "in the built-in rewards and in .*plugin.py"),
        ("class F: pass", ["F"], "can't be called"),
        ("class F:\n def __init__(self): 1 / 0", ["F"], r"(?s)class of the reward F.*line 2.*ZeroDivisionError"),
        ("x = 1\nimport not_installed", ["f"], r"(?s)plugin.py\", line 2.*No module named 'not_installed'"),
        ("x = 1\ndef f(:", ["f"], r"(?s)plugin.py\", line 2.*SyntaxError"),
        ("raise SystemExit(0)", ["f"], "failed to import"),
    ],
)
def test_a_reward_that_cannot_be_loaded_says_why(reward_manager, source, names, message):
    with pytest.raises(UserError, match=message):
        reward_manager(source, *names)


def test_a_second_plugin_must_exist_and_may_not_redefine_a_reward(reward_manager, tmp_path):
    other = tmp_path / "other.py"
    with pytest.raises(UserError, match=r"--external_plugins .*other.py: no such file"):
        reward_manager("def f(): pass", more=[other])
    other.write_text("def f(): pass")
    with pytest.raises(UserError, match=r"f is defined in .*plugin.py and in .*other.py"):
        reward_manager("def f(): pass", more=[other])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"reward_funcs": ["f", "f"]}, "f more than once"),
        ({"reward_funcs": ["f"], "reward_model": ["m"], "reward_weights": [1]}, "1 values for 1 --reward_funcs and 1"),
    ],
)
def test_each_reward_needs_one_name_and_one_weight(flags, message):
    with pytest.raises(ValidationError, match=message):
        RewardSettings(**flags)


def test_a_run_needs_a_reward():
    with pytest.raises(UserError, match="--reward_funcs is required, unless --reward_model"):
        RewardManager(RewardSettings())


def test_trl_shapes_make_the_completion_of_a_chat_a_list_of_one_turn():
    given = arguments(trl_shapes=True)
    assert given["completions"] == ["a", "bb", [{"role": "assistant", "content": "ccc"}]]
    assert given["prompts"] == ["hi", "hi", [HI]]


def test_the_trainer_state_counts_the_steps_that_are_done():
    later = replace(GROUPS[1], completions=(replace(GROUPS[1].completions[0], policy_version=7),))
    state = arguments([later], flags={"max_steps": 9})["trainer_state"]
    assert (state.global_step, state.max_steps) == (7, 9)


def test_what_a_function_logs_reaches_the_metrics_and_the_scores(reward_manager):
    source = """
        import numpy
        def f(completions, log_metric, log_extra):
            log_metric("parsed", 1)
            log_metric("parsed", 0.5)
            log_extra("size", [numpy.int64(len(text)) for text in completions])
            return [0] * len(completions)
    """
    logging = reward_manager(source)
    sizes = [score.extras["size"] for group in logging.score(GROUPS) for score in group.scores]
    assert (sizes, logging.take_stats().metrics()["parsed"]) == ([1, 2, 3], 0.75)
    with pytest.raises(RewardError, match="gave log_extra 1 values of size for 3"):
        reward_manager("def f(log_extra): log_extra('size', [1]); return [0, 0, 0]").score(GROUPS)


@pytest.mark.parametrize("module", ["swift.plugin.orm", "swift.plugin", "swift.rewards"])
def test_an_orm_is_built_with_the_settings_and_gets_the_completions_first(reward_manager, module):
    source = f"""
        from {module} import ORM, orms
        class Share(ORM):
            def __call__(self, texts, **others):
                return [len(text) / self.args.max_completion_length for text in texts]
        orms["share"] = Share
    """
    shares = reward_manager(source, "share", context={"flags": {"max_completion_length": 4}})
    assert shares.check([FIRST]) == []
    assert totals(shares) == [0.25, 0.5, 0.75]


def test_orms_holds_classes_with_constructors_of_their_own_and_functions(reward_manager):
    source = """
        from swift.rewards import AsyncORM, orms
        class Plain(AsyncORM):
            def __init__(self): self.value = 10
            async def __call__(self, completions): return [self.value] * 3
        class Older:
            def __init__(self, repetition_n_grams=None): self.n = repetition_n_grams
            def __call__(self, completions): return [self.n] * 3
        orms.update(plain=Plain, older=Older, accuracy=lambda completions: [100] * 3)
    """
    mixed = reward_manager(source, "plain", "older", "accuracy")
    assert totals(mixed) == [113] * 3
    assert mixed.check([FIRST]) == ["The reward accuracy is a plugin's entry in orms, not the built-in."]


def test_a_function_written_for_single_values_is_called_per_group_with_a_notice(reward_manager):
    single = reward_manager("def f(completions, word=None, **others): return [word in text for text in completions]")
    groups = [*groups_of("a cat", "a dog", word="cat"), *groups_of("a dog", word="dog")]
    assert totals(single, groups) == totals(single, groups) == [1, 0, 1]
    [notice] = single.take_stats().notices
    assert "once per prompt" in notice


def test_a_type_error_after_the_first_batch_is_an_error(reward_manager):
    late = reward_manager("def f(completions, word): return [text == 'ok' or word in text for text in completions]")
    assert totals(late, groups_of("ok", word="cat")) == [1]
    with pytest.raises(RewardError, match="TypeError"):
        late.score(groups_of("a cat", word="cat"))


def test_compute_score_gets_verls_columns_and_its_other_numbers_become_metrics(reward_manager):
    source = """
        async def compute_score(data_source, solution_str, ground_truth, extra_info=None, level=1):
            right = solution_str == ground_truth
            return {"score": right * level + extra_info.get("bonus", 0), "source": len(data_source), "pred": "7"}
    """
    verl = {"data_source": "gsm", "reward_model": {"ground_truth": "4"}, "extra_info": {"bonus": 0.5}, "answer": "5"}
    groups = [*groups_of("4", "5", **verl), *groups_of("5", "6", answer="5", level=3)]
    per_sample = reward_manager(source, "compute_score")
    assert totals(per_sample, groups) == [1.5, 0.5, 3, 0]
    numbers = {name: mean for name, mean in per_sample.take_stats().metrics().items() if name.endswith("mean")}
    assert numbers == {"rewards/compute_score/source/mean": (len("gsm") + len("a.jsonl")) / 2}
    assert per_sample.check([group.prompt for group in groups]) == []
    assert "None as the ground truth of 1 of 1 rows" in per_sample.check([FIRST])[0]
