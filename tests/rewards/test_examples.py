import json
import runpy
from pathlib import Path
from threading import Thread

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


def rows_of(name):
    return [json.loads(line) for line in (EXAMPLES / name).read_text().splitlines()]


@pytest.fixture
def judge(monkeypatch):
    with runpy.run_path(str(EXAMPLES / "judge_mock.py"))["MockJudge"](0) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("JUDGE_URL", f"http://127.0.0.1:{server.server_port}/v1")
        monkeypatch.setenv("JUDGE_MODEL", "mock")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("JUDGE_API_KEY", raising=False)
        yield server
        server.shutdown()


@pytest.mark.parametrize(("flags", "limit"), [([], 16), (["--reward_concurrency", 5], 5)])
def test_a_judge_that_refuses_one_request_in_13_loses_no_score_and_gets_few_repeats(score, judge, flags, limit):
    status, lines, err = score(rows_of("judge.jsonl") * 22, "--reward_funcs", f"{EXAMPLES}/judge.py:judge", *flags)
    assert (status, [line["reward"] for line in lines]) == (0, [1, 0] * 22), err
    assert judge.requests == 44 + 3  # each refusal costs one more, which is 1.07 per completion
    assert 4 < judge.most_in_flight <= limit


def test_code_passes_only_if_its_tests_run_to_the_end_within_the_limits(score):
    rows = rows_of("unit_tests.jsonl")
    status, lines, err = score(rows, "--reward_funcs", f"{EXAMPLES}/unit_tests.py:passes_tests")
    assert (status, [line["reward"] for line in lines]) == (0, [1, 0, 0, 0]), err

    passes_tests = runpy.run_path(str(EXAMPLES / "unit_tests.py"))["passes_tests"]
    assert passes_tests(rows[3]["completion"], rows[3]["tests"])["output"].endswith("MemoryError")
    for code in ("exit(0)", "import os; print('passed'); os._exit(0)", "while True: print('x' * 999)"):
        assert passes_tests(f"```python\n{code}\n```", "pass")["score"] == 0
    assert passes_tests("I can't.", "pass") == {"score": 0, "output": "no code block"}
