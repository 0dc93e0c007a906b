"""The channel between GPUs: vLLM's NCCL communicator, joined by a random id that travels over HTTP."""

from collections.abc import Callable

import torch

from hybrid_grpo.distributed.background import in_background
from hybrid_grpo.rollout.server.protocol import PATIENCE_SECONDS
from hybrid_grpo.rollout.server.transport import SENDER
from hybrid_grpo.rollout.vllm.setup import import_vllm

import_vllm()

from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary  # noqa: E402
from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group  # noqa: E402

JOIN_SECONDS = 45.0  # a process's first communicator also explores the machine


def new_nccl_id() -> str:
    return bytes(NCCLLibrary().ncclGetUniqueId()).hex()


class NcclChannel:
    """NCCL waits for a lost member for ever, so each call runs on a thread that can be left behind."""

    def __init__(self, nccl_id: str, rank: int, size: int, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # a broadcast that hangs holds up no other work, such as a save
        self._communicator = self._within(
            JOIN_SECONDS, lambda: uid_init_process_group(bytes.fromhex(nccl_id), rank, size, device)
        )

    def broadcast(self, flat: torch.Tensor) -> None:
        def run() -> None:
            self._communicator.broadcast(flat, SENDER, self._stream)
            self._stream.synchronize()

        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self._within(PATIENCE_SECONDS, run)

    def close(self) -> None:
        """Aborts a broadcast that still runs."""
        self._communicator.destroy()

    def _within[T](self, seconds: float, work: Callable[[], T]) -> T:
        def on_device() -> T:
            torch.cuda.set_device(self._device)
            return work()

        try:
            return in_background(on_device).result(seconds)
        except TimeoutError as error:
            raise RuntimeError(f"NCCL got no answer for {seconds:.0f} seconds") from error
