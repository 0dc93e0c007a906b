import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rewards.batches import groups_of
from tests.support.tiny import tiny_tokenizer

EXAMPLE = Path(__file__).parents[2] / "examples/reward_plugin.py"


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
        ([{"completion": "4"}], [], "line 1 (row 0): the reward accuracy needs the column solution or answer"),
        ([{"completion": "4", "completion_ids": 3}], [], "completion_ids is 3"),
        ([{"completion": "4"}], ["--model", "/"], "can't load its tokenizer.json"),
        ([{"completion": "4"}], ["--reward_model", "/"], "the prompt is missing"),
    ],
)
def test_a_mistake_gets_one_message(score, rows, flags, phrase):
    status, lines, err = score(rows, "--reward_funcs", "accuracy", *flags)
    assert (status, lines, len(err.splitlines())) == (2, [], 1)
    assert phrase in err


@pytest.mark.parametrize("read", ["completion[0]['content']", "completion[-1].get('content')"])
def test_a_reward_written_for_trl_gets_chat_turns(score, tmp_path, read):
    (plugin := tmp_path / "r.py").write_text(f"def f(completions): return [len({read}) for completion in completions]")
    assert score([{"completion": ""}], "--reward_funcs", f"{plugin}:f")[1][0]["reward"] == 0
    rows = [{"completion": "abc", "prompt": "hi"}, {"completion": [{"role": "assistant", "content": "abcde"}]}]
    status, lines, err = score(rows, "--reward_funcs", f"{plugin}:f")
    assert (status, [line["reward"] for line in lines]) == (0, [3, 5]) and "as in TRL" in err
    assert score(rows, "--reward_funcs", f"{plugin}:f", "--reward_completions", "text")[0] == 2


def test_chat_turns_can_be_asked_for_and_never_hide_another_error(score, tmp_path):
    (plugin := tmp_path / "r.py").write_text(
        "def size(completions): return [*map(len, completions)]\n"
        "def broken(completions): return [None in text for text in completions]"
    )
    for shape, expected in [("auto", 3), ("chat", 1)]:
        _, [line], _ = score([{"completion": "abc"}], "--reward_funcs", f"{plugin}:size", "--reward_completions", shape)
        assert line["reward"] == expected
    status, _, err = score([{"completion": "abc"}], "--reward_funcs", f"{plugin}:broken")
    assert status == 2 and "requires string as left operand" in err


def test_a_worker_or_its_child_that_takes_too_much_memory_costs_one_score(score, tmp_path):
    (plugin := tmp_path / "r.py").write_text(
        "import subprocess, sys, time\n"
        "model = b'x' * 2**27  # what the import takes doesn't count\n"
        "def f(solution_str): exec(solution_str); return 1"
    )
    hog = "import time; kept = b'x' * 2**28; time.sleep(20)"
    texts = [hog, "time.sleep(0.5)", f"subprocess.run([sys.executable, '-c', {hog!r}])"]
    flags = ["--reward_funcs", f"{plugin}:f", "--reward_memory_gb", 0.1, "--reward_workers", 1]
    status, lines, err = score([{"completion": text} for text in texts], *flags)
    assert (status, [line["reward"] for line in lines]) == (0, [0, 1, 0])
    assert "killed for using over 0.1 GiB (--reward_memory_gb)" in err and "line 1 (row 0)" in err


def test_a_column_that_was_too_long_to_log_is_named(score, reward_manager):
    logging = reward_manager("def f(): return [1]", context={"flags": {"log_completions": True}})
    [group] = logging.score(groups_of("4", answer=4, tests="x" * 40_000))
    _, lines, err = score([{"completion": "4", **group.scores[0].extras}], "--reward_funcs", "accuracy")
    assert lines[0]["reward"] == 1 and "lack the columns tests" in err


def test_a_logged_episode_keeps_its_messages_and_turns(score, tmp_path):
    (plugin := tmp_path / "r.py").write_text(
        "def f(messages, response_token_ids, rollout_infos):\n"
        "    return [len(messages[0]) == 4 and response_token_ids == [[[5, 6], [8]]] and rollout_infos[0]['num_turns']]"
    )
    messages = [{"role": role, "content": "x"} for role in ("user", "assistant") * 2]
    line = {"completion": "x", "completion_ids": [5, 6, 7, 8], "loss_mask": [1, 1, 0, 1], "messages": messages}
    line |= {"rollout_infos": {"num_turns": 2}, "row_columns": {"prompt": "x"}}
    assert score([line], "--reward_funcs", f"{plugin}:f")[1][0]["reward"] == 2


def test_the_command_loads_no_heavy_library(tmp_path):
    (path := tmp_path / "rows.jsonl").write_text('{"completion": "4"}')
    code = "import sys; from hybrid_grpo.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    command = [sys.executable, "-c", code, "score", path, "--reward_funcs", "format"]
    line, modules = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert json.loads(line) == {"rewards": {"format": 0}, "reward": 0}
    assert not {"torch", "transformers", "datasets", "math_verify", "swift"}.intersection(modules.split())
