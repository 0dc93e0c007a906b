import subprocess
import sys

import pytest

from hybrid_grpo.config.rewards import RewardSettings
from hybrid_grpo.rewards.scorer import Scorer
from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.records import Completion, Group, Prompt


def prompt(columns, text="", line=1):
    return Prompt("a.jsonl", line - 1, (), columns, text, (), f"a.jsonl, line {line}")


def reward(name, completion, prompt):
    group = Group(0, prompt, (Completion((), (), "stop", completion, 0),))
    return Scorer(RewardSettings(reward_funcs=(name,))).score([group])[0].scores[0].rewards[name]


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
    assert [reward("accuracy", text, prompt({"solution": gold})) for text in (right, wrong)] == [1.0, 0.0]


@pytest.mark.parametrize("gold", [None, "", "Lima", "First add 2, then take 3 away.", r"\frac{1", float("nan"), [3]])
def test_accuracy_does_not_apply_where_the_gold_cannot_be_parsed(gold):
    assert reward("accuracy", "3", prompt({"answer": gold})) is None


@pytest.mark.parametrize(("solution", "expected"), [("1", 0.0), (None, 1.0), ("Proof left to the reader.", 1.0)])
def test_answer_is_the_gold_only_where_solution_gives_none(solution, expected):
    assert reward("accuracy", "2", prompt({"answer": "2", "solution": solution})) == expected


def test_the_check_counts_golds_that_cannot_be_parsed():
    scorer = Scorer(RewardSettings(reward_funcs=("accuracy", "format")))
    prompts = [prompt({"answer": gold}, line=line) for line, gold in enumerate([4, "1/2", None, "Lima"], start=1)]
    [notice] = scorer.check(prompts)
    assert "2 of 4 rows" in notice
    assert "a.jsonl, line 3" in notice
    assert scorer.check(prompts[:2]) == []


def test_the_check_names_a_row_with_no_gold_column():
    prompts = [prompt({"answer": 1}), prompt({"question": "q", "label": 1}, line=3)]
    with pytest.raises(UserError, match=r"a.jsonl, line 3: .*solution or answer. Columns found: question, label"):
        Scorer(RewardSettings(reward_funcs=("accuracy",))).check(prompts)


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
    assert reward("format", completion, prompt({}, text)) == expected


def test_importing_data_and_rewards_loads_no_heavy_library():
    code = "import sys, hybrid_grpo.data.prompts, hybrid_grpo.rewards.scorer; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "datasets", "math_verify"}.intersection(loaded)
