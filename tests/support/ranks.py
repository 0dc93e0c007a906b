"""Real ranks for tests, started by the product's launcher from a server that has done the slow imports once."""

import multiprocessing
import os
import pickle
import sys
import traceback
from pathlib import Path
from tempfile import TemporaryDirectory

from hybrid_grpo.distributed.launch import start_ranks
from hybrid_grpo.distributed.node import Node

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(["tests.support.preload"])


def in_fresh_process(function, *args):
    """Return function(*args), called in a process that has computed nothing. `function` is module-level."""
    return value_of(pickled_outcome(SERVER.get_start_method(), function, args))


def pickled_outcome(start_method, function, args):
    """Call function(*args) in a new process, and return its result or its failure as bytes for `value_of`."""
    context = multiprocessing.get_context(start_method)
    with TemporaryDirectory() as scratch:
        outcome = Path(scratch) / "outcome"
        process = context.Process(target=_call, args=(outcome, dict(os.environ), function, args))
        process.start()
        try:
            process.join()
        finally:
            process.kill()
        assert outcome.exists(), f"the process ended with status {process.exitcode}"
        return outcome.read_bytes()


def value_of(outcome):
    failure, value = pickle.loads(outcome)
    assert failure is None, failure
    return value


def run_ranks(count, function, *args):
    """Call function(world, *args) on `count` ranks, and return what each returned. `function` is module-level."""
    return in_fresh_process(launch_ranks, count, function, args)


def _call(outcome, environment, function, args):
    os.environ.update(environment)
    try:
        result = None, function(*args)
    except Exception:
        result = traceback.format_exc(), None
    outcome.write_bytes(pickle.dumps(result))
    sys.stdout.flush()


def launch_ranks(count, function, args):
    with TemporaryDirectory() as scratch:
        start_ranks(Node(count), _keep_result, Path(scratch), function, args)
        return [pickle.loads((Path(scratch) / str(rank)).read_bytes()) for rank in range(count)]


def _keep_result(world, scratch, function, args):
    (scratch / str(world.rank)).write_bytes(pickle.dumps(function(world, *args)))
