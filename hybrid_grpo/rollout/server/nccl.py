"""The weight channel between GPUs: vLLM's NCCL communicator, joined through a unique id that is sent over HTTP."""

from collections.abc import Callable

import torch

from hybrid_grpo.distributed.background import in_background
from hybrid_grpo.rollout.server.protocol import TIMEOUT_SECONDS
from hybrid_grpo.rollout.server.transport import SENDER
from hybrid_grpo.rollout.vllm.setup import import_vllm

import_vllm()

from vllm.distributed.device_communicators.pynccl_wrapper import NCCLLibrary  # noqa: E402
from vllm.distributed.weight_transfer.nccl_common import uid_init_process_group  # noqa: E402

JOIN_SECONDS = 45.0  # a process's first communicator also detects the topology


def new_nccl_id() -> str:
    return bytes(NCCLLibrary().ncclGetUniqueId()).hex()


class NcclChannel:
    """NCCL waits for ever for a lost member, so each call runs on a thread that can be abandoned after a timeout."""

    def __init__(self, nccl_id: str, rank: int, size: int, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # a broadcast that hangs blocks no other work, such as a save
        self._communicator = self._run_with_timeout(
            JOIN_SECONDS, lambda: uid_init_process_group(bytes.fromhex(nccl_id), rank, size, device)
        )

    def broadcast(self, flat: torch.Tensor) -> None:
        def run() -> None:
            self._communicator.broadcast(flat, SENDER, self._stream)
            self._stream.synchronize()

        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        self._run_with_timeout(TIMEOUT_SECONDS, run)

    def close(self) -> None:
        """Destroy the communicator, which aborts a running broadcast."""
        self._communicator.destroy()

    def _run_with_timeout[T](self, seconds: float, work: Callable[[], T]) -> T:
        def on_device() -> T:
            torch.cuda.set_device(self._device)
            return work()

        try:
            return in_background(on_device).result(seconds)
        except TimeoutError as error:
            raise RuntimeError(f"NCCL got no answer for {seconds:.0f} seconds") from error
