import multiprocessing
import os
import re
import signal
import sys
import time

import pytest
import torch
import torch.distributed as dist

from hybrid_grpo.distributed import progress
from hybrid_grpo.distributed.launch import run_as_rank, start_ranks
from hybrid_grpo.distributed.node import Node
from hybrid_grpo.distributed.watchdog import RankStatus, diagnose, watched
from hybrid_grpo.errors import RankFailure
from tests.cli.test_launchers import MEETING, enter_private_network
from tests.support.command import hybrid_grpo, train_words
from tests.support.ranks import in_fresh_process, run_ranks
from tests.support.tiny import write_tiny_model

SECONDS = 3


def sleeps():
    time.sleep(3600)


def holds_the_gil():
    re.match(r"(a+)+$", "a" * 99 + "b")


def is_frozen():
    os.kill(os.getpid(), signal.SIGSTOP)


def hang(world, folder, stuck_rank, fault):
    with watched(world, SECONDS / 60, folder / f"rank-{world.rank}.log"), progress.phase("train", 7):
        if world.rank == stuck_rank:
            time.sleep(0.5)  # so the ranks that wait have been idle for longer
            progress.advance()
            fault()
        dist.all_reduce(torch.ones(1))


def output_of_a_hang(folder, ranks, stuck_rank, fault):
    with (folder / "stderr").open("a+") as output:
        os.dup2(output.fileno(), 2)
        with pytest.raises(RankFailure, match=f"^Rank {stuck_rank} "):
            start_ranks(Node(ranks), hang, folder, stuck_rank, fault)
        sys.stderr.flush()
    return (folder / "stderr").read_text()


@pytest.mark.parametrize(
    ("ranks", "stuck_rank", "fault", "phrases"),
    [
        (3, 1, sleeps, ["Waiting for it: ranks 0, 2.", "in sleeps"]),
        (2, 0, holds_the_gil, ["holds the GIL", "in holds_the_gil"]),
        (1, 0, holds_the_gil, ["in holds_the_gil"]),
        (2, 1, is_frozen, ["is frozen", "It gave no stack."]),
    ],
)
def test_the_stuck_rank_is_named_with_its_phase_and_its_stack(tmp_path, ranks, stuck_rank, fault, phrases):
    output = in_fresh_process(output_of_a_hang, tmp_path, ranks, stuck_rank, fault)
    assert output.count("hybrid-grpo: error: ") == 1, output
    for text in (output, (tmp_path / f"rank-{stuck_rank}.log").read_text()):
        assert all(
            phrase in text for phrase in [f'Rank {stuck_rank} is stuck in the phase "train" of step 7', *phrases]
        )


def hang_under_a_launcher(folder, stuck_rank, fault):
    """As srun's tasks, which no launcher of ours ends, and whose store lives in rank 0."""
    try:
        enter_private_network()
    except OSError:
        return None
    with (folder / "stderr").open("a") as output:
        os.dup2(output.fileno(), 2)
    ranks = []
    for rank in "01":
        os.environ.update(MEETING, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        ranks += [
            multiprocessing.get_context("fork").Process(target=run_as_rank, args=(hang, folder, stuck_rank, fault))
        ]
        ranks[-1].start()
    for process in ranks:
        process.join()
    return [process.exitcode for process in ranks]


@pytest.mark.parametrize(("stuck_rank", "fault"), [(1, sleeps), (0, holds_the_gil), (0, is_frozen)])
def test_ranks_that_another_launcher_started_all_end(tmp_path, stuck_rank, fault):
    if (statuses := in_fresh_process(hang_under_a_launcher, tmp_path, stuck_rank, fault)) is None:
        pytest.skip("this user may not make a network namespace")
    output = (tmp_path / "stderr").read_text()
    assert all(statuses), output
    assert re.findall(r"Rank (\d) is stuck", output) == [str(stuck_rank)], output


def wait_for_a_slow_rank(world, folder):
    with watched(world, SECONDS / 60, folder / "log"):
        world.limit_waits(1, watched=True)
        for _ in range(25 * SECONDS * world.rank):
            time.sleep(0.1)
            progress.advance()
        gathered = world.gather(world.rank)
    world.barrier()
    if world.is_main:
        with pytest.raises(RuntimeError, match="Timed out waiting 1000ms"):
            dist.all_reduce(torch.ones(1))
    world.barrier()
    return gathered


def test_progress_on_one_rank_outlasts_both_limits_and_a_collective_on_tensors_does_not(tmp_path):
    assert run_ranks(2, wait_for_a_slow_rank, tmp_path) == [[0, 1], [0, 1]]


def test_where_all_ranks_wait_the_odd_one_is_named_and_a_silent_one_comes_first():
    barrier, reduce = RankStatus("saving", True, 9.0, "barrier"), RankStatus("training", True, 1.0, "all_reduce")
    speaker, message = diagnose([barrier, barrier, reduce], 30)
    assert (speaker, "Rank 2 is stuck in training. Like all the others, it waits" in message) == (2, True)
    speaker, message = diagnose([None, barrier, reduce], 30)
    assert (speaker, "No answer from rank 0" in message) == (1, True)


def test_a_reward_that_never_returns_ends_a_training_run_with_its_last_step_saved(tmp_path):
    (plugin := tmp_path / "plugin.py").write_text(
        "import os, time\n"
        "def checksum(completions, trainer_state):\n"
        "    if os.environ['RANK'] == '1' and trainer_state.global_step == 1: time.sleep(3600)\n"
        "    return [float(len(text)) for text in completions]"
    )
    model = write_tiny_model(tmp_path / "model", num_hidden_layers=1)
    flags = {"external_plugins": plugin, "watchdog_minutes": 0.25, "max_completion_length": 3, "save_steps": 9}
    outcome = hybrid_grpo(train_words(model, tmp_path, **flags), NPROC_PER_NODE="2")
    assert outcome.status == 75, outcome.output
    assert [path.parent.name for path in tmp_path.glob("run/*/training_state")] == ["checkpoint-1"]
    assert 'Rank 1 is stuck in the phase "reward" of step 2. Waiting for it: rank 0.' in outcome.output
    assert 'plugin.py", line 3, in checksum' in outcome.output
    assert "Traceback" not in outcome.output
