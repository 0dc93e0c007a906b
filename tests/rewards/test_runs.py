"""Rewards in real training runs."""

import json
from statistics import fmean

from pytest import approx

from tests.support.command import hybrid_grpo, read_lines, train_words
from tests.support.tiny import write_tiny_model

PLUGIN = """
def fades(completions, trainer_state):
    step = trainer_state.global_step + 1
    return [float("nan") if step in (2, 3) or step > 4 else len(text) for text in completions]

def graded(solution_str, ground_truth, level):
    return {"score": len(solution_str) / level, "acc": ground_truth == "1", "note": f"saw {ground_truth}"}

def as_in_trl(completions, prompts):
    assert all(prompt[0]["content"] == "Be brief." for prompt in prompts)
    lengths = [len(completion[0]["content"]) for completion in completions]
    return [length - max(lengths[i - i % 2 : i - i % 2 + 2]) for i, length in enumerate(lengths)]
"""
SMALL = {"num_generations": 2, "global_batch_size": 4, "per_device_train_batch_size": 2, "beta": 0}


def words(tmp_path, **flags):
    (plugin := tmp_path / "plugin.py").write_text(PLUGIN)
    model = write_tiny_model(tmp_path / "model")
    return train_words(model, tmp_path, external_plugins=plugin, max_completion_length=4, **SMALL, **flags)


def test_a_run_whose_reward_turns_nan_warns_each_time_and_saves_and_stops_after_ten_steps(tmp_path):
    outcome = hybrid_grpo(words(tmp_path, reward_funcs="fades", max_steps=30, save_steps=100), NPROC_PER_NODE="2")
    run = tmp_path / "run"
    assert outcome.status == 2 and "Traceback" not in outcome.output, outcome.output
    assert outcome.output.count("No completion has had a score for 10 steps in a row") == 1
    shares = [line["rewards/fades/unscored_ratio"] for line in read_lines(run / "logging.jsonl")]
    assert shares == [0, 1, 1, 0] + [1] * 10
    warnings = read_lines(run / "warnings.jsonl")
    assert [line["step"] for line in warnings if "no completion of this step" in line["text"]] == [2, 5]
    assert (run / "checkpoint-14/training_state").is_dir()


def test_a_run_logs_by_data_source_and_keeps_all_that_score_needs(tmp_path):
    rows = [
        {"question": f"Row {i}", "answer": str(i % 2), "level": i + 1, "data_source": "ab"[i % 2]} for i in range(4)
    ]
    (data := tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    names = ["graded", "as_in_trl", "accuracy"]
    flags = {"dataset": data, "val_dataset": data, "eval_pass_reward": "graded/acc", "system": "Be brief."}
    outcome = hybrid_grpo(words(tmp_path, reward_funcs=names, max_steps=2, reward_workers=1, **flags))
    assert outcome.status == 0, outcome.output

    lines, log = (read_lines(tmp_path / "run" / name) for name in ("completions.jsonl", "logging.jsonl"))
    steps = {line["step"]: line for line in log if "loss" in line}
    for line in lines:
        row = rows[line["row"]]
        assert (line["gold"], line["data_source"], line["row_columns"]) == (row["answer"], row["data_source"], row)
        assert line["reward_outputs"] == {"graded": {"acc": row["answer"] == "1", "note": f"saw {row['answer']}"}}
        same = [each["reward"] for each in lines if (each["step"], each["gold"]) == (line["step"], line["gold"])]
        assert steps[line["step"]][f"data_source/{row['data_source']}/reward"] == approx(fmean(same))
    assert [log[-1][f"eval_{name}pass@1"] for name in ("", "data_source/a/", "data_source/b/")] == [0.5, 0, 1]
    evaluated = read_lines(tmp_path / "run/eval_completions.jsonl")[-1]
    assert (evaluated["gold"], evaluated["completions"][0]["reward_outputs"]["graded"]["note"]) == ("1", "saw 1")

    plugin = ["--external_plugins", tmp_path / "plugin.py", "--reward_workers", 1]
    again = hybrid_grpo(["score", tmp_path / "run/completions.jsonl", *plugin, "--reward_funcs", *names])
    scores = [json.loads(line) for line in again.output.splitlines() if line.startswith("{")]
    assert scores == [{"rewards": line["rewards"], "reward": line["reward"]} for line in lines], again.output


def test_eval_runs_a_reward_from_trl_and_reports_by_data_source(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text("from trl.rewards import think_format_reward")
    (data := tmp_path / "rows.jsonl").write_text(json.dumps({"question": "Hi", "data_source": "a"}))
    flags = ["--val_dataset", data, "--reward_funcs", f"{plugin}:think_format_reward", "--max_completion_length", 4]
    outcome = hybrid_grpo(["eval", "--model", write_tiny_model(tmp_path / "model"), *flags, "--use_vllm", "false"])
    assert outcome.status == 0 and "as in TRL" in outcome.output, outcome.output
    *_, totals = (json.loads(line) for line in outcome.output.splitlines() if line.startswith("{"))
    assert totals["data_source/a/reward"] == totals["data_source/a/pass@1"] == 0
