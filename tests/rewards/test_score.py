import json
import subprocess
import sys
from pathlib import Path

import pytest

from hybrid_grpo.cli.main import main
from tests.support.tiny import tiny_tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples/reward_plugin.py"


@pytest.fixture
def score(tmp_path, capfd):
    def score(rows, *flags):
        (path := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        status = main(["score", str(path), *map(str, flags)])
        out, err = capfd.readouterr()
        return status, [json.loads(line) for line in out.splitlines()], err

    return score


def test_the_example_plugin_gives_a_line_per_row(score):
    rows = [{"completion": "It is 4", "answer": 4}, {"completion": "Not 4 but 5", "answer": "4"}]
    names = ["names_the_answer", "finished", "compute_score"]
    flags = ["--external_plugins", EXAMPLE, "--reward_funcs", *names, "--reward_weights", 1, 2, 4]
    status, lines, err = score(rows, *flags, "--max_completion_length", 4)
    assert status == 0
    assert lines == [
        {"rewards": dict(zip(names, [1, 1, 1], strict=True)), "reward": 7},
        {"rewards": dict(zip(names, [1, 0, 0], strict=True)), "reward": 1},
    ]
    assert "rewards/compute_score/numbers/mean: 1.5" in err


def test_stdout_holds_only_scores_whatever_plugins_print_and_however_they_fail(score, tmp_path):
    (plugin := tmp_path / "noisy.py").write_text(
        "import os\nprint('imported')\n"
        "def f(completions): os.system('echo child'); return [None] * len(completions)\n"
        "def g(solution_str): print('worker'); return 1 / int(solution_str)"
    )
    flags = ["--external_plugins", plugin, "--reward_funcs", "f", "g", "--reward_on_error", "skip"]
    _, lines, err = score([{"completion": "2"}, {"completion": "0"}], *flags)
    assert [line["reward"] for line in lines] == [0.5, None]
    assert all(text in err for text in ("imported", "child", "worker", "rows.jsonl, line 2", "rewards/g/errors: 1"))


def test_lengths_come_from_the_ids_or_the_tokenizer_or_with_a_notice_from_words(score, tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path)  # a token per byte
    rows = [{"completion": "ab cd", "completion_ids": [1, 2, 3]}, {"completion": "ab cd"}]
    flags = ["--reward_funcs", "soft_overlong", "--soft_max_length", 11, "--soft_cache_length", 10]
    for more, expected in [(["--model", tmp_path], [-0.2, -0.4]), ([], [-0.2, -0.1])]:
        _, lines, err = score(rows, *flags, *more)
        assert [line["reward"] for line in lines] == expected
        assert ("each word counts as a token" in err) == (not more)


@pytest.mark.parametrize(
    ("rows", "flags", "phrase"),
    [
        ([], [], "has no rows"),
        ([{"completion": "4", "answer": 4}, {"text": "4"}], [], "line 2: a row needs the column completion"),
        ([{"completion": "4"}], [], "line 1: the reward accuracy needs the column solution or answer"),
        ([{"completion": "4", "completion_ids": 3}], [], "completion_ids is 3"),
        ([{"completion": "4"}], ["--model", "/"], "can't load its tokenizer.json"),
        ([{"completion": "4"}], ["--reward_model", "/"], "the prompt is missing"),
    ],
)
def test_a_mistake_gets_one_message(score, rows, flags, phrase):
    status, lines, err = score(rows, "--reward_funcs", "accuracy", *flags)
    assert (status, lines, len(err.splitlines())) == (2, [], 1)
    assert phrase in err


def test_the_command_loads_no_heavy_library(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"completion": "4"}')
    code = "import sys; from hybrid_grpo.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "score", path, "--reward_funcs", "format"]
    line, modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert json.loads(line) == {"rewards": {"format": 0}, "reward": 0}
    assert not {"torch", "transformers", "datasets", "math_verify", "swift"}.intersection(modules.split())
