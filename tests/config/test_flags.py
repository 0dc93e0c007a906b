import json
import re
from pathlib import Path
from runpy import run_path

import pytest

from hybrid_grpo.cli.train import COMMAND
from hybrid_grpo.errors import UserError

REQUIRED = "--model m --dataset d --reward_funcs accuracy format"


def parse(words):
    return COMMAND.parse(f"{REQUIRED} {words}".split()).settings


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
        ("--chat_template_kwargs {a:false}", "--chat_template_kwargs can't be '{a:false}': write a JSON object"),
        ("--chat_template_kwargs [1]", "the value should be a valid dictionary"),
        ("--report_to none wandb", "give either none or trackers"),
        ("--config absent.yaml", "--config absent.yaml can't be read"),
    ],
)
def test_a_mistake_names_the_flag_and_the_fix(words, message):
    with pytest.raises(UserError, match=re.escape(message)):
        parse(words)


def test_every_missing_flag_is_named_at_once():
    with pytest.raises(UserError, match=r"(?s)--model is required.*--dataset is required"):
        COMMAND.parse([])


CONFIG = """\
# a comment
model: from-file
dataset: a.jsonl
reward_funcs: [format]
train-type: lora
learning_rate: 1e-6
seed: 010
system: no
output_dir: 2025-01-31
max_length:
log_completions: yes
chat_template_kwargs:
  enable_thinking: false
"""


@pytest.mark.parametrize("content", [CONFIG.encode(), CONFIG.replace("\n", "\r\n").encode("utf-16")], ids=["8", "16"])
def test_a_config_file_means_what_the_same_flags_mean(tmp_path, content):
    (tmp_path / "run.yaml").write_bytes(content)
    words = "--model from-file --dataset a.jsonl --reward_funcs format --tuner_type lora --learning_rate 1e-6 --seed 10"
    words += ' --system no --output_dir 2025-01-31 --log_completions --chat_template_kwargs {"enable_thinking":false}'
    assert COMMAND.parse(["--config", str(tmp_path / "run.yaml")]) == COMMAND.parse(words.split())


def test_a_mapping_in_a_config_keeps_what_only_looks_like_a_number_or_a_date(tmp_path):
    variables = "{agent: 007, at: 1:30, day: 2025-01-31, think: no, turns: 3, share: 0.5, none: null}"
    (tmp_path / "run.yaml").write_text(f"chat_template_kwargs: {variables}\ncolumns:\n  no: id\n  1: prompt")
    data = parse(f"--config {tmp_path}/run.yaml").data
    assert list(data.chat_template_kwargs.values()) == ["007", "1:30", "2025-01-31", False, 3, 0.5, None]
    assert data.columns == {"no": "id", "1": "prompt"}


def test_flags_win_over_the_file_and_replace_its_lists(tmp_path):
    (tmp_path / "run.yaml").write_text(CONFIG)
    flat = parse(f"--config {tmp_path}/run.yaml").flat()
    assert (flat["model"], flat["dataset"], flat["learning_rate"]) == ("m", ["d"], 1e-6)


def test_the_settings_of_a_run_serve_as_a_config(tmp_path):
    flat = parse('--system \U0001f600 --chat_template_kwargs {"a":[1]} --learning_rate 1e-7').flat()
    (tmp_path / "args.json").write_text(json.dumps(flat))
    assert COMMAND.parse(["--config", str(tmp_path / "args.json")]).settings.flat() == flat


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", b"seed: 1\nbeta: much", "a.yaml, line 2: beta can't be 'much'"),
        ("a.yaml", b"seed: 1\nbeta:", "a.yaml, line 2: beta can't be None"),
        ("a.yaml", b"lerning_rate: 1", "line 1: lerning_rate is no setting. Did you mean learning_rate?"),
        ("a.yaml", b"tuner_type: lora\ntrain_type: full", "line 2: tuner_type is set twice"),
        ("a.yaml", b"seed: 1\n\tbeta: 1", "a.yaml, line 2: invalid YAML"),
        ("a.yaml", b"seed: 1\nsystem: caf\x81", "a.yaml, line 2: the file is not UTF-8"),
        ("a.yaml", b"seed: 1\nsystem: \x1b[1m", "a.yaml, line 2: YAML allows no"),
        ("a.yaml", b"dataset: &a [*a]", "holds itself"),
        pytest.param("a.yaml", b"dataset:\n" + b"- " * 2000 + b"a", "nested too deep", id="deep"),
        ("a.yaml", b"data: a.jsonl", "data is no setting. Did you mean dataset?"),
        ("a.yaml", b"--seed 1", "holds no settings"),
        ("a.json", b'{"seed": 1,}', "not valid JSON"),
        ("a.json", b'{"seed": 1, "seed": 2}', "seed is set twice"),
        ("a.json", b"[]", "holds no settings"),
    ],
)
def test_a_mistake_in_a_config_names_the_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=re.escape(message)):
        parse(f"--config {tmp_path / name}")


def test_the_page_of_options_is_current():
    docs = Path(__file__).parents[2] / "docs"
    assert (docs / "options.md").read_text() == run_path(str(docs / "options.py"))["page"](), "python docs/options.py"
