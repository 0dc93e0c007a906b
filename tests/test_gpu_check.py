import json
import os
import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[1] / "benchmarks/gpu_check.py"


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
    assert statuses == {"loss_kernels": 0, "rehearsal": 0, "speed": 0}
