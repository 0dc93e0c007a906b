"""Unusual dataset files, given to the real command."""

import gzip
import resource
from pathlib import Path

import pytest

from tests.support.command import hybrid_grpo, read_lines, run_here, train, train_words
from tests.support.ranks import in_fresh_process
from tests.support.tiny import write_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def run_with_two_more_gib(words):
    limit = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + 2**31
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    return run_here(words, {})


def test_a_row_of_a_json_array_that_would_not_fit_in_memory_is_refused_for_its_size(model, tmp_path):
    rows = tmp_path / "rows.json.gz"
    rows.write_bytes(gzip.compress(b'[{"prompt": "a"},\n{"prompt": "') + gzip.compress(b"x" * 2**20) * 4096)
    outcome = in_fresh_process(run_with_two_more_gib, train_words(model, tmp_path, dataset=rows, dry_run=True))
    assert (outcome.status, "line 2: the row is over" in outcome.output) == (2, True), outcome.output


def test_a_csv_cell_is_trained_on_as_written_and_a_run_that_changed_it_still_resumes(model, tmp_path):
    def prompts(run):
        return ["One\r\ntwo" in line["prompt"] for line in read_lines(run / "completions.jsonl")]

    rows = tmp_path / "rows.csv"
    flags = {"dataset": rows, "global_batch_size": 4, "max_completion_length": 2, "resume_from_checkpoint": "auto"}
    rows.write_bytes(b'prompt\n"One\ntwo"\n')  # what version 0.1.0 made of the file below
    earlier = train(model, tmp_path / "earlier", max_steps=1, **flags)
    rows.write_bytes(b'prompt\r\n"One\r\ntwo"\r\n')
    assert prompts(train(model, tmp_path / "new", max_steps=1, **flags)) == [True] * 4
    outcome = hybrid_grpo(train_words(model, earlier.parent, max_steps=2, **flags))
    assert (outcome.status, "each line ending inside a CSV cell" in outcome.output) == (0, True), outcome.output
    assert prompts(earlier) == [False] * 8
