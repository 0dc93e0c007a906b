import pytest

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.errors import UserError
from hybrid_grpo.records import Completion, Group, Prompt
from hybrid_grpo.rewards.base import RewardContext
from hybrid_grpo.rewards.builtin import BUILT_INS, with_lengths
from hybrid_grpo.rewards.manager import RewardManager


def prompt(columns, text="", line=1):
    return Prompt("a.jsonl", line - 1, (), columns, text, (), f"a.jsonl, line {line}")


def value(name, completion, prompt, tokens=0, **flags):
    """Without a worker, which would import SymPy anew."""
    settings = with_lengths(RewardSettings(reward_funcs=(name,), **flags), 100)
    return BUILT_INS[name].function(prompt, Completion((1,) * tokens, (), "stop", completion, 0), settings)


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("618", "618", "617"),
        (618, "The answer is 618.", "The answer is -618."),
        (618, "The answer is **618**. That took 3 steps.", "618 is too big, so the answer is 3."),
        (618, "To answer this, add 600 + 18. She has 618 (in all).", "She has 618, then sells 3"),
        (618, "Pens cost $5 and pads $7, so he pays $618.00 a day.", "He pays $618.50 a day."),
        (618, "<answer>6 * 103 = 618</answer>", "<answer>618 * 1 = 5</answer>"),
        (618, "<think>put 5 in <answer></answer></think><answer>618</answer>", "<think>618</think>"),
        (618, r"\boxed{5}. No, wait: \boxed{618}", r"\boxed{618}. No, wait: \boxed{5}"),
        (618, "#### Step 1\nWe get 618.", r"\boxed{618} or \boxed{5}"),
        (618, "<answer>618 pears</answer>", "<answer>5 or 618</answer>"),
        (618, r"\boxed{618 \text{ cm}}", r"\boxed{618x}"),
        (618, "答案是618。", ""),
        (618, "Final answer:\n\\[\n618\n\\]\nChecked 2 times.", "a " * 2000),
        (618, "That is 700 \u2013 82 = $618/year.", "That is 618 \u2013 82 = $536/year."),
        (6180, "so we get h = 6,180", "so we get h = 6,181"),
        (2e-7, "0.0000002", "0.0000003"),
        (0, r"\boxed{0}", "no idea"),
        (0.25, r"\boxed{\dfrac14}", "1/5"),
        ("5 apples", "5", "6 apples"),
        ("Half of 2,400 is <<2400/2=1200>>1200.\n#### 1,200", "So 1200\n#### 1200", "2,400"),
        (r"Since $3^2 = 9$, we get $\boxed{\frac{1}{9}}$ after 2 steps.", "1/9", "2"),
        ("<think>1 + 2</think><answer> 3 </answer>", "$3$", "$2$"),
        ("Add 2 and 5. The answer is 7. Check it in 3 ways.", "7", "3"),
        (r"2\sqrt{3}", r"So we get \sqrt{12} in the end.", "2"),
        ("2", r"so \(x = 2\)", r"The answer is 2\sqrt{3}."),
        ("x^2 - 1", "This leaves $(x - 1)(x + 1)$.", "This leaves x^2 + 1."),
        ("4, 7", r"$\boxed{7}$ and $\boxed{4}$", r"\boxed{7}"),
        ("<answer>4 and 7</answer>", "<answer>7, 4</answer>", "<answer>7</answer>"),
        ("[0, 2)", r"\boxed{\left[0,2\right)}", r"\boxed{[0, 2]}"),
        ("C", "The answer is (C).", "The answer is B."),
        (r"\text{north}", "<answer>North</answer>", "<answer>thorn</answer>"),
        (r"\boxed{Lima}", "The answer is Lima.", r"\boxed{Mali}"),
    ],
)
def test_accuracy_tells_a_right_answer_from_a_wrong_one(gold, right, wrong):
    assert [value("accuracy", text, prompt({"solution": gold})) for text in (right, wrong)] == [1.0, 0.0]


@pytest.mark.parametrize("gold", [None, "", "proof", "First add 2, then take 3 away.", r"\frac{1", float("nan"), []])
def test_accuracy_does_not_apply_where_the_gold_cannot_be_parsed(gold):
    assert value("accuracy", "3", prompt({"answer": gold})) is None


@pytest.mark.parametrize(("solution", "expected"), [("1", 0.0), (None, 1.0), ("Proof left to the reader.", 1.0)])
def test_answer_is_the_gold_only_where_solution_gives_none(solution, expected):
    assert value("accuracy", "2", prompt({"answer": "2", "solution": solution})) == expected


def test_the_check_counts_golds_that_cannot_be_parsed():
    reward_manager = RewardManager(RewardSettings(reward_funcs=("accuracy", "format")))
    prompts = [prompt({"answer": gold}, line=line) for line, gold in enumerate([4, "1/2", None, "proof"], start=1)]
    [notice] = reward_manager.check(prompts)
    assert "2 of 4 rows" in notice
    assert "a.jsonl, line 3" in notice
    assert reward_manager.check(prompts[:2]) == []


def test_the_check_names_a_row_with_no_gold_column():
    prompts = [prompt({"answer": 1}), prompt({"question": "q", "label": 1}, line=3)]
    with pytest.raises(
        UserError, match=r"a.jsonl, line 3 \(row 2\): .*solution or answer. Columns found: question, label"
    ):
        RewardManager(RewardSettings(reward_funcs=("accuracy",))).check(prompts)


@pytest.mark.parametrize(
    ("prompt_end", "completion", "expected"),
    [
        ("", "<think>\nhm\n</think>\n<answer>\n4\n</answer>", 1.0),
        ("", "<think>hm</think><answer>4</answer>\n", 0.0),
        ("", "Well <think>hm</think><answer>4</answer>", 0.0),
        ("", "<think>hm</think> thus <answer>4</answer>", 0.0),
        ("", "hm</think><answer>4</answer>", 0.0),
        ("<think>\n", "hm</think><answer>4</answer>", 1.0),
        ("<think>\n", "hm <answer>4</answer>", 0.0),
        ("<think>\n\n</think>\n\n", "<answer>4</answer>", 1.0),
    ],
)
def test_format_wants_a_thought_then_an_answer_counting_what_the_template_wrote(prompt_end, completion, expected):
    text = "user: reason in <think> tags\nassistant: " + prompt_end
    assert value("format", completion, prompt({}, text)) == expected


# The numbers below are ms-swift 4.6.0's. Past the maximum length they are TRL 1.20.0's, which stops there too.
CUSTOM_COSINE = {
    "cosine_min_len_value_wrong": -10,
    "cosine_min_len_value_correct": 2,
    "cosine_max_len_value_correct": 1,
    "cosine_max_len": 64,
}


@pytest.mark.parametrize(
    ("tokens", "flags", "right", "wrong"),
    [
        (0, {}, 1.0, -0.5),
        (1, {}, 0.999876640091433, -0.4998766400914329),
        (25, {}, 0.9267766952966369, -0.42677669529663687),
        (50, {}, 0.75, -0.25),
        (100, {}, 0.5, 0.0),
        (150, {}, 0.5, 0.0),
        (25, {"cosine_min_len_value_wrong": 0, "cosine_max_len_value_wrong": -0.5}, 0.9267766953, -0.0732233047),
        (16, CUSTOM_COSINE, 1.8535533905932737, -8.535533905932738),
    ],
)
def test_cosine_equals_the_peers(tokens, flags, right, wrong):
    values = [
        value("cosine", text, prompt({"solution": "7"}), tokens, **flags) for text in (r"\boxed{7}", r"\boxed{8}")
    ]
    assert values == pytest.approx([right, wrong], abs=1e-9)


@pytest.mark.parametrize(
    ("text", "n", "penalty", "expected"),
    [
        (" \n ", 3, -1, 0),
        ("a a", 3, -1, 0),
        ("a a a", 3, -1, 0),
        ("a a a a a a", 3, -1, -0.75),
        ("A b C a B c", 3, -1, -0.25),
        ("a b c, a b c.", 3, -1, 0),
        ("a\tb\nc  a b c", 3, -1, -0.25),
        ("a b a b c", 1, -1, -0.4),
        ("x y x y x y", 2, -0.5, -0.3),
        ("a b c d e a b c d e a", 5, -2, -0.5714285714285714),
        ("a a a a", 3, 1, 0.5),
    ],
)
def test_repetition_equals_ms_swift(text, n, penalty, expected):
    found = value("repetition", text, prompt({}), repetition_n_grams=n, repetition_max_penalty=penalty)
    assert found == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    ("tokens", "flags", "expected"),
    [
        *[(tokens, {}, expected) for tokens, expected in {0: 0, 80: 0, 81: -0.05, 90: -0.5, 100: -1, 140: -1}.items()],
        (448, {"soft_max_length": 512, "soft_cache_length": 128}, -0.5),
    ],
)
def test_soft_overlong_equals_the_peers(tokens, flags, expected):
    assert value("soft_overlong", "x", prompt({}), tokens, **flags) == pytest.approx(expected, abs=1e-9)


def test_the_workers_give_every_built_in_its_flags_and_the_length_limit():
    weights = (1, 2, 3, 4, 5)
    settings = RewardSettings(reward_funcs=tuple(BUILT_INS)[:5], reward_weights=weights, repetition_n_grams=1)
    completion = Completion((1,) * 9, (), "stop", r"<think> so so </think><answer>\sqrt{12}</answer>", 0)
    groups = [Group(0, prompt({"answer": gold}), (completion,)) for gold in (r"2\sqrt{3}", None)]
    with RewardManager(settings, RewardContext({"max_completion_length": 10})) as reward_manager:
        (right,), (no_gold,) = (group.scores for group in reward_manager.score(groups))
    expected = {"accuracy": 1, "format": 1, "cosine": 0.51223587, "repetition": -0.25, "soft_overlong": -0.5}
    assert right.rewards == pytest.approx(expected)
    assert right.total == pytest.approx(1 + 2 + 3 * 0.51223587 - 1 - 2.5)
    assert no_gold.rewards == pytest.approx(expected | {"accuracy": None, "cosine": None})


def test_an_answer_that_sympy_cannot_finish_is_counted_as_a_timeout():
    settings = RewardSettings(reward_funcs=("accuracy",), reward_timeout=2, reward_workers=1)
    group = Group(0, prompt({"answer": "1/3"}), (Completion((), (), "stop", r"\boxed{9^{9^{9^{9}}}}", 0),))
    with RewardManager(settings) as reward_manager:
        assert reward_manager.score([group])[0].scores[0].total == 0
        assert reward_manager.take_stats().metrics()["rewards/accuracy/timeouts"] == 1


def test_a_penalty_that_would_start_at_the_first_token_is_refused():
    settings = RewardSettings(reward_funcs=("soft_overlong",), soft_cache_length=64)
    with pytest.raises(UserError, match="Make it less than 64, or raise --max_completion_length"):
        RewardManager(settings, RewardContext({"max_completion_length": 64}))


def test_a_flag_of_a_reward_that_is_not_in_use_gets_a_notice():
    settings = RewardSettings(reward_funcs=("repetition",), repetition_n_grams=2, soft_cache_length=4)
    [notice] = RewardManager(settings).check([])
    assert "--soft_cache_length is for the reward soft_overlong" in notice
