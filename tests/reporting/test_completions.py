import pytest

from tests.support.command import hybrid_grpo, read_lines, train_words
from tests.support.tiny import write_tiny_model

# Rank 1 encodes no line until the second step's rewards run. Then rank 1 crashes, and its encoding is slow.
PLUGIN = """
import os, threading, time
from hybrid_grpo.reporting import completions as log
from hybrid_grpo.rollout_manager import RolloutManager

crashed, calls = threading.Event(), []

def encode_line(*args, encode=log.encode_line):
    if os.environ["RANK"] == "1":
        assert crashed.wait(60), "the step waited for its log"
        time.sleep(0.5)
    return encode(*args)

def score(*args, score=RolloutManager.score):
    calls.append(score(*args))
    if len(calls) == 2 and os.environ["RANK"] == "1":
        crashed.set()
        raise MemoryError("in step 2")
    return calls[-1]

if not hasattr(log, "is_patched"):  # a plugin is loaded more than once
    log.encode_line, RolloutManager.score, log.is_patched = encode_line, score, True

def constant(completions):
    return [1.0] * len(completions)
"""


def test_the_next_step_does_not_wait_for_the_log_and_a_rank_that_crashes_does(tmp_path):
    """No sample has an advantage, so the step also compares one sample with the sampler, on that sample's holder."""
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    model = write_tiny_model(tmp_path / "model", num_hidden_layers=1)
    flags = {"external_plugins": plugin, "reward_funcs": "constant", "beta": 0, "save_steps": 9}
    sizes = {"max_completion_length": 3, "global_batch_size": 6, "num_generations": 2}
    outcome = hybrid_grpo(train_words(model, tmp_path, **flags | sizes), NPROC_PER_NODE="2")
    assert outcome.status == 1 and "MemoryError: in step 2" in outcome.output, outcome.output
    assert [line["group"] for line in read_lines(tmp_path / "run/completions.jsonl")] == [0, 0, 1, 1, 2, 2]
    assert read_lines(tmp_path / "run/logging.jsonl")[0]["rollout/logprob_gap"] == pytest.approx(0, abs=1e-4)
