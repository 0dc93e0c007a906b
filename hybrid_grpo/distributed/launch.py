"""Starts a job's ranks, and ends all of them as soon as one fails.

    start_ranks    starts this node's ranks as child processes
    run_as_rank    runs in a process that torchrun or srun started
    run_here       runs in a user's script, with or without torchrun

All three enter through `Rank.run`. `once_per_node` lets the ranks of a node share their start-up work.
"""

import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, NoReturn

import torch
import torch.distributed as dist

from hybrid_grpo.distributed import stop
from hybrid_grpo.distributed.node import (
    Node,
    check_srun_placement,
    has_rank_variables,
    srun_rank_variables,
    started_by_launcher,
)
from hybrid_grpo.distributed.rank import Rank, exit_now
from hybrid_grpo.distributed.world import World, gpu_count
from hybrid_grpo.errors import (
    CollectiveError,
    NetworkError,
    RankFailure,
    Stopped,
    UserError,
    exit_status,
    show,
    show_error,
)
from hybrid_grpo.files import UNPICKLABLE, SharedFile

STATUS_FILE = "HYBRID_GRPO_STATUS_FILE"
_PLAIN_ERRORS = (NetworkError, UserError, Stopped, RankFailure)  # shown without a traceback; subclasses come first
_HINTS = {  # by a rank's exit status
    -signal.SIGKILL: " The system may have run out of memory.",
    0: " It had not finished. Look for a call of exit() in the rewards, tools and plugins.",
}
_REPORT_LOCK = threading.Lock()  # a rank and its PeerMonitor may fail at once, and only one may write the report


def ranks_are_forked() -> bool:
    """Return whether ranks are forked, which saves their imports. CUDA does not survive a fork, so GPU ranks spawn."""
    return gpu_count() == 0


def rank_process_context() -> Any:
    """Return the multiprocessing context that starts ranks."""
    return multiprocessing.get_context("fork" if ranks_are_forked() else "spawn")


def one_thread_until_fork() -> None:
    """Keep this process from starting OpenMP threads, on which a forked rank would hang."""
    torch.set_num_threads(1)


def start_ranks(node: Node, function: Callable[..., object], *args: object) -> None:
    """Call `function(world, *args)` in one child process per rank. Raise the first failure, or Stopped."""
    context = rank_process_context()
    if not ranks_are_forked():
        resource_tracker.ensure_running()  # starting it later would unblock the signals that are blocked below
    with stop.interruptible(signal.SIGINT), TemporaryDirectory(prefix="hybrid-grpo-") as folder:
        scratch = Path(folder)
        # In a file: through spawn's pipe, each start() would wait until its rank had done all its imports.
        (scratch / "call").write_bytes(pickle.dumps((function, args)))
        ranks = [_ChildRank(node, local_rank, scratch) for local_rank in range(node.ranks)]
        processes = [context.Process(target=rank.main, args=(stop.is_listening(),)) for rank in ranks]
        try:
            with stop.signals_blocked():
                for process in processes:
                    process.start()
            _supervise(processes, node, scratch)
        finally:
            for process in processes:
                if process.pid is not None:
                    process.kill()
                    process.join()


def run_as_rank(function: Callable[..., object], *args: object) -> None:
    """Call `function(world, *args)` in a rank that torchrun or srun started. Returns only if all ranks succeed."""
    # torchrun forwards a second Ctrl-C as SIGTERM.
    with stop.interruptible(signal.SIGINT, signal.SIGTERM):
        _ExternalRank().main(function, args)


def run_here(work: Callable[[World], object]) -> None:
    """Call `work(world)` in a user's script.

    Without a launcher, errors reach the caller. Under a launcher they end the process, so that no rank is left waiting.
    """
    with stop.listening():
        if started_by_launcher():
            run_as_rank(work)
            return
        if (ranks := Node.from_environment(os.environ).world_size) > 1:
            raise UserError(
                f"NPROC_PER_NODE and NNODES ask for {ranks} ranks, and a script can't start copies of itself. "
                "Run it with torchrun or accelerate launch."
            )
        try:
            with stop.interruptible(signal.SIGINT), TemporaryDirectory(prefix="hybrid-grpo-") as scratch:
                _ScriptRank(Path(scratch)).main(work)
        except Stopped as stopped:
            raise SystemExit(show_error(stopped)) from None


class _ChildRank(Rank):
    """A rank that `start_ranks` starts. It writes its error to a file in `scratch`, for the launcher to raise."""

    def __init__(self, node: Node, local_rank: int, scratch: Path) -> None:
        rendezvous = f"file://{scratch / 'rendezvous'}" if node.count == 1 else "env://"
        super().__init__(node.rank_variables(local_rank), rendezvous, parent=os.getpid())
        self._node, self._local_rank, self._scratch = node, local_rank, scratch

    def main(self, listen: bool) -> None:
        stop.set_rank_handlers(listen)
        self.run(_ChildRank._call)
        (self._scratch / f"finished-{self._local_rank}").touch()

    def _call(self) -> None:
        function, args = pickle.loads((self._scratch / "call").read_bytes())
        world = self.join(self._report_lost_rank if self._node.count > 1 else None)  # one launcher sees one node
        try:
            _call_unless_stopped(function, world, args)
        except (CollectiveError, Stopped):
            # The launcher kills all ranks when the first exits, so wait until all have written their files.
            if self._peers:
                self._peers.release()
            elif dist.is_initialized():  # vLLM's shutdown destroys the process groups
                world.barrier()
            raise

    def _report(self, error: BaseException) -> NoReturn:
        for kind in _PLAIN_ERRORS:
            if isinstance(error, kind):
                self._exit_with(kind, str(error))
        self._exit_with(RankFailure, _format_traceback(self._node.global_rank(self._local_rank)))

    def _report_lost_rank(self, rank: int) -> NoReturn:
        self._exit_with(RankFailure, f"Lost rank {rank}. The output of the node that failed first says why.")

    def _exit_with(self, kind: type[Exception], message: str) -> NoReturn:
        _REPORT_LOCK.acquire()
        path = self._scratch / f"error-{self._local_rank}"
        path.write_text(f"{kind.__name__}\n{message}", encoding="utf-8", errors="backslashreplace")
        with suppress(FileExistsError):  # another rank failed first
            path.with_name("first-error").hardlink_to(path)
        exit_now(1)


class _ExternalRank(Rank):
    """A rank that torchrun or srun started. It prints its error and exits, since no launcher of ours is there."""

    _stores: ClassVar[list[dist.Store]] = []  # of this process's earlier runs: a script may train and then evaluate

    def __init__(self) -> None:
        self._is_srun_task = not has_rank_variables()
        variables = srun_rank_variables(os.environ) if self._is_srun_task else {}
        super().__init__(variables, self._new_store if self._stores else "env://")

    def _new_store(self) -> dist.Store:
        """Return an empty part of the first run's store. A second env:// rendezvous would read that run's keys."""
        return dist.PrefixStore(f"run-{len(self._stores)}", self._stores[0])

    def main(self, function: Callable[..., object], args: tuple[object, ...]) -> None:
        self.run(lambda rank: rank._call(function, args))
        self._mark_running(False)

    def _mark_running(self, running: bool) -> None:
        """Create or remove the file by which a launch script knows that status 0 came before the job's end.

        If only some ranks exit early, the others fail. If all do, as when a reward exits, only this file shows it.
        """
        if self._world and self._world.is_main and (name := os.environ.get(STATUS_FILE)):
            with suppress(OSError):
                Path(f"{name}.running").touch() if running else Path(f"{name}.running").unlink()

    def _call(self, function: Callable[..., object], args: tuple[object, ...]) -> None:
        world = self.join(self._report_lost_rank)
        assert world.control
        self._stores.append(world.control.get_group_store())
        self._mark_running(True)
        with world.sync_errors():
            if self._is_srun_task:
                check_srun_placement(os.environ)
        world.check_devices()
        _call_unless_stopped(function, world, args)

    def _report(self, error: BaseException) -> None:
        if not (self._world and self._peers):  # no rank waits for this one yet, so the caller shows the error
            if isinstance(error, UserError):
                _record_status(exit_status(error))
        elif isinstance(error, CollectiveError | Stopped):  # raised on every rank
            status = show_error(error) if self._world.is_main else exit_status(error)
            recorded = _record_status(status)
            self._mark_running(False)
            self._peers.release()  # no rank exits before the message is printed
            exit_now(0 if recorded else status)  # at any status but 0, torchrun and srun print errors of their own
        elif isinstance(error, Exception) or (isinstance(error, SystemExit) and not error.code):
            time.sleep(0.5)  # if another rank's death is the cause, the PeerMonitor ends this rank first
            failure = error if isinstance(error, UserError) else RankFailure(_format_traceback(self._world.rank))
            _record_status(exit_status(failure))
            exit_now(show_error(failure))

    def _report_lost_rank(self, rank: int) -> NoReturn:
        if self._world and self._world.is_main:
            show(f"hybrid-grpo: rank {rank} is gone, so all ranks end.")
        exit_now(1)


class _ScriptRank(Rank):
    """The only rank, in a user's script. The script continues afterwards, with its variables and threads restored."""

    def __init__(self, scratch: Path) -> None:
        super().__init__(Node(1).rank_variables(0), f"file://{scratch / 'rendezvous'}")

    def main(self, work: Callable[[World], object]) -> None:
        previous = {name: os.environ[name] for name in self._variables if name in os.environ}
        threads = torch.get_num_threads()
        try:
            self.run(lambda rank: work(rank.join()))
        finally:
            for name in self._variables:
                del os.environ[name]
            os.environ.update(previous)
            torch.set_num_threads(threads)

    def _report(self, error: BaseException) -> None:
        if self._world:
            self._world.leave()


def _call_unless_stopped(function: Callable[..., object], world: World, args: tuple[object, ...]) -> None:
    if stop.is_listening():
        stop.stop_before_training(world)
    function(world, *args)


def _format_traceback(rank: int) -> str:
    return f"Rank {rank} failed:\n{traceback.format_exc().rstrip()}"


def _supervise(processes: list[BaseProcess], node: Node, scratch: Path) -> None:
    """Wait for the ranks, forward a stop signal to them, and raise as soon as any rank fails."""
    running, forwarded = list(processes), False
    while running:
        if stop.signalled() and not forwarded:
            forwarded = True
            for process in running:
                process.terminate()  # a rank treats SIGTERM as a stop request
        ended = wait([process.sentinel for process in running], timeout=0.2)
        for process in running:
            if process.sentinel in ended:
                process.join()
        # Poll every process: a rank's own children can keep its sentinel open after it has died.
        statuses = [process.exitcode for process in processes]
        failed = {
            local_rank: status
            for local_rank, status in enumerate(statuses)
            if status or (status == 0 and not (scratch / f"finished-{local_rank}").exists())
        }
        if failed:
            raise _first_failure(failed, node, scratch)
        running = [process for process, status in zip(processes, statuses, strict=True) if status is None]


def _first_failure(statuses: dict[int, int], node: Node, scratch: Path) -> Exception:
    """Return the error of the rank that failed first. The other ranks then fail on their broken connections."""
    for local_rank, status in statuses.items():
        if not (scratch / f"error-{local_rank}").exists():
            rank = node.global_rank(local_rank)
            how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            return RankFailure(f"Rank {rank} {how}.{_HINTS.get(status, '')}")
    kind, _, message = (scratch / "first-error").read_text(encoding="utf-8").partition("\n")
    return {known.__name__: known for known in _PLAIN_ERRORS}.get(kind, RankFailure)(message)


def _record_status(status: int) -> bool:
    """Append an exit status other than 1 to the launch script's status file, and return whether it was written.

    The script can't learn the status otherwise: torchrun exits with 1 whatever its ranks did, and srun kills tasks.
    """
    if status == 1 or not (name := os.environ.get(STATUS_FILE)):
        return False
    try:
        with Path(name).open("a") as file:
            file.write(f"{status}\n")
    except OSError:
        return False
    return True


def once_per_node[T](world: World, make: Callable[[], T]) -> T:
    """Call `make` on the first rank of each node, and return its result on all ranks of that node.

    All ranks call this together. If `make` raises a UserError, all ranks raise it.
    """
    first, handle = world.rank - world.rank % world.local_size, None
    with world.without_timeout(), world.sync_errors():
        if world.rank == first:
            value = make()
            if world.local_size > 1:
                file = SharedFile()
                handle = _share(value, file)
    handle = world.gather(handle)[first]
    with world.sync_errors():  # the file lives until all have read it
        if world.rank != first:
            value = _receive(world, handle, make)
    return value


def _share(value: object, file: SharedFile) -> bytes | str:
    """Write the value to `file`. Return a small pickled handle to it, or a string that says why it can't be shared."""
    try:
        data = pickle.dumps(value)
    except UNPICKLABLE as error:  # a script's own objects
        return str(error)
    return pickle.dumps((file, file.append(data), len(data)))


def _receive[T](world: World, handle: bytes | str | None, make: Callable[[], T]) -> T:
    """Return the value that `handle` points to. If this rank can't read the value, say so and call `make`."""
    if isinstance(handle, bytes):
        try:
            file, offset, size = pickle.loads(handle)
            return pickle.loads(file.read(offset, size))
        except (OSError, ImportError) as error:  # ranks in containers of their own; a tokenizer's remote code
            handle = str(error)
    if world.rank % world.local_size == 1:
        show(f"Rank {world.rank} can't share its node's data ({handle}), so it reads its own.")
    return make()
