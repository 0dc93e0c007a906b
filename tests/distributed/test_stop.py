import multiprocessing
import os
import signal
import time

import pytest

from hybrid_grpo.distributed import launch as ranks
from hybrid_grpo.distributed import stop
from hybrid_grpo.distributed.node import Node
from hybrid_grpo.errors import Stopped
from tests.support.ranks import in_fresh_process, run_ranks


@stop.listening()
def steps_until_stopped(world, how, stop_file):
    os.environ[stop.STOP_FILE] = f"{stop_file}-{world.rank}"  # as if the other nodes did not see it yet
    for step in range(10):
        if (step, world.rank) == (3, 1):
            for _ in range(3):
                os.kill(os.getpid(), how) if how else stop_file.with_name("stop-1").touch()
        if stop.stop_requested(world):
            return step
    return None


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGUSR1, None], ids=["SIGTERM", "SIGUSR1", "file"])
def test_a_request_to_one_rank_stops_all_at_the_same_step(how, tmp_path):
    assert run_ranks(3, steps_until_stopped, how, tmp_path / "stop") == [3, 3, 3]


def signal_the_group_then_save(world, number, folder):
    if world.is_main:
        os.kill(os.getppid(), number) if number != signal.SIGINT else os.killpg(0, number)
    while not stop.stop_requested(world):
        time.sleep(0.01)
    time.sleep(0.5 * world.rank)
    (folder / str(world.rank)).touch()
    raise Stopped("saved")


def interrupt_twice(world):
    os.killpg(0, signal.SIGINT)
    while not stop.stop_requested(world):
        time.sleep(0.01)
    os.killpg(0, signal.SIGINT)
    time.sleep(600)


def launch(count, function, *args):
    """As from a terminal. Returns what the launcher raised."""
    os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
    before = [signal.getsignal(number) for number in numbers]
    with stop.listening(), pytest.raises((Stopped, KeyboardInterrupt)) as raised:
        ranks.start_ranks(Node(count), function, *args)
    assert before == [signal.getsignal(number) for number in numbers]
    assert not stop.signalled()
    return repr(raised.value)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT], ids=lambda number: number.name)
def test_the_launcher_passes_a_signal_on_and_waits_for_the_slowest_rank(number, tmp_path):
    assert in_fresh_process(launch, 2, signal_the_group_then_save, number, tmp_path) == "Stopped('saved')"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1"]


@pytest.mark.timeout(120)
def test_a_second_interrupt_ends_the_ranks_at_once():
    assert in_fresh_process(launch, 1, interrupt_twice) == "KeyboardInterrupt()"


def signal_then_launch(forked):
    ranks.ranks_are_forked = lambda: forked
    with stop.listening(), pytest.raises(Stopped) as raised:
        os.kill(os.getpid(), signal.SIGUSR1)
        ranks.start_ranks(Node(2 if forked else 1), print)
    return str(raised.value)


@pytest.mark.parametrize("forked", [True, False], ids=["forked", "spawned"])
def test_a_signal_from_before_the_ranks_have_started_is_kept(forked):
    assert in_fresh_process(signal_then_launch, forked).startswith("Stopped before training")


def terminate_self(world):
    os.kill(os.getpid(), signal.SIGTERM)


def test_work_that_never_asks_is_still_ended_by_a_signal():
    with pytest.raises(AssertionError, match="Rank 0 was killed by SIGTERM"):
        run_ranks(1, terminate_self)


@stop.listening()
def end_a_forked_worker(world):
    context = multiprocessing.get_context("fork")
    ready = context.Event()
    worker = context.Process(target=lambda: (ready.set(), time.sleep(20)))
    worker.start()
    ready.wait()
    worker.terminate()
    worker.join()
    return worker.exitcode


def test_a_worker_that_a_rank_forks_can_still_be_terminated():
    assert run_ranks(1, end_a_forked_worker) == [-signal.SIGTERM]
