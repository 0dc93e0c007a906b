"""This process among the ranks of a job: its device, and exchanges of Python objects with the others."""

import os
import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hybrid_grpo.distributed.requirements import start_cuda
from hybrid_grpo.distributed.stop import Interrupted
from hybrid_grpo.errors import CollectiveError, RankFailure, Stopped, UserError, as_collective

COLLECTIVE_TIMEOUT = timedelta(hours=2)  # of a new group, until `limit_waits`
FOR_EVER = timedelta(days=3650)
# The `group_desc` of a group in which ranks wait for each other's sampling, tools and rewards, however long those take.
NO_TIMEOUT = "no_timeout"


def gpu_count() -> int:
    """Return the number of visible GPUs. Asks NVML, so it creates no CUDA context."""
    return torch.cuda.device_count()


def check_gpus(uuids: list[str | None]) -> None:
    """Refuse ranks that share a GPU, or have none while others do. `uuids` holds the UUID of each rank's GPU."""
    if not any(uuids):
        return
    for rank, uuid in enumerate(uuids):
        if uuid is None or uuid in uuids[:rank]:
            problem = f"Ranks {uuids.index(uuid)} and {rank} would share a GPU" if uuid else f"Rank {rank} sees no GPU"
            raise CollectiveError(
                f"{problem}. Start one rank per GPU: match torchrun's --nproc-per-node, or srun's --ntasks-per-node, "
                "to the GPUs of a node, and check CUDA_VISIBLE_DEVICES."
            )


def _new_control_group() -> Any:
    return dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT, group_desc=NO_TIMEOUT)


@dataclass(frozen=True)
class World:
    """This rank's position in the job, its device, and a gloo group for exchanging Python objects."""

    rank: int
    size: int
    local_size: int  # ranks on this node
    device: torch.device
    control: dist.ProcessGroup | None  # gloo: Python objects never pass through a GPU

    @classmethod
    def join(cls, rendezvous: str | dist.Store = "env://") -> "World":
        """Create the process groups from torchrun's variables. `rendezvous` is torch's `init_method`, or a store."""
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        device = torch.device("cpu")
        if gpu_count():
            start_cuda()
            # srun can show each rank its own GPU alone. `check_devices` refuses ranks that do share a GPU.
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpu_count())
            os.environ["LOCAL_RANK"] = str(device.index)  # vLLM takes this for the device's index
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        init_method, store = (rendezvous, None) if isinstance(rendezvous, str) else (None, rendezvous)
        try:
            if not dist.is_initialized():  # a user's script may have initialized it, through accelerate
                dist.init_process_group(
                    backend, init_method, COLLECTIVE_TIMEOUT, world_size=size, rank=rank, store=store
                )
        except dist.DistNetworkError as error:
            if "EADDRINUSE" not in str(error):
                raise
            # Not a UserError: a requeued job takes another port, and may well succeed.
            raise RankFailure(f"Port {os.environ['MASTER_PORT']} is in use. Set MASTER_PORT to another.") from error
        return cls(rank, size, int(os.environ.get("LOCAL_WORLD_SIZE", size)), device, _new_control_group())

    @classmethod
    def alone(cls) -> "World":
        """Return a world of one CPU rank, with no process group."""
        return cls(0, 1, 1, torch.device("cpu"), None)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Return every rank's value on every rank, in rank order."""
        values: list[Any] = [value] * self.size
        if self.control is not None:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def gather_on_main[T](self, value: T) -> list[T]:
        """Return every rank's value on the main rank, in rank order, and nothing on the others."""
        if self.is_main:
            return [value, *map(self.receive, range(1, self.size))]
        self.send(value, 0)
        return []

    def exchange[T](self, outgoing: Sequence[T]) -> list[T]:
        """Send `outgoing[rank]` to each rank, and return what each rank sent here, in rank order.

        The ranks send to one peer at a time, so a rank never holds the bytes of more than one message each way.
        """
        incoming = list(outgoing)
        for shift in range(1, self.size):
            target, source = (self.rank + shift) % self.size, (self.rank - shift) % self.size
            sending = self._start_sending(outgoing[target], target)
            incoming[source] = self.receive(source)
            for work in sending:
                work.wait()
        return incoming

    def send(self, value: object, target: int) -> None:
        """Send a value, and wait until the target has called `receive`."""
        for work in self._start_sending(value, target):
            work.wait()

    def receive(self, source: int) -> Any:
        size = torch.empty(1, dtype=torch.int64, device="cpu")
        dist.recv(size, source, self.control, tag=0)
        data = bytearray(int(size))
        dist.recv(torch.frombuffer(data, dtype=torch.uint8), source, self.control, tag=1)
        return pickle.loads(data)

    def for_another_thread(self) -> "World":
        """Return this world with a group of its own, as two threads can't share one. All ranks call this together."""
        return replace(self, control=_new_control_group() if self.size > 1 else None)

    def _start_sending(self, value: object, target: int) -> list[Any]:
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        size = torch.tensor([len(data)], device="cpu")
        return [dist.isend(tensor, target, self.control, tag) for tag, tensor in enumerate((size, data))]

    def barrier(self) -> None:
        if self.control is not None:
            dist.barrier(group=self.control)

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """If the block raises a UserError on any rank, raise the lowest rank's error on all ranks.

        If a stop request interrupts the block on any rank, all ranks raise Stopped.
        A rank must not raise while another waits for it in a collective inside the block.
        """
        failure: CollectiveError | Stopped | None = None
        try:
            yield
        except UserError as error:
            failure = as_collective(error)
        except Interrupted:
            failure = Stopped("Stopped on request.")
        if failures := [found for found in self.gather(failure) if found is not None]:
            raise failures[0]

    def check_devices(self) -> None:
        """Refuse ranks that share a GPU, or that have none while others do. All ranks call this together."""
        on_gpu = self.device.type == "cuda"
        check_gpus(self.gather(str(torch.cuda.get_device_properties(self.device).uuid) if on_gpu else None))

    def limit_waits(self, seconds: float, watched: bool) -> None:
        """Set the timeout of every existing process group, including Megatron's and vLLM's.

        If a watchdog runs (`watched`), NO_TIMEOUT groups get no limit. Relies on torch's private table of groups.
        """
        for group in dist.distributed_c10d._world.pg_map:
            group.set_timeout(FOR_EVER if watched and group.group_desc == NO_TIMEOUT else timedelta(seconds=seconds))

    @contextmanager
    def without_timeout(self) -> Iterator[None]:
        """Lift the control group's timeout, for start-up work such as a download. A rank's death still ends a wait."""
        if self.control is None:
            yield
            return
        self.control.set_timeout(FOR_EVER)
        try:
            yield
        finally:
            self.control.set_timeout(COLLECTIVE_TIMEOUT)

    def leave(self) -> None:
        """Destroy the process groups."""
        if dist.is_initialized():  # vLLM's shutdown destroys the groups itself
            dist.destroy_process_group()
