"""The benchmark against TRL measures the work that it says. Its figures are no test's business."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from benchmarks.speed_cases import CASES, GENERATIONS, training_flops, write_model
from benchmarks.speed_sides import run
from tests.support.ranks import in_fresh_process

CASE = CASES["tiny"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_model(CASE, folder := tmp_path_factory.mktemp("speed") / "model")
    return folder


@pytest.mark.parametrize(("side", "tokens"), [("ours", 2 * (12 + 8 * 4)), ("trl", 2 * 8 * (12 + 5))])
def test_each_side_trains_on_the_stated_lengths_and_has_every_phase_timed(model, side, tokens):
    if side == "trl":
        pytest.importorskip("trl")
    figures = in_fresh_process(run, side, CASE, model, 1, False)
    assert figures["computed_tokens"] == tokens
    assert all(0 < figures[f"{phase}_seconds"] < figures["step_seconds"] for phase in ("sample", "reward", "train"))


def test_the_flops_behind_mfu_are_those_that_torch_counts(model):
    """With no prompt, nothing is shared. Eager attention computes the whole square, of which half is needed."""
    case, length = replace(CASE, groups=1, prompt_tokens=0, completion_tokens=16), 16
    policy = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        policy(torch.zeros(GENERATIONS, length, dtype=torch.int64))
    counts = counter.get_flop_counts()["Global"]
    forward = counter.get_total_flops() - counts[torch.ops.aten.bmm] / 2
    assert training_flops(case, model, GENERATIONS * length) == pytest.approx(4 * forward, rel=1e-3)
