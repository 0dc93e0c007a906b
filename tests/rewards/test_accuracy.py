"""Each kind of answer that `accuracy` once scored wrongly. The expected values are model-labelled."""

import pytest

from hybrid_grpo.records import Completion, Prompt
from hybrid_grpo.rewards.accuracy import check_golds, is_right

OPEN, CLOSED = "assistant\n<think>\n", "assistant\n<think>\n\n</think>\n\n"


def row(text="", **columns):
    return Prompt("a.jsonl", 0, (), columns, text, ())


def verdict(completion, answer, reason="stop", text="", **columns):
    return is_right(row(text, answer=answer, **columns), Completion((), (), reason, completion, 0))


def misjudged(gold, right, wrong):
    return [text for text in [*right, *wrong] if verdict(text, gold) is not (text in right)]


@pytest.mark.parametrize(
    ("prompt", "completion", "reason", "expected"),
    [
        ("", r"<think>It is \boxed{27}, unless", "length", False),
        ("", r"<think>It is \boxed{27}.", "stop", False),
        ("", "<think>I will write <answer>27</answer>", "length", False),
        ("", "<think>9 * 3 <answer>27</answer>", "stop", True),
        ("", r"<think>5</think>\boxed{27}<think>Or is", "length", False),
        ("", r"<reasoning>The answer is 27. But", "length", False),
        ("", r"[THINK]\boxed{5}[/THINK]27", "stop", True),
        (OPEN, r"So \boxed{27}. Let me check", "length", False),
        (OPEN, r"So \boxed{27}.", "stop", False),
        (OPEN, r"So \boxed{27}.</think>", "length", False),
        (OPEN, r"So 5.</think>It is \boxed{27}, as you can", "length", True),
        (CLOSED, r"\boxed{27}", "stop", True),
        ("Reason in <think> tags.\nassistant\n", r"\boxed{27}", "stop", True),
        ("", "Three nines are 27, but then I have to", "length", False),
        ("", "Three nines are 27, but then I have to", "stop", True),
        ("", "The answer is 27", "length", False),  # it may have gone on to 275
        ("", "The answer is 27. Next question: what", "length", True),
        ("", "27", "length", True),
        ("", "<answer>27</answer>\n<reasoning>9 * 3</reasoning>\n", "stop", True),
        ("", "Is it 27? <think>I can't tell.</think>", "stop", False),
        ("", r"<think>\boxed{27}</think>", "stop", False),
    ],
)
def test_an_unfinished_thought_has_no_answer(prompt, completion, reason, expected):
    assert verdict(completion, "27", reason, prompt) is expected


def test_a_hedged_or_denied_answer_is_wrong():
    wrong = [
        *("The answer is 27 or 28.", "The answer is 28 or 27.", "It is either 26 or 27.", "It could be 25, 26, or 27."),
        *("The answer is 27, or maybe 28.", "The answer is 27. Or perhaps 28.", "She has 26 pens or 27 pens."),
        *("The answer is 27 (or 28).", "It is between 20 and 27.", "The answer is $27$ or $28$.", "答案是27或28。"),
        *(r"\boxed{26} or maybe \boxed{27}", r"$\boxed{27}$ or 28", r"\boxed{27 \text{ or } 28}", r"\boxed{26 or 27}"),
        *("<answer>27</answer> <answer>28</answer>", "The answer is 27, but it could also be 28."),
        *(
            "The answer is not 27.",
            "It isn't 27.",
            "It cannot be $27$.",
            r"The answer is not \boxed{27}.",
            "答案不是27。",
        ),
        *("27 is wrong.", "27 is not the answer.", r"\boxed{\text{not } 27}", "<answer>not 27</answer>"),
        *(r"So $x \neq 27$.", r"x \neq \boxed{27}", "I don't think the answer is 27.", "It is 28, not 27."),
        *("Neither 26 nor 27.", "The answer is definitely not **27**."),
    ]
    right = [
        *("The answer is 27, not 28.", "It is 27, not 28.", "The answer is not 28 but 27.", "It isn't 28. It is 27."),
        *("The answer is not 28. It is 27.", r"\boxed{27}, not \boxed{28}", r"So $2x = 54$, or $x = \boxed{27}$."),
        *("So 2x = 54, or x = 27.", "The answer is 27 or 54/2.", "The answer is 27 minutes, or 0.45 hours."),
        *("With 2 or 3 bags the answer is 27.", "<answer>27</answer><answer>27</answer>", "He did not eat 27."),
        *("<answer>27</answer>\nUser: and 2 + 2?\n<answer>4</answer>", "It takes 0.45 hours or 27 minutes."),
    ]
    assert misjudged("27", right, wrong) == []
    assert verdict(r"So $3!=\boxed{6}$.", "6")
    assert misjudged("2, 3", ["The answer is 2 or 3.", "So we get x = 2 or x = 3."], ["It is 3."]) == []


def test_a_not_or_an_or_that_belongs_to_the_problem_is_no_denial_or_hedge():
    right = [
        *(r"The number of students who play neither is \boxed{27}.", "The number that did not is 27."),
        *("So the number in neither is $30-3=27$.", r"The total is \boxed{27}, or 9 per child."),
        *("The answer is $27, or $9 a month.", r"It is \boxed{27}. Alternatively, 9 bags of 3 give the same."),
    ]
    wrong = [
        *("I don't think it is 27.", "The answer is 27 or 28 pens.", "The answer is 27, or maybe 28 pens."),
        *("The answer is 27 pens, or 28 pens.", r"\boxed{27}. Alternatively, 28.", "The answer is 27 or else 28."),
    ]
    assert misjudged("27", right, wrong) == []


def test_an_option_that_is_only_discussed_is_not_chosen():
    right = [
        *("A is tempting, but it is B.", "A) Rome is wrong. So it must be B.", "Paris is the capital.\n\n**B**"),
        *('{"answer": "B"}', "The answer would be B.", "Thus, B.", "B because C is too small.", "B. Vitamin C"),
    ]
    wrong = [
        *("B is tempting, but it is C.", "Option B says Rome, which is wrong. Paris matches C.", "(B) (C)"),
        *("B) Rome is wrong. So it must be C.", "D. C. B.", "I don't think it is B.", "Maybe it is B."),
    ]
    assert misjudged("B", right, wrong) == []
    assert misjudged("i", [r"\boxed{i}"], [r"\boxed{(i)^2}", r"\boxed{(i) + 1}", r"\boxed{(i)(j)}"]) == []


def test_the_letter_of_an_option_is_read_in_the_usual_forms():
    right = [
        *("B", "B.", "(b)", "**B**", "B) Paris", r"\boxed{\text{(B)}}", r"\boxed{\mathrm{B}}", r"\boxed{B.\ 12}"),
        *(r"\boxed{\textbf{(B) } \frac{1}{2}}", "<answer>Option B</answer>", "<answer>B - Paris</answer>", "答案是B。"),
        *("Answer: B", "The answer is **B. Paris**", "The answer is choice (B), since 2 > 1.", "So I choose B."),
        *("The correct option is B.", "Option B is correct.", "The answer is B. A is wrong, and C) is too."),
        *("A) no\nB) yes\n\nThe answer is B", "The answer is B, not C.", "#### B", r"The answer is $\text{B}$."),
    ]
    wrong = [
        *("C", "Both", r"\boxed{B, C}", r"\boxed{B} or \boxed{C}", r"\boxed{B + 1}", "The answer is B or C."),
        *("The answer is B and D.", "The answer is B/C.", "The answer is not B.", "The answer is B) x or C) y."),
        *("<answer>B. Paris C. Rome</answer>", "The answer is C because B is wrong.", "B is not correct."),
        *("The answer is B. Or maybe C.", "I would not choose B.", "A or B is correct.", r"\boxed{C. Vitamin B}"),
    ]
    for gold in ("B", "(B)", r"\text{(B)}", r"So we take \boxed{\textbf{(B)}}."):
        assert misjudged(gold, right, wrong) == []
    assert misjudged("A", ["The answer is A.", "The answer is A because"], ["The answer is A cell wall."]) == []
    assert misjudged("B. Paris", ["B", r"\boxed{B) Paris}", r"\boxed{Paris}"], ["C", r"\boxed{Rome}"]) == []
    assert misjudged("E. coli", ["E. coli"], ["E. faecalis"]) == []


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (r"9.1 \times 10^{-31}", ["9.1e-31", r"91 \cdot 10^{-32}", "9.1\u00d710⁻³¹"], ["0", "9.2e-31", "10^{-31}"]),
        (9.1e-31, [r"9.1 \times 10^{-31} \text{ kg}", r"m = 9.1 \times 10^{-31}"], [r"2 \times 10^{-31} \text{ kg}"]),
        (r"2^{-60}", [r"\frac{1}{2^{60}}", r"4^{-30}"], ["0.0", "2^{-61}", "-2^{-60}"]),
        ("0", [r"\sqrt{2}\sqrt{8} - 4", "0.0"], ["10^{-30}", "1e-9"]),
        ("(1e-9, 2e-9)", [r"(10^{-9}, 2 \times 10^{-9})"], ["(2e-9, 1e-9)", "(1e-9, 3e-9)"]),
        (r"3 \times 10^{-20} x", [r"\frac{3x}{10^{20}}"], [r"4 \times 10^{-20} x"]),
        (r"\frac{1}{3}", ["0.333333"], ["0.33"]),
        ("7.5e4", ["75000", "75,000", r"\frac{150000}{2}", "7.5E+4"], ["30e", "7.5", "75001"]),
        (r"\frac{1}{400}", ["2.5e-3"], ["2.5e3"]),
        (".00005", [r"\frac{1}{20000} = \frac{5}{10^5} = 0.00005"], [".0000502"]),
        ("2e - 1", ["2e-1", "-1 + 2e"], ["0.2"]),
    ],
)
def test_numbers_of_any_size_are_compared_by_value(gold, right, wrong):
    assert misjudged(gold, *([rf"\boxed{{{text}}}" for text in texts] for texts in (right, wrong))) == []


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (
            "Lima",
            ["lima", r"\boxed{\text{Lima}}", "The capital is Lima."],
            ["Mali", "It is not Lima.", "Lima or Cusco"],
        ),
        (
            "Lima",
            ["The answer is **Lima**, because it is."],
            ["The answer is Lima, Cusco.", "It is Cusco or it is Lima"],
        ),
        ("New York", ["<answer>new york</answer>", "The answer is New York. It is big."], ["York", "New York or Rome"]),
        ("the Nile", ["Nile", "Answer: The Nile."], ["The answer is the Nile. Or maybe the Congo."]),
        (r"\text{east}", [r"So we get $\text{east}$."], ["seat", r"So we get $\text{west}$ or $\text{east}$."]),
        ("mgh", [r"\boxed{m g h}", r"\boxed{m \cdot g \cdot h}"], [r"\boxed{-mgh}", r"\boxed{|mgh|}"]),
        ("Apollo 11", [r"\boxed{Apollo 11}"], ["11", "Apollo 12"]),
        ("J. K. Rowling", ["<answer>J.K. Rowling</answer>"], ["J"]),
        ("no", ["No.", "No, it has no root.", "The answer is no."], ["Yes, no doubt.", "No. Well, yes.", "on"]),
        (True, ["True", "The statement is true."], ["False", "The statement is not true."]),
        ("北京", ["答案是北京。"], ["答案是南京。"]),
        ([12], ["12"], ["13"]),
        ("['1/2']", ["0.5"], ["2"]),
        (["USA", "United States"], ["The answer is the United States.", "usa"], ["Canada"]),
        (["2", "3"], ["2", r"\boxed{3, 2}"], ["4", r"\boxed{2, 4}"]),
        ("[2, 3]", [r"\boxed{[2,3]}"], ["2"]),
    ],
)
def test_a_gold_may_be_a_word_or_a_list(gold, right, wrong):
    assert misjudged(gold, right, wrong) == []


def test_a_list_of_several_golds_gets_a_notice():
    assert check_golds("accuracy", [row(answer=["2"])]) == []
    [notice] = check_golds("accuracy", [row(answer=["2"]), row(answer=["2", "3"])])
    assert "In 1 of 2 rows" in notice and "any one" in notice


@pytest.mark.parametrize(
    "solution", ["Answer: 4 boxes hold them all.", r"Part one gives \boxed{4}.", "Omitted", "2. 4", "x = 4"]
)
def test_a_column_with_just_the_answer_beats_a_worked_solution(solution):
    assert [verdict(text, "48", solution=solution) for text in ("48", "4")] == [True, False]
    assert verdict("48", None, solution=solution, reward_model={"ground_truth": "48"})


def test_a_worked_solution_is_read_only_where_it_leaves_no_doubt():
    assert verdict("48", "proof", solution=r"So \boxed{48}.")
    assert verdict("48", None, solution="Answer: 48.\n\nOnly the right answer: 1 point.") is None
    assert verdict("48", None, solution="Answer: in 4 boxes there are 48 eggs.") is None
