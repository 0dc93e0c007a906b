"""Receives weights in the server's vLLM workers. Each worker copies its own slices from every bucket.

No call raises an exception: if one of several workers raises, vLLM leaves the others' replies in their queues, where
the next call would read them. The error is stored in `fault` instead, which the server checks before it samples again.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from hybrid_grpo.distributed.background import exit_with_parent
from hybrid_grpo.distributed.world import World
from hybrid_grpo.errors import first_line
from hybrid_grpo.models.blocks import HEAD
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import sampler_shard_specs, sharded_layout
from hybrid_grpo.resharding.safetensors_io import WeightFiles
from hybrid_grpo.resharding.transfer import sendable
from hybrid_grpo.rollout.server.protocol import Adapter, TensorRows
from hybrid_grpo.rollout.server.transport import Channel, GlooChannel, bucket_layout, bucket_numel, bucket_views
from hybrid_grpo.rollout.vllm.setup import import_vllm

import_vllm()

from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory  # noqa: E402

from hybrid_grpo.rollout.vllm.patches import heed_moe_backend, temper_raw_logprobs  # noqa: E402
from hybrid_grpo.rollout.vllm.weights import AdapterSlot, parameters_of  # noqa: E402

LOAD_BYTES = 2**28  # read from a file at a time
BACKEND = "hybrid_grpo"


@dataclass
class InitInfo:
    """The LoRA adapter that a trainer will send, if any, and how to connect to that trainer."""

    adapter: dict[str, Any] | None
    nccl_id: str | None
    store_file: str
    address: str


@dataclass
class UpdateInfo:
    """The contents of the next bucket."""

    pieces: list[TensorRows]


class WeightReceiver(WeightTransferEngine):
    """Our engine for vLLM's weight-transfer API. It writes weights in place, so that CUDA graphs stay valid."""

    init_info_cls, update_info_cls = InitInfo, UpdateInfo
    supports_draft_weight_update = False
    _channel: Channel | None = None
    fault: str | None = None

    def prepare(self, runner: Any, lora_rank: int) -> None:
        """Find this worker's parameters and LoRA buffers. Called once, when the server starts."""
        self._runner, self._rank, self._size = runner, self.parallel_config.rank, self.parallel_config.world_size
        self._spec = spec = ModelSource.open(self.model_config.model).quantized(self.model_config.quantization).spec
        parameters, shard_specs = (
            parameters_of(self.model),
            sampler_shard_specs(spec, self._size, self._size),
        )
        # vLLM unties a tied model whose files hold a head.
        self._shard_specs = [replace(shard_spec, separate_head=HEAD in parameters) for shard_spec in shard_specs]
        self._base = Weights(sharded_layout(spec, self._shard_specs), self._rank, parameters)
        self._widest_slot = self._slot_for(Lora.on(spec, lora_rank, 1.0)) if lora_rank else None
        if spec.is_multimodal or spec.quantization:  # vLLM's text-only class and our FP8 layers can't read such files
            WeightFiles.open(Path(self.model_config.model), spec).load_into(self._base, self._world(), LOAD_BYTES)

    @torch.no_grad()
    def init_transfer_engine(self, info: InitInfo) -> None:
        """Connect to a new trainer, and discard the previous trainer's adapter and fault."""
        self.shutdown()
        self.fault, self._has_base, self._slot = None, False, None
        with self._recording_faults():
            if self._widest_slot:
                self._widest_slot.clear()
            if info.adapter:
                adapter = Adapter(**info.adapter)
                self._slot = self._slot_for(Lora.on(self._spec, adapter.rank, adapter.alpha, adapter.targets))
            self._channel = self._join(info, 1 + self._rank, 1 + self._size)

    def _world(self) -> World:
        return World(self._rank, self._size, self._size, self.device, control=None)

    def start_weight_update(self) -> None:
        parts = [self._slot.factors] if self._slot else []
        if not (self._slot and self._has_base):  # with LoRA, the frozen base is sent only once
            parts.append(self._base)
        self._weights_by_name = {name: part for part in parts for name in part.layout.shapes}
        self._shapes = {name: part.layout.shapes[name] for name, part in self._weights_by_name.items()}
        self._rows_written = dict.fromkeys(self._shapes, 0)  # written so far

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """Receive one bucket. The base class's method also synchronizes the accelerator, which fails on a CPU."""
        if self.fault is None:
            with self._recording_faults():
                self.receive_weights(self.parse_update_info(update_info))

    @torch.no_grad()
    def receive_weights(self, update: UpdateInfo) -> None:
        assert self._channel is not None
        for name, first, rows in update.pieces:
            if self._rows_written.get(name) != first or not 0 < rows <= self._shapes[name][0] - first:
                raise ValueError(f"{rows} rows from {first} of {name} were not expected")
            self._rows_written[name] += rows
        bucket = bucket_layout(update.pieces, self._shapes)
        (dtype,) = {self._base.layout.dtypes.get(name, self._base.dtype) for name in bucket.shapes}
        flat = torch.empty(bucket_numel(bucket), dtype=dtype, device=self.device)
        self._channel.broadcast(sendable(flat))
        for name, values in bucket_views(bucket, flat):
            (sent,), owner = bucket.shards[name], self._weights_by_name[name]
            for shard in owner.layout.shards[name]:
                if shard.rank == self._rank and (part := shard.box.overlap(sent.box)):
                    owner.tensors[shard.local_name][shard.locate(part).index].copy_(values[sent.locate(part).index])

    @torch.no_grad()
    def finish_weight_update(self) -> None:
        if self.fault is not None:
            return
        with self._recording_faults():
            if incomplete := [name for name, rows in self._rows_written.items() if rows != self._shapes[name][0]]:
                raise ValueError(f"the update ended without all of {incomplete[0]}")
            if self._slot:
                self._slot.apply_lora_scale()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)
            self._has_base = True

    def shutdown(self) -> None:
        if self._channel is not None:
            self._channel.close()
            self._channel = None

    def _slot_for(self, lora: Lora) -> AdapterSlot:
        return AdapterSlot(self._runner, self._spec, lora, self._shard_specs, self._rank)

    def _join(self, info: InitInfo, rank: int, size: int) -> Channel:
        if info.nccl_id is None:
            return GlooChannel(dist.FileStore(info.store_file), rank, size, info.address)
        from hybrid_grpo.rollout.server.nccl import NcclChannel

        return NcclChannel(info.nccl_id, rank, size, self.device)

    @contextmanager
    def _recording_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fault = first_line(error)
            logging.getLogger(f"vllm.{__name__}").warning("A weight update failed: %s", self.fault)
            self.shutdown()  # so that the others stop waiting for this worker


class WorkerCalls:
    """Methods that vLLM mixes into its worker. The import also registers WeightReceiver in a spawned worker."""

    model_runner: Any
    weight_transfer_engine: WeightReceiver

    def prepare_for_trainers(self, lora_rank: int, server_pid: int) -> None:
        temper_raw_logprobs(self.model_runner.sampler)
        self.weight_transfer_engine.prepare(self.model_runner, lora_rank)
        exit_with_parent(server_pid)  # otherwise a server that is killed would leave its workers on the GPUs

    def weight_transfer_fault(self) -> str | None:
        return self.weight_transfer_engine.fault


WeightTransferEngineFactory.register_engine(BACKEND, WeightReceiver)
heed_moe_backend()
