"""Starts a node's ranks or runs as one rank of a launcher, and ends all ranks as soon as one fails."""

import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from signal import SIGINT
from tempfile import TemporaryDirectory
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from hybrid_grpo.distributed import stop
from hybrid_grpo.distributed.environment import prepare_rank
from hybrid_grpo.distributed.node import (
    Node,
    check_srun_placement,
    has_rank_variables,
    srun_rank_variables,
    started_by_launcher,
)
from hybrid_grpo.distributed.world import COLLECTIVE_TIMEOUT, FOR_EVER, NO_TIMEOUT, World, gpu_count
from hybrid_grpo.errors import CollectiveError, RankFailure, Stopped, UserError, exit_status, show_error
from hybrid_grpo.files import UNPICKLABLE, SharedFile


def call_unless_stopped(function: Callable[..., object], world: World, args: tuple[object, ...]) -> None:
    if stop.is_listening():
        stop.stop_before_training(world)
    function(world, *args)


def rank_traceback(rank: int) -> str:
    return f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"


def exit_now(status: int) -> NoReturn:
    """End this rank without the usual clean-up, which can wait for ever on a collective that others have left."""
    with suppress(OSError):  # whoever read the output may be gone
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(status)


class PeerMonitor:
    """Rank 0 waits for a goodbye from each rank, and each from rank 0. A death closes the connection instead."""

    def __init__(self, world: World, lost: Callable[[int], object]) -> None:
        """All ranks call this together. `lost(rank)` is called on another thread, and should end the process."""
        # Used through its own methods, which still work after vLLM's shutdown has unregistered every group.
        self._group: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT, group_desc=NO_TIMEOUT)
        self._peers = range(1, world.size) if world.is_main else range(1)
        self._is_hub = world.is_main
        self._watchers = [threading.Thread(target=self._watch, args=(peer, lost), daemon=True) for peer in self._peers]
        for watcher in self._watchers:
            watcher.start()

    def release(self) -> None:
        """Returns once every rank has called it. From then on, any may end."""
        if self._is_hub:
            self._await_goodbyes()
        for peer in self._peers:
            with suppress(RuntimeError):  # the peer is gone: either it had our goodbye, or its watcher says so
                self._group.send([torch.zeros(1, device="cpu")], peer, 0).wait(FOR_EVER)
        self._await_goodbyes()

    def _await_goodbyes(self) -> None:
        for watcher in self._watchers:
            watcher.join()

    def _watch(self, peer: int, lost: Callable[[int], object]) -> None:
        try:
            self._group.recv([torch.zeros(1, device="cpu")], peer, 0).wait(FOR_EVER)
        except RuntimeError:
            lost(peer)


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
        peer_monitor = PeerMonitor(world, lost) if node.count > 1 else None  # on one node, the launcher sees every rank
        try:
            call_unless_stopped(function, world, args)
        except (CollectiveError, Stopped):
            # The first rank to end has the others killed, so all must have finished their files.
            if peer_monitor:
                peer_monitor.release()
            elif torch.distributed.is_initialized():  # vLLM's shutdown takes the groups with it
                world.barrier()
            raise
        if peer_monitor:
            peer_monitor.release()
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


STATUS_FILE = "HYBRID_GRPO_STATUS_FILE"


def run_as_rank(function: Callable[..., object], *args: object) -> None:
    """Call `function(world, *args)` in a rank that torchrun or srun started. Returns only if all ranks succeed."""
    # torchrun passes a second Ctrl-C on as SIGTERM.
    with stop.interruptible(signal.SIGINT, signal.SIGTERM):
        is_task = not has_rank_variables()
        if is_task:
            os.environ.update(srun_rank_variables(os.environ))
        prepare_rank()
        try:
            world = World.join()
        except UserError as error:
            _record_status(exit_status(error))
            raise
        peer_monitor = PeerMonitor(world, _name_lost_rank if world.is_main else lambda rank: exit_now(1))
        try:
            with world.sync_errors():
                if is_task:
                    check_srun_placement(os.environ)
            world.check_devices()
            call_unless_stopped(function, world, args)
        except (CollectiveError, Stopped) as error:
            _end_together(world, peer_monitor, error)
        except Exception as error:
            time.sleep(0.5)  # if another rank's death is the cause, the lifeline ends this one first
            failure = error if isinstance(error, UserError) else RankFailure(rank_traceback(world.rank))
            _record_status(exit_status(failure))
            exit_now(show_error(failure))
        peer_monitor.release()
        world.leave()


def _end_together(world: World, peer_monitor: PeerMonitor, error: CollectiveError | Stopped) -> NoReturn:
    status = show_error(error) if world.is_main else exit_status(error)
    recorded = _record_status(status)
    peer_monitor.release()  # no rank leaves before the message is out
    exit_now(0 if recorded else status)  # at any other status, torchrun adds a traceback and srun an error per task


def _record_status(status: int) -> bool:
    """For a script around torchrun, which exits with 1 whatever its ranks did, or around srun, which kills some."""
    if status == 1 or not (name := os.environ.get(STATUS_FILE)):
        return False
    try:
        with Path(name).open("a") as file:
            file.write(f"{status}\n")
    except OSError:
        return False
    return True


def _name_lost_rank(rank: int) -> NoReturn:
    print(f"hybrid-grpo: rank {rank} is gone, so all ranks end.", file=sys.stderr)
    exit_now(1)


def once_per_node[T](world: World, make: Callable[[], T]) -> T:
    """All ranks call this together, and all raise a UserError that `make` does."""
    first, note = world.rank - world.rank % world.local_size, None
    with world.waiting_for_ever(), world.sync_errors():
        if world.rank == first:
            value = make()
            if world.local_size > 1:
                file = SharedFile()
                note = _note(value, file)
    note = world.gather(note)[first]
    with world.sync_errors():  # the file lives until all have read it
        if world.rank != first:
            value = _received(world, note, make)
    return value


def _note(value: object, file: SharedFile) -> bytes | str:
    """Where the node's ranks find the value, or why they can't. It is small, since it goes to every node."""
    try:
        data = pickle.dumps(value)
    except UNPICKLABLE as error:  # a script's own objects
        return str(error)
    return pickle.dumps((file, file.append(data), len(data)))


def _received[T](world: World, note: bytes | str | None, make: Callable[[], T]) -> T:
    if isinstance(note, bytes):
        try:
            file, offset, size = pickle.loads(note)
            return pickle.loads(file.read(offset, size))
        except (OSError, ImportError) as error:  # ranks in containers of their own; a tokenizer's remote code
            note = str(error)
    if world.rank % world.local_size == 1:
        print(f"Rank {world.rank} can't share its node's data ({note}), so it reads its own.", file=sys.stderr)
    return make()


ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}


def run_here(work: Callable[[World], object]) -> None:
    """Alone, errors reach the caller. Under a launcher they end the process, so that no rank waits for another."""
    with stop.listening():
        if started_by_launcher():
            run_as_rank(work)
            return
        try:
            with stop.interruptible(SIGINT), _alone() as world:
                work(world)
        except Stopped as stopped:
            raise SystemExit(show_error(stopped)) from None


@contextmanager
def _alone() -> Iterator[World]:
    if (ranks := Node.from_environment(os.environ).world_size) > 1:
        raise UserError(
            f"NPROC_PER_NODE and NNODES ask for {ranks} ranks, and a script can't start copies of itself. "
            "Run it with torchrun or accelerate launch."
        )
    earlier, threads = {name: os.environ[name] for name in ALONE if name in os.environ}, torch.get_num_threads()
    os.environ.update(ALONE)
    try:
        prepare_rank()
        with TemporaryDirectory(prefix="hybrid-grpo-") as scratch:
            world = World.join(f"file://{scratch}/rendezvous")
            try:
                yield world
            finally:
                world.leave()
    finally:
        for name in ALONE:
            del os.environ[name]
        os.environ.update(earlier)
        torch.set_num_threads(threads)
