"""The messages between a trainer and its server. They are JSON; the weights themselves are broadcast as raw values."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, Field
from xxhash import xxh3_64_hexdigest

from hybrid_grpo.errors import UserError
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.initial_weights import read_constants
from hybrid_grpo.rollout.base import Request, Response

PROTOCOL = 1
PREFIX = "/trainer"
TIMEOUT_SECONDS = 30.0  # for any one answer or bucket; after that the other side counts as lost
HEARTBEAT_SECONDS = 1.0
LEASE_SECONDS = 10.0  # a trainer that has been silent for this long loses the server to the next one that asks

# Keys of config.json that don't affect the logits. A checkpoint's may differ from its base model's.
QUANTIZATION = "FP8 scales"  # a key that is added to the config
IGNORED_CONFIG_KEYS = (
    *("_name_or_path", "architectures", "transformers_version", "dtype", "use_cache", "initializer_range"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)
DEVICE_NAMES = {"cpu": "the CPU", "cuda": "GPUs"}

type TensorRows = tuple[str, int, int]  # a checkpoint tensor's name, a first row, and a number of rows


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class Adapter(Message):
    rank: int = Field(ge=1)
    alpha: float = Field(gt=0)
    targets: tuple[str, ...] = Field(min_length=1)


class ConnectRequest(Message):
    """What a trainer requires of a server."""

    protocol: int
    config: dict[str, Any]
    dtype: str
    device: str
    max_model_len: int
    step_timeout: float
    adapter: Adapter | None
    router_replay: bool = False


class SessionMessage(Message):
    session: str


class ConnectResponse(SessionMessage):
    workers: int
    your_address: str  # as the server sees it


class InitWeightTransfer(SessionMessage):
    nccl_id: str | None  # in hex


class StoreEntry(SessionMessage):
    """A get or a set on the store in which gloo's ranks publish their addresses.

    The value is in hex. In a request, None asks for the value. In a reply, None means that the key is not set yet.
    """

    key: str
    value: str | None = None


class Bucket(SessionMessage):
    pieces: tuple[TensorRows, ...] = Field(min_length=1)


class FinishWeightUpdate(SessionMessage):
    policy_version: int


class SubmitRequest(SessionMessage):
    rank: int
    policy_version: int
    requests: tuple[Request, ...]


class CollectRequest(SessionMessage):
    rank: int


class CollectResponse(Message):
    responses: tuple[Response, ...]


def comparable_config(source: ModelSource) -> dict[str, Any]:
    """Return the values of config.json that must be equal on the trainer and on the server."""
    values = json.loads(source.config.to_json_string(use_diff=False))
    values.pop("quantization_config", None)
    values[QUANTIZATION] = source.spec.quantization and ("blocks" if source.spec.quantization.in_blocks else "rows")
    if constants := read_constants(source, torch.device("cpu")):  # no weight update sends them
        values["the router biases' checksum"] = xxh3_64_hexdigest(torch.cat([*constants.values()]).numpy().data)
    return {key: value for key, value in values.items() if key not in IGNORED_CONFIG_KEYS}


@dataclass(frozen=True)
class ServerInfo:
    """What a running server provides."""

    model: str
    config: dict[str, Any]
    dtype: str
    device: str
    max_model_len: int
    lora_rank: int
    workers: int
    router_replay: bool = False

    def check(self, request: ConnectRequest) -> None:
        """Raise UserError if the server can't serve this trainer.

        Each message continues the sentence "The rollout server at ...".
        """
        if request.protocol != PROTOCOL:
            raise UserError("runs another version of hybrid-grpo. Install the same one on both sides.")
        if request.config.get(QUANTIZATION) != self.config.get(QUANTIZATION):
            raise UserError(
                f"and this trainer don't quantise {self.model} alike. Give both the same --model and --quant_method."
            )
        # A key that one side lacks comes from another version of transformers. Another family shows in model_type.
        differences = [
            f"{key} is {value!r} there and {request.config[key]!r} here"
            for key, value in self.config.items()
            if request.config.get(key, value) != value
        ]
        if differences:
            raise UserError(
                f"runs {self.model}, whose config.json is not this model's: {'; '.join(differences[:3])}. Give both "
                "the same --model."
            )
        if request.device != self.device:
            raise UserError(
                f"runs on {DEVICE_NAMES[self.device]}, and this trainer doesn't. Run both on GPUs, or neither."
            )
        if request.dtype != self.dtype:
            raise UserError(f"holds {self.dtype} weights. Start it with --torch_dtype {request.dtype}, as the trainer.")
        if request.max_model_len > self.max_model_len:
            raise UserError(
                f"takes sequences of up to {self.max_model_len} tokens, and this run needs {request.max_model_len}. "
                f"Start it with --vllm_max_model_len {request.max_model_len}, or lower --max_completion_length."
            )
        if request.router_replay != self.router_replay:
            raise UserError(f"has --router_replay {str(self.router_replay).lower()}. Give both sides the same value.")
        if request.adapter and request.adapter.rank > self.lora_rank:
            raise UserError(
                f"has room for adapters of rank {self.lora_rank} at most. Start it with --vllm_max_lora_rank "
                f"{request.adapter.rank}, or lower --lora_rank."
            )
