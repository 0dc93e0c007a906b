"""A GPU host that lacks something is told so at start-up. The real torch runs here, on stubs of NVIDIA's libraries."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from tests.support.command import train_words
from tests.support.tiny import write_tiny_model

ROOT = Path(__file__).parents[2]
NVML = "int nvmlInit() { return 0; } int nvmlDeviceGetCount_v2(int *count) { *count = 1; return 0; }"
CUDA = "int cuInit() { return 999; } int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }"
MAJOR = int((torch.version.cuda or "0").split(".")[0])
OLD, NEW = (MAJOR - 1) * 1000 + 40, MAJOR * 1000
pytestmark = pytest.mark.skipif(not (MAJOR and shutil.which("gcc")), reason="needs gcc, and torch built for CUDA")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def on_gpu_host(folder, driver, *words, **variables):
    """Runs Python where NVML shows one GPU, and the driver is for this version of CUDA but fails to start."""
    for name, source in {"libnvidia-ml.so.1": NVML, "libcuda.so.1": CUDA}.items():
        command = ["gcc", "-shared", "-fPIC", f"-DVERSION={driver}", "-o", folder / name, "-x", "c", "-"]
        subprocess.run(command, input=source, text=True, check=True)
    variables = os.environ | {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "0"} | variables
    return subprocess.run([sys.executable, *map(str, words)], env=variables, capture_output=True, text=True)


def assert_refused(done, *texts, status=2):
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    assert all(text in done.stderr for text in texts), done.stderr


@pytest.mark.parametrize("command", ["train", "plan", "eval", "rollout"])
def test_an_old_driver_is_named(model, tmp_path, command):
    words = {
        "train": train_words(model, tmp_path, gpu_memory_gb=80)[1:],
        "eval": ["--model", model, "--val_dataset", tmp_path / "prompts.jsonl", "--reward_funcs", "accuracy"],
    }.get(command, ["--model", model])
    done = on_gpu_host(tmp_path, OLD, "-m", "hybrid_grpo", command, *words)
    assert_refused(done, f"supports CUDA {MAJOR - 1}.4", "Install")


def test_a_launched_rank_records_an_old_driver_as_a_mistake(model, tmp_path):
    rank = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "HYBRID_GRPO_STATUS_FILE": str(tmp_path / "status")}
    done = on_gpu_host(tmp_path, OLD, "-m", "hybrid_grpo", *train_words(model, tmp_path), **rank)
    assert_refused(done, f"supports CUDA {MAJOR - 1}.4")
    assert (tmp_path / "status").read_text() == "2\n"


def test_a_new_driver_that_fails_gets_the_status_that_requeues(model, tmp_path):
    done = on_gpu_host(tmp_path, NEW, "-m", "hybrid_grpo", *train_words(model, tmp_path))
    assert_refused(done, "CUDA can't start", "nvidia-smi", status=1)


def test_training_names_a_missing_compiler(model, tmp_path):
    words = train_words(model, tmp_path, gpu_memory_gb=80)
    assert_refused(on_gpu_host(tmp_path, NEW, "-m", "hybrid_grpo", *words, PATH=str(tmp_path)), "no C compiler", "CC")


def python_without_headers(folder):
    """Returns an interpreter whose installation is this one's, but for `include`."""
    (folder / "bin").mkdir(parents=True)
    (folder / "lib").symlink_to(Path(sysconfig.get_path("stdlib")).parent)
    return Path(shutil.copy(Path(sys.executable).resolve(), folder / "bin/python3.12"))


def test_training_names_missing_headers(model, tmp_path):
    home = python_without_headers(tmp_path / "python").parents[1]
    words = train_words(model, tmp_path, gpu_memory_gb=80)
    done = on_gpu_host(tmp_path, NEW, "-m", "hybrid_grpo", *words, PYTHONHOME=str(home))
    assert_refused(done, "has no Python.h", "python3.12-dev")


def test_doctor_reports_the_driver_and_the_compiler(tmp_path):
    check = "from hybrid_grpo.doctor.system import check_gpus\nfor f in check_gpus(None): print(f.verdict, f.text)"
    driver, compiler = on_gpu_host(tmp_path, OLD, "-c", check, CC="false").stdout.splitlines()
    assert driver.startswith("FAILED") and f"supports CUDA {MAJOR - 1}.4" in driver
    assert compiler.startswith("FAILED") and "compiler false" in compiler


@pytest.mark.parametrize("named", [False, True])
def test_the_installer_prefers_a_python_with_headers_unless_one_is_named(tmp_path, named):
    bare = python_without_headers(tmp_path / "python")
    (bare.parent / "python3").symlink_to(sys.executable)
    for name in ("launch", ".venv"):
        (tmp_path / name).mkdir()
    for name in ("pyproject.toml", ".venv/installed.toml"):  # equal, so that nothing is installed
        (tmp_path / name).touch()
    script = shutil.copy(ROOT / "launch/environment.sh", tmp_path / "launch")
    variables = os.environ | {"PATH": f"{bare.parent}:{os.environ['PATH']}", "PYTHON": str(bare) if named else ""}
    found = subprocess.check_output(["bash", "-ec", f"source {script}; find_python"], env=variables, text=True)
    assert Path(found.strip()).name == ("python3.12" if named else "python3")
