"""The figures here are those that version 0.1.0 gave, and that its checkpoints hold."""

import json
from pathlib import Path

from hybrid_grpo.cli.train import COMMAND
from hybrid_grpo.data.dataset import ShuffledOrder
from hybrid_grpo.job import InMemory
from hybrid_grpo.job.inputs import load_inputs
from hybrid_grpo.models.source import ModelSource

MODEL = str(Path(__file__).parents[1] / "checkpoint/format_1/model")


def load(flags, saved):
    words = ["--model", MODEL, "--reward_funcs", "format", "--max_completion_length", "8", *flags.split()]
    return load_inputs(COMMAND.parse(words).settings, ModelSource.open(MODEL), InMemory(), saved_digests=saved)


def test_the_same_rows_are_drawn_dropped_held_out_and_taken_first(tmp_path):
    rows = ({"question": f"{i} + 1?" * (1 + i % 3), "answer": [i, str(i), None][i % 3]} for i in range(40))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    inputs = load("--dataset a.jsonl#30 a.jsonl --max_length 36 --split_dataset_ratio 0.1", {})
    assert inputs.digests == {
        "a.jsonl#30": "545c66dba3286e100b6c6f3d556ac496",
        "a.jsonl": "00f9fa370194aadec96c5a8a3985c69d",
    }
    assert [prompt.row for prompt in inputs.splits.validation] == [24, 18, 24]
    first = ShuffledOrder(inputs.splits.train, 42, "prompt order").take(0, 6)
    assert [prompt.row for prompt in first] == [21, 28, 25, 22, 6, 15]


def test_a_folder_has_guessed_types_only_for_a_checkpoint_that_was_trained_on_them(tmp_path, notices):
    (tmp_path / "sums").mkdir()
    (tmp_path / "sums/train.csv").write_text("question,answer\nBond?,007\nOne?,1\n")
    saved = {"sums": "cbc42b323f8230b4bf94e4e1e83cc104"}
    resumed = load("--dataset sums", saved)
    assert (resumed.digests, resumed.splits.train[0].columns["answer"]) == (saved, 7)
    assert "guesses their columns' types" in notices[-1]
    notices.clear()
    for other in (load("--dataset sums", {}).digests, {"sums": "changed since"}):
        inputs = load("--dataset sums", other)
        assert (inputs.splits.train[0].columns["answer"], notices) == ("007", [])


def test_a_cell_keeps_its_line_endings_except_for_a_checkpoint_that_was_trained_without_them(tmp_path, notices):
    (tmp_path / "a.csv").write_bytes(b'question,answer\r\n"One\r\ntwo\rthree\n?",1\r\nNext?,2\r\n')
    rows = load("--dataset a.csv", {}).splits.train
    assert [(row.columns["question"], row.columns["answer"]) for row in rows] == [
        ("One\r\ntwo\rthree\n?", "1"),
        ("Next?", "2"),
    ]
    resumed = load("--dataset a.csv", {"a.csv": "3f9c7de7975d42d2b78665b5ef82991d"})
    assert resumed.splits.train[0].columns["question"] == "One\ntwo\nthree\n?"
    assert "each line ending inside a CSV cell" in notices[-1]
