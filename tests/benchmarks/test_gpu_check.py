import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from benchmarks.gpu_check import Report, goal_line
from benchmarks.main_job import lora_flops
from hybrid_grpo.models.config import describe
from tests.support.tiny import tiny_config

SCRIPT = Path(__file__).parents[2] / "benchmarks/gpu_check.py"


def test_the_check_needs_no_heavy_package_and_does_not_pass_without_a_gpu(tmp_path):
    hidden = "import sys\nsys.modules.update(dict.fromkeys(['vllm', 'datasets', 'math_verify']))"
    (tmp_path / "sitecustomize.py").write_text(hidden)  # importing one of these now fails
    command = [sys.executable, SCRIPT, "--tiny", "--json", tmp_path / "report.json"]
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (result.returncode, report["passed"]) == (1, False)
    assert report["tests"]["status"] == 0, result.stdout
    assert {case["outcome"] for case in report["tests"]["cases"]} == {"skipped"}
    assert any("test_a_cuda_run_trains_as_plain_transformers" in case["test"] for case in report["tests"]["cases"])
    assert report["benchmarks"]["loss_kernels"]["figures"]["results"]
    assert list(report["benchmarks"]["speed"]["figures"]["results"][0]["runs"]) == ["ours"]  # TRL needs datasets
    statuses = {name: part["status"] for name, part in report["benchmarks"].items()}
    assert statuses == {"main_job": 2, "loss_kernels": 0, "lora_rank": 0, "rehearsal": 0, "speed": 0}
    assert "vLLM, which is not installed" in result.stderr
    assert report["benchmarks"]["lora_rank"]["figures"]["tflops"] > 0
    assert [goal["met"] for goal in report["goals"]] == [None] * 3 and report["goals"][2]["value"] > 0
    assert result.stdout.count("not measured on a GPU") == 3


@pytest.mark.parametrize(
    ("mfu", "train_ratio", "frozen", "verdict"),
    [(0.5, 2.0, 1.1, "met"), (0.49, 1.9, 1.11, "MISSED"), (None, None, None, "not measured on a GPU")],
)
def test_each_goal_is_printed_with_its_target_and_whether_it_is_met(tmp_path, mfu, train_ratio, frozen, verdict):
    head = [("H8192/TP4", "trainable", 1.02), ("H8192/TP4", "frozen", frozen), ("H896", "frozen", 1.4)]
    rows = [{"part": "ours", "shape": shape, "mode": mode, "over_gemms": ratio} for shape, mode, ratio in head]
    report = Report(tmp_path / "report.json", "H100", {})
    report.update("lora_rank", {"figures": {"mfu": mfu}})
    report.update("speed", {"figures": {"results": [{"figures": {"train_ratio": train_ratio}}]}})
    report.update("loss_kernels", {"figures": {"device": "H100", "results": rows}})
    lines = map(goal_line, json.loads((tmp_path / "report.json").read_text())["goals"])
    for line, target in zip(lines, ["at least 0.50", "at least 2.00", "at most 1.10"], strict=True):
        assert target in line and line.endswith(verdict)


def test_the_main_job_comes_first_and_a_check_that_is_ended_keeps_its_figures(tmp_path):
    path, parts = tmp_path / "report.json", {}
    with subprocess.Popen([sys.executable, SCRIPT, "--tiny", "--json", path]) as check:
        seen = []
        while check.poll() is None and "loss_kernels" not in parts:
            time.sleep(0.1)
            parts = json.loads(path.read_text())["benchmarks"] if path.exists() else {}
            seen.append(parts.get("main_job", {}))
        children = psutil.Process(check.pid).children()
        check.terminate()
    assert children and not any(child.is_running() for child in children)
    assert any(part.get("figures") and "status" not in part for part in seen), "no figure came before the part's end"
    report = json.loads(path.read_text())
    job, figures = report["benchmarks"]["main_job"], report["benchmarks"]["main_job"]["figures"]
    assert (job["status"], report["finished"], report["passed"]) == (0, False, False), job
    assert "LoRA in bfloat16" in figures["run"] and "shared weights, sleep level 1" in figures["run"]
    assert "graphs" not in figures["run"] and figures["speed"]["mfu"] is None  # a CPU has neither
    assert figures["speed"]["tokens_per_second"] > 0 and len(figures["steps"]) == 2
    assert all(0 < figures["errors"][name] <= limit for name, limit in figures["limits"].items())


def test_the_flops_behind_mfu_are_those_that_torch_counts_for_frozen_weights():
    """Eager attention computes the whole square, of which half is needed."""
    config, tokens = tiny_config(), 16
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").requires_grad_(False)
    inputs = torch.zeros(1, tokens, config.hidden_size, requires_grad=True)
    with FlopCounterMode(display=False) as counter:
        model(inputs_embeds=inputs.detach())
        model(inputs_embeds=inputs).logits.sum().backward()
    counted = counter.get_total_flops() - counter.get_flop_counts()["Global"][torch.ops.aten.bmm] / 2
    spec, row = describe(config), {"group": 0, "prompt_ids": [0], "completion_ids": [0] * tokens}
    assert lora_flops(spec, [row]) == pytest.approx(counted, rel=1e-3)
    short = {"group": 0, "prompt_ids": [0] * 100, "completion_ids": [0]}
    assert lora_flops(spec, [short] * 2) - lora_flops(spec, [short]) == 6 * spec.vocab * spec.hidden  # the prompt once
