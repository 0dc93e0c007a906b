import json
from dataclasses import replace

import pytest

from benchmarks.rehearsal import agrees, main
from benchmarks.rehearsal_cases import ATTENTION_CASES, CASES, HYBRID_CASES, RECIPE_CASES, TINY_LAYERS
from benchmarks.rehearsal_rank import rehearse
from tests.support.ranks import in_fresh_process

SMALL_CASES = [
    *(replace(case, layers=TINY_LAYERS) for case in ATTENTION_CASES[1:]),
    *(replace(case, layers=6) for case in HYBRID_CASES[:3]),  # six layers include one with full attention
    replace(RECIPE_CASES["qwen2.5-72b-fp8-lora-2gpu"], layers=TINY_LAYERS),
]


@pytest.mark.parametrize("case", SMALL_CASES, ids=lambda case: case.name)
def test_the_planned_peaks_are_those_of_the_trainers_own_tensors(case):
    result = in_fresh_process(rehearse, case, True)
    planned, measured = result["planned_gib"], result["measured_gib"]
    assert agrees(planned["training"], measured["training"]), result
    bucket = 0.25  # random weights are loaded without one
    assert -0.01 < planned["start-up"] - measured["start-up"] < bucket + 0.01


def test_the_tiny_benchmark_rehearses_the_first_case_and_follows_shared_weights(tmp_path):
    assert in_fresh_process(main, ["--tiny", "--json", str(tmp_path / "figures.json")]) == 0
    report = json.loads((tmp_path / "figures.json").read_text())
    assert [case["case"] for case in report["cases"]] == [CASES[0].name] and report["device"] == "fake tensors"
    assert report["graph"]["follows_the_policy"] and not report["graph"]["captured"]
