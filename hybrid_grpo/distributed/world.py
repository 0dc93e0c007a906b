"""This process among the ranks of a job: its device, and small exchanges with the others."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from hybrid_grpo.distributed.requirements import start_cuda
from hybrid_grpo.errors import CollectiveError, RankFailure, UserError

COLLECTIVE_TIMEOUT = timedelta(hours=2)  # of a new group, until `limit_waits`
FOR_EVER = timedelta(days=3650)
# The `group_desc` of a group in which ranks wait for each other's sampling, tools and rewards, however long those take.
NO_TIMEOUT = "patient"


def gpu_count() -> int:
    """Asks NVML, so it starts no CUDA context."""
    return torch.cuda.device_count()


def check_gpus(uuids: list[str | None]) -> None:
    """`uuids` names each rank's GPU."""
    if not any(uuids):
        return
    for rank, uuid in enumerate(uuids):
        if uuid is None or uuid in uuids[:rank]:
            problem = f"Ranks {uuids.index(uuid)} and {rank} would share a GPU" if uuid else f"Rank {rank} sees no GPU"
            raise CollectiveError(
                f"{problem}. Start one rank per GPU: match torchrun's --nproc-per-node, or srun's --ntasks-per-node, "
                "to the GPUs of a node, and check CUDA_VISIBLE_DEVICES."
            )


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_size: int  # ranks on this node
    device: torch.device
    control: dist.ProcessGroup | None  # gloo: Python objects never pass through a GPU

    @classmethod
    def join(cls, init_method: str = "env://") -> "World":
        """Start the process groups from torchrun's variables."""
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        device = torch.device("cpu")
        if gpu_count():
            start_cuda()
            # srun can show each rank its own GPU alone. `check_devices` refuses ranks that truly share one.
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpu_count())
            os.environ["LOCAL_RANK"] = str(device.index)  # vLLM takes this for the device's index
            torch.cuda.set_device(device)
        backend = "nccl" if device.type == "cuda" else "gloo"
        try:
            if not dist.is_initialized():  # a user's script may have started it, through accelerate
                dist.init_process_group(backend, init_method, COLLECTIVE_TIMEOUT, world_size=size, rank=rank)
        except dist.DistNetworkError as error:
            if "EADDRINUSE" not in str(error):
                raise
            # Not a UserError: a requeued job takes another port, and may well succeed.
            raise RankFailure(f"Port {os.environ['MASTER_PORT']} is in use. Set MASTER_PORT to another.") from error
        control: Any = dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT, group_desc=NO_TIMEOUT)
        return cls(rank, size, int(os.environ.get("LOCAL_WORLD_SIZE", size)), device, control)

    @classmethod
    def alone(cls) -> "World":
        """One rank on the CPU, with no process group."""
        return cls(0, 1, 1, torch.device("cpu"), None)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def gather[T](self, value: T) -> list[T]:
        """Every rank's value, on every rank, in rank order."""
        values: list[Any] = [value] * self.size
        if self.control is not None:
            dist.all_gather_object(values, value, group=self.control)
        return values

    def barrier(self) -> None:
        if self.control is not None:
            dist.barrier(group=self.control)

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """If the block raises a UserError on any rank, raise the first such on all. The block runs no collective."""
        message = None
        try:
            yield
        except UserError as error:
            message = str(error)
        messages = [found for found in self.gather(message) if found is not None]
        if messages:
            raise CollectiveError(messages[0])

    def check_devices(self) -> None:
        """Refuse ranks that share a GPU, or that have none while others do. All ranks call this together."""
        on_gpu = self.device.type == "cuda"
        check_gpus(self.gather(str(torch.cuda.get_device_properties(self.device).uuid) if on_gpu else None))

    def limit_waits(self, seconds: float, watched: bool) -> None:
        """For every group so far, the engines' too. Patient ones get no limit if a watchdog would end a true hang.

        Relies on torch's private table of groups.
        """
        for group in dist.distributed_c10d._world.pg_map:
            group.set_timeout(FOR_EVER if watched and group.group_desc == NO_TIMEOUT else timedelta(seconds=seconds))

    @contextmanager
    def waiting_for_ever(self) -> Iterator[None]:
        """For start-up work that the others wait for, such as a download. A death still ends the wait."""
        if self.control is None:
            yield
            return
        self.control.set_timeout(FOR_EVER)
        try:
            yield
        finally:
            self.control.set_timeout(COLLECTIVE_TIMEOUT)

    def leave(self) -> None:
        if dist.is_initialized():  # vLLM's shutdown destroys the groups itself
            dist.destroy_process_group()
