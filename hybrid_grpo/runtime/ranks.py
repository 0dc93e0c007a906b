"""Starts a node's ranks, and ends them all as soon as one fails."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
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
from hybrid_grpo.runtime.errors import AgreedError, RankFailure, Stopped, UserError, exit_status, show_error
from hybrid_grpo.runtime.node import Node
from hybrid_grpo.runtime.world import World, gpu_count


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
    with stop.listening(second_interrupt=(signal.SIGINT,)), TemporaryDirectory(prefix="hybrid-grpo-") as scratch:
        # In a file: through spawn's pipe, each start() would wait until its rank had done all its imports.
        (Path(scratch) / "call").write_bytes(pickle.dumps((function, args)))
        processes = [context.Process(target=_rank_main, args=(node, rank, Path(scratch))) for rank in range(node.ranks)]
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


def run_as_rank(function: Callable[..., object], *args: object) -> None:
    """Call `function(world, *args)` in a rank that torchrun started. It ends the others when this one fails."""
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:
        _keep_to_loopback()
    # torchrun passes a second Ctrl-C on as SIGTERM.
    with stop.listening(second_interrupt=(signal.SIGINT, signal.SIGTERM)):
        _run_joined(World.join(), function, args)


def _run_joined(world: World, function: Callable[..., object], args: tuple[object, ...]) -> None:
    try:
        stop.stop_before_training(world)
        function(world, *args)
    except (AgreedError, Stopped) as error:
        if world.is_main:
            show_error(error)
        with suppress(RuntimeError):  # no rank leaves before the message is out; the first to leave breaks the barrier
            world.barrier()
        _exit_now(exit_status(error))
    except UserError as error:
        _exit_now(show_error(error))
    except Exception:
        _exit_now(show_error(RankFailure(_traceback(world.rank))))
    world.leave()


def _traceback(rank: int) -> str:
    return f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"


def _exit_now(status: int) -> NoReturn:
    """End this rank without the usual clean-up, which can wait for ever on a collective that others have left."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _keep_to_loopback() -> None:
    """For a job on one node: no socket of gloo, NCCL or vLLM faces the network, unless the user says so."""
    for name, value in {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "VLLM_HOST_IP": "127.0.0.1"}.items():
        os.environ.setdefault(name, value)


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
    return {"UserError": UserError, "Stopped": Stopped}.get(kind, RankFailure)(message)


def _rank_main(node: Node, local_rank: int, scratch: Path) -> None:
    rank = node.index * node.ranks + local_rank
    places = {"RANK": rank, "LOCAL_RANK": local_rank, "WORLD_SIZE": node.world_size, "LOCAL_WORLD_SIZE": node.ranks}
    os.environ.update({name: str(value) for name, value in places.items()})
    stop.listen_for_good()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        # Beside a GPU, more threads would only spin against the one that launches its kernels.
        threads = 1 if gpu_count() else max(len(os.sched_getaffinity(0)) // node.ranks, 1)
        torch.set_num_threads(int(os.environ.setdefault("OMP_NUM_THREADS", str(threads))))
        if node.count == 1:
            _keep_to_loopback()
        function, args = pickle.loads((scratch / "call").read_bytes())
        world = World.join(f"file://{scratch / 'rendezvous'}" if node.count == 1 else "env://")
        stop.stop_before_training(world)
        try:
            function(world, *args)
        except Stopped:
            world.barrier()  # the first rank to end has the others killed, so all must have finished their files
            raise
        world.leave()
    except BaseException as error:
        kind = next((kind.__name__ for kind in (UserError, Stopped) if isinstance(error, kind)), "")
        report = f"{kind}\n{error if kind else _traceback(rank)}"
        _leave_report(report, scratch / f"error-{local_rank}")
        _exit_now(1)


def _leave_report(report: str, path: Path) -> None:
    path.write_text(report, encoding="utf-8", errors="backslashreplace")
    with suppress(FileExistsError):  # another rank failed first
        path.with_name("first-error").hardlink_to(path)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
