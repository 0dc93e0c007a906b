"""How plugins are imported. Each test runs the real command, because imports last for a process."""

import json
import subprocess
import sys

import pytest


@pytest.fixture
def run(tmp_path):
    def run(files, *flags):
        for name, source in files.items():
            (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source)
        (tmp_path / "rows.jsonl").write_text(json.dumps({"completion": r"\frac{2}{4}", "answer": "1/2"}))
        command = [sys.executable, "-m", "hybrid_grpo", "score", "rows.jsonl", "--reward_workers", "1", *flags]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return json.loads(done.stdout)["rewards"] if done.returncode == 0 else done.returncode, done.stderr

    return run


def test_a_neighbour_replaces_no_installed_package_and_can_still_be_imported(run):
    files = {
        "mine/math_verify.py": "raise ImportError('the neighbour')",
        "mine/colorsys.py": "raise ImportError('the neighbour')",
        "mine/helper.py": "VALUE = 3",
        "mine/__init__.py": "raise ImportError('only a relative import runs this')",
        "mine/plugin.py": "import colorsys, helper\ndef f(solution_str): return helper.VALUE + colorsys.ONE_THIRD * 3",
    }
    rewards, err = run(files, "--external_plugins", "mine/plugin.py", "--reward_funcs", "f", "accuracy")
    assert rewards == {"f": 4, "accuracy": 1}, err
    assert err.count("write `from . import colorsys`") == 1 and "helper" not in err


def test_file_and_name_reach_functions_of_one_name_with_relative_imports(run):
    files = {
        "a/json.py": "VALUE = 1",
        "a/r.py": "from .json import VALUE\ndef f(solution_str): return VALUE\ndef format(): pass",
        "b/__init__.py": "SCALE = 10",
        "b/common.py": "VALUE = 2",
        "b/tasks/r.py": "from .. import SCALE, common\ndef f(completions): return [SCALE * common.VALUE]",
    }
    rewards, err = run(files, "--reward_funcs", "a/r.py:f", "b/tasks/r.py:f", "format")
    assert rewards == {"a/r.py:f": 1, "b/tasks/r.py:f": 20, "format": 0}, err


@pytest.mark.parametrize(
    ("name", "phrase"), [("r.py:breif", "Did you mean brief?"), ("gone.py:f", "--reward_funcs gone.py:f: no such file")]
)
def test_a_wrong_file_or_name_gets_one_message(run, name, phrase):
    status, err = run({"r.py": "def brief(): pass"}, "--reward_funcs", name)
    assert (status, len(err.splitlines())) == (2, 1) and phrase in err


def test_a_plugin_that_needs_no_outer_package_does_not_run_it(run):
    reward = "\ndef f(solution_str): return VALUE"
    files = {
        "big/__init__.py": "import a_package_that_is_not_installed",
        "big/scores/table.py": "VALUE = 7",
        "big/scores/__init__.py": f"from .table import VALUE{reward}",
        "big/scores/r.py": f"try: from .table import VALUE\nexcept ImportError: from table import VALUE{reward}",
    }
    names = ["big/scores/__init__.py:f", "big/scores/r.py:f"]
    rewards, err = run(files, "--reward_funcs", *names)
    assert rewards == dict.fromkeys(names, 7), err
