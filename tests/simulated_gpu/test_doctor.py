"""`hybrid-grpo doctor` on the GPU's code path, in processes that start as they would on a cluster."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.simulated_gpu


@pytest.mark.timeout(1500)
def test_the_default_doctor_runs_the_readmes_job(tmp_path):
    command = [sys.executable, "-m", "tests.support.simulated_gpu", "doctor", "--output_dir", tmp_path]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    for words in ("LoRA in bfloat16", "shared weights", "compilation and CUDA graphs", "sleep level 1"):
        assert words in done.stdout
