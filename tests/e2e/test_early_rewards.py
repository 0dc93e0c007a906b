from tests.support.command import read_lines, train
from tests.support.tiny import write_tiny_model

# The sampler can't go to sleep before the workers have scored all 12 completions.
PLUGIN = """
import sys, time
from pathlib import Path

SCORED = Path(__file__).with_name("scored")

def length(solution_str):
    with SCORED.open("a") as file:
        file.write(".")
    return len(solution_str)

def once_all_are_scored(sampler):
    deadline = time.monotonic() + 120
    while STARTED and SCORED.stat().st_size < 12:
        assert time.monotonic() < deadline, "no reward was begun during sampling"
        time.sleep(0.05)
    STARTED.append(True)

STARTED = []
SCORED.touch()
if module := sys.modules.get("hybrid_grpo.rollout.hf_engine"):
    module.TransformersSampler.sleep = once_all_are_scored
    SCORED.with_name("watched").touch()
"""


def test_workers_score_while_sampling_goes_on_and_each_completion_once(tmp_path):
    (tmp_path / "plugin.py").write_text(PLUGIN)
    flags = {"external_plugins": tmp_path / "plugin.py", "reward_funcs": "length", "max_steps": 1, "use_vllm": False}
    rows = read_lines(train(write_tiny_model(tmp_path / "model"), tmp_path, **flags) / "completions.jsonl")
    assert (tmp_path / "watched").exists() and (tmp_path / "scored").read_text() == "." * 12
    assert [row["reward"] for row in rows] == [len(row["completion"]) for row in rows]
