"""Users' text reaches the terminal with its control characters written out."""

import json
import logging
import re

import pytest

from hybrid_grpo.errors import UserError
from hybrid_grpo.reporting.library_logs import redirect_library_logs
from tests.support.command import hybrid_grpo, train_words
from tests.support.tiny import write_tiny_model

RAW, SHOWN = "\x1b]0;title\x07\x9b2J", r"\x1b]0;title\x07\x9b2J"
PLUGIN = f"""
def fails(completions, **columns):
    raise ValueError({RAW!r})

def needs(completions, absent):
    return [1.0] * len(completions)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


@pytest.fixture
def flags(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    rows = tmp_path / f"rows{RAW}.jsonl"
    rows.write_text(json.dumps({"prompt": f"Say {RAW}", "completion": "1", f"column{RAW}": 1}) + "\n")
    return {"external_plugins": plugin, "dataset": rows, "reward_funcs": "fails", "reward_retries": 0, "max_steps": 1}


def assert_escaped(outcome, status, *phrases):
    assert outcome.status == status, outcome.output
    assert not re.search(r"[\x07\x1b\x9b]", outcome.output), ascii(outcome.output)
    assert all(phrase + SHOWN in outcome.output for phrase in phrases), outcome.output


def test_train_escapes_an_exception_that_ends_it_on_two_ranks(model, flags, tmp_path):
    assert_escaped(hybrid_grpo(train_words(model, tmp_path, **flags), NPROC_PER_NODE="2"), 2, "ValueError: ")


def test_train_escapes_its_warnings_its_summary_and_its_evaluations(model, flags, tmp_path):
    flags |= {"reward_on_error": "zero", "reward_max_failure_rate": 1, "val_dataset": flags["dataset"]}
    outcome = hybrid_grpo(train_words(model, tmp_path, output_dir=tmp_path / f"run{RAW}", **flags))
    assert_escaped(outcome, 0, "ValueError: ", f"saved {tmp_path}/run", f"eval {tmp_path}/rows")


def test_a_dry_run_escapes_column_names(model, flags, tmp_path):
    words = train_words(model, tmp_path, dry_run=True, **flags | {"reward_funcs": "needs"})
    assert_escaped(hybrid_grpo(words), 2, "column")


def test_score_and_eval_escape_their_notices(model, flags):
    rewards = ["--external_plugins", flags["external_plugins"], "--reward_funcs", "fails", "--reward_retries", 0]
    rewards += ["--reward_on_error", "zero", "--reward_max_failure_rate", 1]
    assert_escaped(hybrid_grpo(["score", flags["dataset"], *rewards]), 0, "ValueError: ")
    words = ["eval", "--model", model, "--val_dataset", flags["dataset"], "--max_completion_length", 2, *rewards]
    assert_escaped(hybrid_grpo([*words, "--use_vllm", False]), 0, "ValueError: ", "rows")


def test_a_script_gets_escaped_errors_from_us_and_from_a_librarys_log(tmp_path, capsys):
    assert str(UserError(f"a\tb\n{RAW}")) == f"a\tb\n{SHOWN}"
    with redirect_library_logs(tmp_path / "log"):
        record = logging.LogRecord("a", logging.ERROR, json.__file__, 1, "%s", (RAW,), (None, ValueError(RAW), None))
        logging.StreamHandler().handle(record)
    assert capsys.readouterr().err == f"{SHOWN}\nValueError: {SHOWN}\n"
