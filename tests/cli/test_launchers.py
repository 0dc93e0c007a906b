"""The command in fresh interpreters: under torchrun, on two nodes, from a wheel, and as the demo."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.command import read_lines, train_words
from tests.support.replay import assert_replays, load
from tests.support.tiny import write_tiny_model

ROOT = Path(__file__).parents[2]
MEETING = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
SET_INTERFACE_FLAGS, INTERFACE_UP = 0x8914, 1


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def enter_private_network():
    """torch's TCP store listens on every interface, so these jobs get a network that has loopback alone."""
    os.unshare(os.CLONE_NEWNET if os.geteuid() == 0 else os.CLONE_NEWNET | os.CLONE_NEWUSER)
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", INTERFACE_UP))


def run(command, cwd, private_network=False, **variables):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"cwd": cwd, "env": os.environ | {"PATH": path} | variables, "text": True, "stdout": subprocess.PIPE}
    try:
        return subprocess.run(
            command, stderr=subprocess.STDOUT, preexec_fn=enter_private_network if private_network else None, **options
        )
    except subprocess.SubprocessError:
        pytest.skip("this user may not make a network namespace")


def torchrun(words, cwd, **variables):
    return run([ROOT / "launch/torchrun.sh", *words[1:]], cwd, private_network=True, NPROC_PER_NODE="2", **variables)


def test_torchrun_trains(model, tmp_path):
    result = torchrun(train_words(model, tmp_path, tensor_model_parallel_size=2, use_vllm=True, max_steps=2), tmp_path)
    assert result.returncode == 0, result.stdout
    assert "Traceback" not in result.stdout
    assert_replays(tmp_path / "run")


def test_under_torchrun_a_mistake_on_one_rank_is_shown_once(model, tmp_path):
    plugin = tmp_path / "plugin.py"
    plugin.write_text("import os\nassert os.environ['RANK'] == '0', 'not on this node'\ndef checksum(): pass")
    result = torchrun(train_words(model, tmp_path, external_plugins=plugin), tmp_path)
    assert result.returncode == 2, result.stdout
    assert result.stdout.count("hybrid-grpo: error: ") == 1, result.stdout
    assert "not on this node" in result.stdout
    assert "ChildFailedError" not in result.stdout


def test_the_torchrun_script_keeps_a_signal_that_comes_before_its_ranks(model, tmp_path):
    script = '"$@" & until pgrep --parent $! --full torchrun >/dev/null; do sleep 0.1; done; kill -TERM $!; wait $!'
    command = ["bash", "-c", script, "-", ROOT / "launch/torchrun.sh", *train_words(model, tmp_path)[1:]]
    result = run(command, tmp_path, private_network=True, NPROC_PER_NODE="1")
    assert result.returncode == 75, result.stdout
    assert result.stdout.count("hybrid-grpo: Stopped") == 1
    assert "Traceback" not in result.stdout


FAILING_RANK = """
import os, time
from hybrid_grpo.distributed.launch import run_as_rank, start_ranks
from hybrid_grpo.distributed.node import Node, started_by_launcher

def main(world):
    time.sleep(3600) if world.rank == 0 else 1 / 0

run_as_rank(main) if started_by_launcher() else start_ranks(Node.from_environment(os.environ), main)
"""


@pytest.mark.parametrize("place", ["WORLD_SIZE=2 LOCAL_RANK=0 RANK", "NNODES=2 NODE_RANK"], ids=["ranks", "launchers"])
def test_a_failure_on_one_node_ends_a_busy_rank_on_another(place, tmp_path):
    script = f'{place}=0 "$@" & {place}=1 "$@"; wait $!'
    command = ["bash", "-c", script, "-", sys.executable, "-c", FAILING_RANK]
    result = run(command, tmp_path, private_network=True, TMPDIR=str(tmp_path), **MEETING)
    assert result.returncode == 1, result.stdout
    assert result.stdout.count("Rank 1 failed") == 1, result.stdout
    assert "ZeroDivisionError" in result.stdout


def test_two_nodes_start_their_own_ranks_and_train_together(model, tmp_path):
    script = 'NODE_RANK=1 "$@" & NODE_RANK=0 "$@" || kill $!; wait $!'
    words = train_words(model, tmp_path, pipeline_model_parallel_size=2, max_steps=2)
    command = ["bash", "-c", script, "-", sys.executable, "-m", "hybrid_grpo", *words]
    result = run(
        command, tmp_path, private_network=True, NNODES="2", NPROC_PER_NODE="2", TMPDIR=str(tmp_path), **MEETING
    )
    assert result.returncode == 0, result.stdout
    assert "TP 1 x PP 2 x DP 2" in result.stdout
    assert_replays(tmp_path / "run")


def test_the_wheel_holds_both_packages_and_trains_outside_the_checkout(model, tmp_path):
    assert run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], ROOT).returncode == 0
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    for package in (ROOT / "hybrid_grpo", ROOT / "kernels/hybrid_grpo_kernels"):
        installed = site / package.name
        assert {p.relative_to(installed) for p in installed.rglob("*.py")} == {
            p.relative_to(package) for p in package.rglob("*.py")
        }
    plugin = tmp_path / "plugin.py"
    plugin.write_text(
        "import hybrid_grpo, hybrid_grpo_kernels as kernels\n"
        f"assert hybrid_grpo.__file__.startswith('{site}') and kernels.__file__.startswith('{site}')\n"
        "def checksum(completion_ids): return [ids[0] for ids in completion_ids]"
    )
    words = train_words(model, tmp_path, external_plugins=plugin, max_steps=1)
    result = run([sys.executable, "-m", "hybrid_grpo", *words], tmp_path, PYTHONPATH=str(site))
    assert result.returncode == 0, result.stdout
    assert_replays(tmp_path / "run")


@pytest.mark.skipif(Path(sys.prefix) != ROOT / ".venv", reason="the demo would install a second environment")
@pytest.mark.timeout(1200)
def test_the_demo_learns_its_task(tmp_path):
    result = run([ROOT / "launch/demo.sh", "--output_dir", tmp_path, "--max_steps", "8"], tmp_path)
    assert result.returncode == 0, result.stdout
    assert len(result.stdout.splitlines()) < 40, result.stdout
    log = read_lines(tmp_path / "logging.jsonl")
    assert log[0]["reward"] < 0.3
    assert max(line["reward"] for line in log[-3:]) > 0.8
    assert max(line["rollout/logprob_gap"] for line in log) < 1e-3
    assert load(tmp_path / f"checkpoint-{len(log)}").num_parameters() == 134_515_008
