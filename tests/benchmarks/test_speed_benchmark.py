"""The benchmark against TRL measures the work that it says. Its figures are no test's business."""

import json
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from benchmarks.speed_cases import CASES, GENERATIONS, training_flops, write_model
from benchmarks.speed_meter import Meter
from benchmarks.speed_sides import run
from benchmarks.speed_turns import in_turns
from tests.support.ranks import in_fresh_process

ROOT = Path(__file__).parents[2]
CASE = CASES["tiny"]
SIDE = """
def side(log, name, pause):
    for step in "123":
        with open(log, "a") as file:
            file.write(name + step + " ")
        pause()
    return name
"""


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


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_another_commit_is_timed_beside_this_checkout(tmp_path):
    words = ["--tiny", "--sides", "ours", "--against", "HEAD", "--cpu_seconds", "--json", tmp_path / "speed.json"]
    done = subprocess.run([sys.executable, ROOT / "benchmarks/speed.py", *words], capture_output=True, text=True)
    assert "ours_over_old_wall" in done.stdout, done.stderr
    (result,) = json.loads((tmp_path / "speed.json").read_text())["results"]
    ours, old = result["runs"]["ours"], result["runs"]["old"]
    assert result["figures"]["ours_over_old"] == ours["cpu_seconds"] / old["cpu_seconds"]
    assert done.returncode == len(result["missed"]) == (result["figures"]["ours_over_old"] > 1.1)


def test_sides_take_turns_and_none_is_always_the_first(tmp_path, monkeypatch):
    (tmp_path / "side.py").write_text(SIDE)  # a module of its own, which a new process imports without torch
    monkeypatch.syspath_prepend(tmp_path)
    side = partial(import_module("side").side, tmp_path / "log")
    assert in_turns([partial(side, "a"), partial(side, "b")]) == ["a", "b"]
    with pytest.raises(SystemExit, match="A run failed"):
        in_turns([partial(side, None), partial(side, "c")])
    assert (tmp_path / "log").read_text() == "a1 b1 a2 b2 a3 b3 "


def test_a_time_is_the_median_after_the_first_step_and_leaves_out_the_pauses(monkeypatch):
    now = []
    clocks = SimpleNamespace(perf_counter=lambda: sum(now), process_time=lambda: sum(now) / 2)
    monkeypatch.setattr("benchmarks.speed_meter.time", clocks)
    meter = Meter(on_gpu=False, cpu_seconds=False, pause=lambda: now.append(1000))
    for seconds in (100, 1, 20, 3):
        now.append(seconds)
        meter.end_step()
    assert [meter.result()[f"{name}_seconds"] for name in ("step", "wall", "cpu")] == [3, 3, 1.5]


def test_the_flops_behind_mfu_are_those_that_torch_counts(model):
    """With no prompt, nothing is shared. Eager attention computes the whole square, of which half is needed."""
    case, length = replace(CASE, groups=1, prompt_tokens=0, completion_tokens=16), 16
    policy = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    with FlopCounterMode(display=False) as counter:
        policy(torch.zeros(GENERATIONS, length, dtype=torch.int64))
    counts = counter.get_flop_counts()["Global"]
    forward = counter.get_total_flops() - counts[torch.ops.aten.bmm] / 2
    assert training_flops(case, model, GENERATIONS * length) == pytest.approx(4 * forward, rel=1e-3)
