"""The workers' end of vLLM's weight-transfer API. Each worker takes its own slices from every bucket.

No call raises: once one worker of several has, vLLM leaves the others' answers in their queues for the next call to
read. A fault is kept instead, and the server asks for it before it samples again.
"""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import psutil
import torch
import torch.distributed as dist

from hybrid_grpo.errors import first_line
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.models.spec import HEAD
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import sampler_shard_specs, sharded_layout
from hybrid_grpo.rollout.server.protocol import Adapter, TensorRows
from hybrid_grpo.rollout.server.transport import Channel, GlooChannel, bucket_layout, elements, views
from hybrid_grpo.rollout.vllm.setup import import_vllm

import_vllm()

from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory  # noqa: E402

from hybrid_grpo.rollout.vllm.patches import heed_moe_backend, temper_raw_logprobs  # noqa: E402
from hybrid_grpo.rollout.vllm.weights import AdapterSlot, parameters_of  # noqa: E402

BACKEND = "hybrid_grpo"


@dataclass
class InitInfo:
    adapter: dict[str, Any] | None
    nccl_id: str | None
    store_file: str
    address: str


@dataclass
class UpdateInfo:
    pieces: list[TensorRows]


class WeightReceiver(WeightTransferEngine):
    """Writes in place, as a colocated sampler's sync does, so CUDA graphs stay valid."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False
    _channel: Channel | None = None
    fault: str | None = None

    def prepare(self, runner: Any, lora_rank: int) -> None:
        self._runner, self._rank, self._size = runner, self.parallel_config.rank, self.parallel_config.world_size
        self._architecture = architecture = ModelSource.open(self.model_config.model).architecture
        parameters, shard_specs = (
            parameters_of(self.model),
            sampler_shard_specs(architecture.dims, self._size, self._size),
        )
        # vLLM unties a tied model whose files hold a head.
        self._seats = [replace(shard_spec, separate_head=HEAD in parameters) for shard_spec in shard_specs]
        self._base = Weights(sharded_layout(architecture, self._seats), self._rank, parameters)
        self._room = self._slot_for(Lora.on(architecture, lora_rank, 1.0)).factors.tensors if lora_rank else {}

    @torch.no_grad()
    def init_transfer_engine(self, meeting: InitInfo) -> None:
        """A new trainer: nothing of the last one's counts."""
        self.shutdown()
        self.fault, self._has_base, self._slot = None, False, None
        with self._keeping_faults():
            for factor in self._room.values():
                factor.zero_()
            if meeting.adapter:
                adapter = Adapter(**meeting.adapter)
                self._slot = self._slot_for(Lora.on(self._architecture, adapter.rank, adapter.alpha, adapter.targets))
            self._channel = self._join(meeting, 1 + self._rank, 1 + self._size)

    def start_weight_update(self) -> None:
        parts = [self._slot.factors] if self._slot else []
        if not (self._slot and self._has_base):  # a frozen base comes once
            parts.append(self._base)
        self._owners = {name: part for part in parts for name in part.layout.shapes}
        self._shapes = {name: part.layout.shapes[name] for name, part in self._owners.items()}
        self._rows = dict.fromkeys(self._shapes, 0)  # written so far

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """The parent's synchronises the accelerator, which a CPU lacks."""
        if self.fault is None:
            with self._keeping_faults():
                self.receive_weights(self.parse_update_info(update_info))

    @torch.no_grad()
    def receive_weights(self, delivery: UpdateInfo) -> None:
        assert self._channel is not None
        for name, first, rows in delivery.pieces:
            if self._rows.get(name) != first or not 0 < rows <= self._shapes[name][0] - first:
                raise ValueError(f"{rows} rows from {first} of {name} were not expected")
            self._rows[name] += rows
        bucket = bucket_layout(delivery.pieces, self._shapes)
        flat = torch.empty(elements(bucket), dtype=self._base.dtype, device=self.device)
        self._channel.broadcast(flat)
        for name, values in views(bucket, flat):
            (sent,), owner = bucket.shards[name], self._owners[name]
            for mine in owner.layout.shards[name]:
                if mine.rank == self._rank and (part := mine.box.overlap(sent.box)):
                    owner.tensors[mine.local_name][mine.locate(part).index].copy_(values[sent.locate(part).index])

    @torch.no_grad()
    def finish_weight_update(self) -> None:
        if self.fault is not None:
            return
        with self._keeping_faults():
            if short := [name for name, rows in self._rows.items() if rows != self._shapes[name][0]]:
                raise ValueError(f"the update ended without all of {short[0]}")
            if self._slot:
                self._slot.scale_written()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            self._has_base = True

    def shutdown(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _slot_for(self, lora: Lora) -> AdapterSlot:
        return AdapterSlot(self._runner, self._architecture, lora, self._seats, self._rank)

    def _join(self, meeting: InitInfo, rank: int, size: int) -> Channel:
        if meeting.nccl_id is None:
            return GlooChannel(dist.FileStore(meeting.store_file), rank, size, meeting.address)
        from hybrid_grpo.rollout.server.nccl import NcclChannel

        return NcclChannel(meeting.nccl_id, rank, size, self.device)

    @contextmanager
    def _keeping_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fault = first_line(error)
            logging.getLogger(f"vllm.{__name__}").warning("A weight update failed: %s", self.fault)
            self.shutdown()  # so that the others stop waiting for this worker


class WorkerCalls:
    """vLLM mixes this into its worker. Importing it there also registers the receiver, even in a spawned process."""

    model_runner: Any
    weight_transfer_engine: WeightReceiver

    def prepare_for_trainers(self, lora_rank: int, server_pid: int) -> None:
        temper_raw_logprobs(self.model_runner.sampler)
        self.weight_transfer_engine.prepare(self.model_runner, lora_rank)
        threading.Thread(target=_end_with, args=(psutil.Process(server_pid),), daemon=True).start()

    def weight_transfer_fault(self) -> str | None:
        return self.weight_transfer_engine.fault


def _end_with(server: psutil.Process) -> None:
    """A server that is killed would leave its workers on the GPUs."""
    server.wait()
    os._exit(1)


WeightTransferEngineFactory.register_engine(BACKEND, WeightReceiver)
heed_moe_backend()
