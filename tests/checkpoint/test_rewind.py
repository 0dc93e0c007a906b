"""A resume removes exactly the lines that it will write again."""

import json

import pytest

from hybrid_grpo.reporting.run_folder import EVAL_ROWS, LOG, RunFolder

# (step, whether the line is an evaluation's), in the order in which a run writes them
LINES = [(0, True), (1, False), (2, False), (2, False), (2, True), (9, False), (10, False), (10, True), (11, False)]
ENDINGS = {"whole": "", "cut": '{"step": 1', "cut-later": '{"step": 12, "lo', "zeros": "\0" * 99, "blank": "\n\n"}


def text_of(lines):
    value = 'a\n{"step": 0, '
    return "".join(json.dumps({"step": step, "eval_x" if held else "x": value * step}) + "\n" for step, held in lines)


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_log_is_cut_after_the_step_or_its_evaluation(tmp_path, ending):
    for count in range(len(LINES) + 1):
        for last in [(step, evaluated) for step in range(13) for evaluated in (False, True)]:
            (tmp_path / LOG).write_text(text_of(LINES[:count]) + ENDINGS[ending])
            RunFolder(tmp_path).rewind(*last)
            assert (tmp_path / LOG).read_text() == text_of(line for line in LINES[:count] if line <= last)


def test_the_rows_of_an_unfinished_evaluation_go_and_a_blank_line_costs_nothing(tmp_path):
    (tmp_path / EVAL_ROWS).write_text((kept := "\n" + text_of([(1, False)]) * 2) + text_of([(2, False)]))
    RunFolder(tmp_path).rewind(2, evaluated=False)
    assert (tmp_path / EVAL_ROWS).read_text() == kept
