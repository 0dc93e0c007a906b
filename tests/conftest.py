import json
import os
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.support.command", "tests.support.replay")

ROOT = Path(__file__).parent.parent
# What --quick leaves out, except for the tests marked `quick`: training runs, clusters, servers and benchmarks.
SLOW = (
    "benchmarks/",
    "checkpoint/convert/test_merge.py",
    "checkpoint/test_background.py",
    "checkpoint/test_damage.py",
    "checkpoint/test_eval_several.py",
    "checkpoint/test_faults.py",
    "checkpoint/test_resume.py",
    "checkpoint/test_saving.py",
    "cli/test_launchers.py",
    "compat/test_families.py",
    "compat/test_launched.py",
    "compat/test_script_shape.py",
    "compat/test_scripts.py",
    "data/test_commands.py",
    "distributed/test_early_exit.py",
    "distributed/test_requirements.py",
    "distributed/test_watchdog.py",
    "doctor/",
    "e2e/",
    "kernels/test_compile.py",
    "models/test_hub.py",
    "models/test_outage.py",
    "multi_turn/test_training.py",
    "planning/test_rehearsal.py",
    "planning/test_vllm_cache.py",
    "reporting/test_trackers.py",
    "rewards/test_examples.py",
    "rewards/test_runs.py",
    "rollout/server/test_failures.py",
    "rollout/server/test_training.py",
    "rollout/test_vllm_sampler.py",
    "simulated_gpu/",
    "slurm/",
    "test_hub.py",
)
LONGEST = ("benchmarks/", "cli/test_launchers.py", "simulated_gpu/", "slurm/")  # of these, and so they run first

# Set before torch is imported. Child processes inherit all of it.
os.environ.update(
    OMP_NUM_THREADS="1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_HOST_IP="127.0.0.1",
    VLLM_NO_USAGE_STATS="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    PYTHONPATH=os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")])),
)


def pytest_configure(config):
    """Only `pytest -m gpu` sees the GPUs. The other tests start more ranks than a machine has GPUs."""
    if config.getoption("markexpr") != "gpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("runs with `-m gpu`, on a CUDA device")


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    """Gives the rollout server of a TP size, which starts at its first use. All serve `write_tiny_model`'s default."""
    from tests.support.server import serving
    from tests.support.tiny import write_tiny_model

    model = write_tiny_model(tmp_path_factory.mktemp("served"))
    with ExitStack() as running:
        start = cache(lambda tp: running.enter_context(serving(model, tmp_path_factory.mktemp("server"), tp)))
        yield lambda tp=1: start(tp)


def is_in(item, paths):
    return item.nodeid.removeprefix("tests/").startswith(paths)


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: (not is_in(item, LONGEST), not is_in(item, SLOW)))  # so that the workers end together
    if config.getoption("quick"):
        left_out = {item for item in items if is_in(item, SLOW) and not item.get_closest_marker("quick")}
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="the unit tests, and one run for each kind of parallelism")
    parser.addoption("--outcomes", type=Path, help="append a JSON line per test as it ends, so a killed run keeps them")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if (path := item.config.getoption("outcomes")) and (report.when == "call" or not report.passed):
        line = {"test": item.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 1)}
        with path.open("a") as file:
            file.write(json.dumps(line | {"detail": report.longreprtext[-4000:]}) + "\n")
    return report
