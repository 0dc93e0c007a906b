"""Passes activations and their gradients between pipeline stages, without making the host wait for the GPU."""

from collections.abc import Sequence
from typing import Any

from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.utils import get_model_config
from torch import Tensor, nn

type Shape = tuple[int, int, int]


def schedule_arguments(model: nn.Module, lengths: Sequence[int]) -> dict[str, Any]:
    """Return the arguments that make Megatron's schedule use `KnownShapes`. `lengths` are in tokens on a rank."""
    config = get_model_config(model)
    if config.pipeline_model_parallel_size == 1:
        return {}
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return {"p2p_communicator": KnownShapes(groups, config, lengths), "pg_collection": groups}


class KnownShapes(P2PCommunicator):
    """Megatron's communicator for one pass, with the shapes taken from the micro-batches, which every stage has.

    Megatron would send each shape ahead of its tensor, and read it on the host. Relies on the private method that does
    this, and on the 1F1B schedule running the backward passes in the order of the forward passes.
    """

    def __init__(self, groups: ProcessGroupCollection, config: TransformerConfig, lengths: Sequence[int]) -> None:
        super().__init__(groups.pp, config)
        config.batch_p2p_sync = False  # a device sync after each exchange, for a race in older versions of torch
        parts = groups.tp.size() if config.sequence_parallel else 1
        shapes = [(length // parts, 1, config.hidden_size) for length in lengths]
        self._activations, self._gradients = iter(shapes), iter(shapes)

    def _communicate_shapes(
        self, tensor_send_next: Tensor | None, tensor_send_prev: Tensor | None, recv_prev: bool, recv_next: bool
    ) -> tuple[Shape | None, Shape | None]:
        return next(self._activations) if recv_prev else None, next(self._gradients) if recv_next else None
