import os
import socket
import tempfile

import pytest

from hybrid_grpo.distributed import launch
from hybrid_grpo.distributed.node import Node
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import RankFailure, UserError
from hybrid_grpo.rollout.base import Replica
from tests.support.ranks import in_fresh_process, run_ranks


class ExitsWhenLoaded:
    def __reduce__(self):
        return os._exit, (9,)


def spawn_with_a_large_argument():
    launch.ranks_are_forked = lambda: False  # as on GPUs
    with pytest.raises(RankFailure) as raised:
        launch.start_ranks(Node(2), print, ExitsWhenLoaded(), [str(number) for number in range(10**6)])
    return str(raised.value)


@pytest.mark.timeout(240)
def test_a_spawned_rank_that_dies_as_it_starts_is_reported():
    assert in_fresh_process(spawn_with_a_large_argument).endswith("exited with status 9.")


def meet_on(port, folder):
    tempfile.tempdir = str(folder)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    with pytest.raises(RankFailure) as raised:
        launch.start_ranks(Node(1, count=2), print)
    return str(raised.value)


def test_a_port_that_is_taken_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert in_fresh_process(meet_on, port, tmp_path) == f"Port {port} is in use. Set MASTER_PORT to another."


def disagree(world):
    with pytest.raises(UserError) as raised, world.sync_errors():
        if world.rank > 0:
            raise UserError(f"from rank {world.rank}")
    return str(raised.value), Replica.form(world, 2).from_leader(world.rank)


def test_ranks_agree_on_the_first_mistake_and_on_their_leaders_value():
    assert run_ranks(4, disagree) == [("from rank 1", leader) for leader in (0, 0, 2, 2)]


def join_again(world):
    return World.join().gather(world.rank)


def test_a_process_group_that_exists_already_is_kept():
    assert run_ranks(2, join_again) == [[0, 1], [0, 1]]
