import re
from pathlib import Path
from runpy import run_path

import pytest

from hybrid_grpo.config.flags import parse_flags
from hybrid_grpo.runtime.errors import UserError

REQUIRED = "--model m --dataset d --reward_funcs accuracy format"


def parse(words):
    return parse_flags("hybrid-grpo train", f"{REQUIRED} {words}".split())


def test_flags_are_spelled_as_in_ms_swift_with_hyphens_accepted_too():
    flat = parse("--use-vllm --train_type full --top_k -1 --learning-rate=5e-7 --log_completions False").flat()
    expected = {"use_vllm": True, "tuner_type": "full", "top_k": -1, "learning_rate": 5e-7, "log_completions": False}
    assert {name: flat[name] for name in expected} == expected
    assert "train_type" not in flat


def test_lists_take_several_values_and_a_repeated_flag_loses_none():
    settings = parse("--dataset e f --reward_weights 1 -0.5 --system=a-b")
    assert (settings.data.dataset, settings.rewards.reward_weights) == (("d", "e", "f"), (1, -0.5))
    assert settings.data.system == "a-b"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--lerning_rate 1", "Unknown flag --lerning_rate. Did you mean --learning_rate?"),
        ("--num_gen=4", "Did you mean --num_generations?"),
        ("--num_generations 1", "--num_generations can't be '1': the value should be greater than or equal to 2"),
        ("--beta much", "--beta can't be 'much': the value should be a valid number"),
        ("--beta nan", "--beta can't be 'nan'"),
        ("--beta", "--beta: expected one argument"),
        ("--use_vllm maybe", "--use_vllm can't be 'maybe': use true or false"),
        ("--torch_dtype float16", "the value should be 'bfloat16' or 'float32'"),
        ("--reward_weights 1", "--reward_weights has 1 values for 2 --reward_funcs"),
        ("--system Be brief", "'brief' belongs to no flag"),
    ],
)
def test_a_mistake_names_the_flag_and_the_fix(words, message):
    with pytest.raises(UserError, match=re.escape(message)):
        parse(words)


def test_every_missing_flag_is_named_at_once():
    with pytest.raises(UserError, match=r"(?s)--model is required.*--dataset is required"):
        parse_flags("hybrid-grpo train", [])


def test_the_page_of_options_is_current():
    docs = Path(__file__).parents[2] / "docs"
    assert (docs / "options.md").read_text() == run_path(str(docs / "options.py"))["page"](), "python docs/options.py"
