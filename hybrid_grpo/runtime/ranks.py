"""Starts a node's ranks, and ends them all as soon as one fails."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

from hybrid_grpo.runtime.errors import UserError
from hybrid_grpo.runtime.world import World, gpu_count


class RankFailure(Exception):
    """The first rank that failed, with its traceback or its cause of death."""


@dataclass(frozen=True)
class Node:
    """This node's place in a job."""

    ranks: int
    index: int = 0
    count: int = 1

    @property
    def world_size(self) -> int:
        return self.ranks * self.count


def start_ranks(node: Node, function: Callable[..., object], *args: object) -> None:
    """Call `function(world, *args)` in one process per rank, and raise the first failure.

    On a CPU the ranks are forked, so they inherit the imports. CUDA does not survive a fork, so there they are spawned.
    """
    context: Any = multiprocessing.get_context("spawn" if gpu_count() else "fork")
    with TemporaryDirectory(prefix="hybrid-grpo-") as scratch:
        processes = [
            context.Process(target=_rank_main, args=(node, local_rank, Path(scratch), function, args))
            for local_rank in range(node.ranks)
        ]
        try:
            for process in processes:
                process.start()
            _supervise(processes, node, Path(scratch))
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()


def exit_now(status: int) -> NoReturn:
    """End this rank without the usual clean-up, which can wait for ever on a collective that others have left."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def keep_to_loopback() -> None:
    """For a job on one node: no socket of gloo, NCCL or vLLM faces the network, unless the user says so."""
    for name, value in {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}.items():
        os.environ.setdefault(name, value)


def _supervise(processes: list[BaseProcess], node: Node, scratch: Path) -> None:
    running = list(processes)
    while running:
        ended = wait([process.sentinel for process in running], timeout=1)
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
    return UserError(message) if kind == UserError.__name__ else RankFailure(message)


def _rank_main(node: Node, local_rank: int, scratch: Path, function: Callable[..., object], args: tuple) -> None:
    rank = node.index * node.ranks + local_rank
    places = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": node.world_size, "LOCAL_WORLD_SIZE": node.ranks}
    os.environ.update({name: str(value) for name, value in places.items()})
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which ends every rank
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        if node.count == 1:
            keep_to_loopback()
        world = World.join(f"file://{scratch / 'rendezvous'}" if node.count == 1 else "env://")
        function(world, *args)
        world.leave()
    except BaseException as error:
        message = f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"
        report = f"{UserError.__name__}\n{error}" if isinstance(error, UserError) else f"\n{message}"
        _leave_report(report, scratch / f"error-{local_rank}")
        exit_now(1)


def _leave_report(report: str, path: Path) -> None:
    path.write_text(report, encoding="utf-8", errors="backslashreplace")
    try:
        path.with_name("first-error").hardlink_to(path)
    except FileExistsError:
        return  # another rank failed first


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
