"""Starts a node's ranks, and ends them all as soon as one fails."""

import multiprocessing
import os
import pickle
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import torch

from hybrid_grpo.runtime import stop
from hybrid_grpo.runtime.environment import prepare_rank
from hybrid_grpo.runtime.errors import AgreedError, RankFailure, Stopped, UserError
from hybrid_grpo.runtime.lifeline import Lifeline
from hybrid_grpo.runtime.node import Node
from hybrid_grpo.runtime.rank_process import call_unless_stopped, exit_now, rank_traceback
from hybrid_grpo.runtime.world import World, gpu_count

_PLAIN_ENDINGS = (UserError, Stopped, RankFailure)  # shown with no traceback
_FAILING = threading.Lock()  # a rank and its lifeline may fail at once, and only one may write the report


def ranks_are_forked() -> bool:
    """Forked ranks inherit the imports. CUDA does not survive a fork, so on GPUs they are spawned."""
    return gpu_count() == 0


def one_thread_until_fork() -> None:
    """A forked rank would hang on the OpenMP threads of its parent, so the parent starts none."""
    torch.set_num_threads(1)


def start_ranks(node: Node, function: Callable[..., object], *args: object) -> None:
    """Call `function(world, *args)` in one process per rank, and raise the first failure, or Stopped."""
    context: Any = multiprocessing.get_context("fork" if ranks_are_forked() else "spawn")
    if not ranks_are_forked():
        resource_tracker.ensure_running()  # as it starts, it unblocks the signals that are held back below
    with stop.interruptible(signal.SIGINT), TemporaryDirectory(prefix="hybrid-grpo-") as scratch:
        # In a file: through spawn's pipe, each start() would wait until its rank had done all its imports.
        (Path(scratch) / "call").write_bytes(pickle.dumps((function, args)))
        shared = node, Path(scratch), stop.is_listening()
        processes = [context.Process(target=_rank_main, args=(rank, *shared)) for rank in range(node.ranks)]
        try:
            with stop.held_back():
                for process in processes:
                    process.start()
            _supervise(processes, node, Path(scratch))
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()


def _supervise(processes: list[BaseProcess], node: Node, scratch: Path) -> None:
    running, passed_on = list(processes), False
    while running:
        if stop.signalled() and not passed_on:
            passed_on = True
            for process in running:
                process.terminate()  # to a rank, a request to stop
        ended = wait([process.sentinel for process in running], timeout=0.2)
        for process in running:
            if process.sentinel in ended:
                process.join()
        # Asked of every process: a rank's own children can keep its sentinel open after it has died.
        statuses = [process.exitcode for process in processes]
        if any(statuses):
            raise _first_failure(statuses, node, scratch)
        running = [process for process, status in zip(processes, statuses, strict=True) if status is None]


def _first_failure(statuses: list[int | None], node: Node, scratch: Path) -> Exception:
    """Once one rank is gone the others fail on their broken connections; those errors are not the cause."""
    for local_rank, status in enumerate(statuses):
        if status and not (scratch / f"error-{local_rank}").exists():
            rank = node.index * node.ranks + local_rank
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            hint = " The system may have run out of memory." if status == -signal.SIGKILL else ""
            return RankFailure(f"Rank {rank} {how}.{hint}")
    kind, _, message = (scratch / "first-error").read_text(encoding="utf-8").partition("\n")
    return {ending.__name__: ending for ending in _PLAIN_ENDINGS}.get(kind, RankFailure)(message)


def _rank_main(local_rank: int, node: Node, scratch: Path, listen: bool) -> None:
    rank = node.index * node.ranks + local_rank
    places = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": node.world_size, "LOCAL_WORLD_SIZE": node.ranks}
    os.environ.update({name: str(value) for name, value in places.items()})
    stop.set_rank_handlers(listen)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    report_file = scratch / f"error-{local_rank}"

    def lost(other: int) -> None:
        _fail(f"\nLost rank {other}. The output of the node that failed first says why.", report_file)

    try:
        prepare_rank()
        function, args = pickle.loads((scratch / "call").read_bytes())
        world = World.join(f"file://{scratch / 'rendezvous'}" if node.count == 1 else "env://")
        lifeline = Lifeline(world, lost) if node.count > 1 else None  # on one node, the launcher sees every rank
        try:
            call_unless_stopped(function, world, args)
        except (AgreedError, Stopped):
            # The first rank to end has the others killed, so all must have finished their files.
            if lifeline:
                lifeline.release()
            elif torch.distributed.is_initialized():  # vLLM's shutdown takes the groups with it
                world.barrier()
            raise
        if lifeline:
            lifeline.release()
        world.leave()
    except BaseException as error:
        kind = next((kind.__name__ for kind in _PLAIN_ENDINGS if isinstance(error, kind)), "")
        _fail(f"{kind}\n{error if kind else rank_traceback(rank)}", report_file)


def _fail(report: str, path: Path) -> NoReturn:
    _FAILING.acquire()
    path.write_text(report, encoding="utf-8", errors="backslashreplace")
    with suppress(FileExistsError):  # another rank failed first
        path.with_name("first-error").hardlink_to(path)
    exit_now(1)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
