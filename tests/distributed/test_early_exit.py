"""A rank of torchrun that exits with status 0 before the job's end. Other launchers: test_faults.py and tests/slurm."""

import sys

import pytest

from tests.cli.test_launchers import run, torchrun
from tests.support.command import train_words
from tests.support.early_exit import EXITS_TOGETHER
from tests.support.tiny import write_tiny_model

RANKS = """
import os, sys, time
from hybrid_grpo.distributed.launch import run_as_rank

run_as_rank(lambda world: {})
"""


def test_the_torchrun_script_fails_when_all_ranks_exit_early(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(EXITS_TOGETHER)
    model = write_tiny_model(tmp_path / "model", num_hidden_layers=1)
    result = torchrun(train_words(model, tmp_path, external_plugins=plugin), tmp_path)
    assert (result.returncode, "before they had finished" in result.stdout) == (1, True), result.stdout


@pytest.mark.parametrize(
    ("ranks", "work", "message"),
    [(2, "os._exit(0) if world.rank else time.sleep(600)", "rank 1 is gone"), (1, "sys.exit(0)", "Rank 0 failed")],
    ids=["one-of-two", "SystemExit"],
)
def test_plain_torchrun_fails_when_a_rank_exits_early(tmp_path, ranks, work, message):
    (script := tmp_path / "ranks.py").write_text(RANKS.format(work))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    result = run([*launcher, "--nproc-per-node", str(ranks), script], tmp_path, private_network=True)
    assert (result.returncode, message in result.stdout) == (1, True), result.stdout
