import importlib
import json
import os
import time
from pathlib import Path

import pytest
import torch


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("loss_kernels")


@pytest.fixture
def run(benchmark, tmp_path):
    def run(*arguments, status=0):
        assert benchmark.main(["--tiny", "--json", str(tmp_path / "results.json"), *arguments]) == status
        parts = {}
        for row in json.loads((tmp_path / "results.json").read_text())["results"]:
            parts.setdefault(row["part"], []).append(row)
        return parts

    return run


def test_tiny_run_reports_every_part_with_its_figures_or_its_cause(run):
    parts = run()
    assert set(parts) == {
        "gemms",
        "ours",
        "tiles",
        "chunks",
        "eager",
        "compile",
        "liger",
        "verl",
        "cce",
        "cce-unfiltered",
    }
    for part in ("gemms", "ours", "tiles", "chunks", "eager", "compile"):
        assert all(row["over_gemms"] > 0 for row in parts[part]), part
    assert "only on a GPU" in parts["verl"][0]["failure"]

    trainable, frozen, plain = (row["errors"] for row in parts["ours"])
    assert set(trainable) - set(frozen) == {"weight_grad"} and set(plain) == {"logprobs", "entropy"}
    assert trainable["logprobs"] < 1e-5 < parts["eager"][0]["errors"]["logprobs"]
    assert trainable["loss"] < 1e-5 and trainable["hidden_grad"] < 5e-3 and trainable["weight_grad"] < 5e-3


def test_liger_solves_the_same_problem(run):
    pytest.importorskip("liger_kernel")
    errors = run("--parts", "liger")["liger"][0]["errors"]
    assert set(errors) == {"loss", "hidden_grad", "weight_grad"}
    assert max(errors.values()) < 0.05  # It rounds logits to bf16.


def test_a_rival_that_fails_is_named_with_its_cause_and_the_run_goes_on(benchmark, run, monkeypatch, tmp_path):
    def peek(problem, mode):
        raise RuntimeError(f"{len(json.loads((tmp_path / 'results.json').read_text())['results'])} rows are written")

    rivals = {
        "raises": benchmark.Method(peek),
        "missing": benchmark.Method(peek, wheel="no-such-wheel"),
        "dies": benchmark.Method(lambda *_: os._exit(7)),
        "eager": benchmark.RIVALS["eager"],
    }
    monkeypatch.setattr(benchmark, "RIVALS", rivals)
    parts = run("--parts", *rivals)
    assert len(parts["raises"]) == 3 and parts["raises"][0]["failure"] == "RuntimeError: 6 rows are written"
    assert "no-such-wheel" in parts["missing"][0]["failure"]
    assert "status 7" in parts["dies"][0]["failure"]
    assert all("ms" in row for row in parts["eager"])


def test_a_part_that_hangs_is_ended(benchmark):
    assert list(benchmark.isolated(lambda: time.sleep(600), 0.1)) == [{"failure": "no figure for 0.1 seconds"}]


def test_the_run_fails_if_our_kernels_do(benchmark, run, monkeypatch):
    monkeypatch.setattr(benchmark, "ours", lambda *_: 1 / 0)
    assert "ZeroDivisionError" in run("--parts", status=1)["ours"][0]["failure"]


def test_full_run_without_a_gpu_points_to_tiny(benchmark, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        benchmark.main([])
    assert "pass --tiny" in capsys.readouterr().err
