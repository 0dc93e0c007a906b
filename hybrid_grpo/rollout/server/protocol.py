"""All that a trainer and its server say to each other. It is JSON, and weights are raw values."""

import json
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.rollout.sampler import Request, Response

PROTOCOL = 1
PREFIX = "/trainer"
PATIENCE_SECONDS = 30.0  # for any one answer or bucket; after that the other side counts as lost
HEARTBEAT_SECONDS = 1.0
LEASE_SECONDS = 10.0  # a trainer that has been silent for this long loses the server to the next one that asks

# Keys of config.json that don't bear on the logits. A checkpoint's may differ from its base model's.
INCIDENTAL = (
    *("_name_or_path", "architectures", "transformers_version", "dtype", "use_cache", "initializer_range"),
    *("bos_token_id", "eos_token_id", "pad_token_id"),
)

type Piece = tuple[str, int, int]  # a checkpoint tensor's name, a first row, and a number of rows


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class Adapter(Message):
    rank: int = Field(ge=1)
    alpha: float = Field(gt=0)
    targets: tuple[str, ...] = Field(min_length=1)


class Hello(Message):
    """What a trainer needs of a server."""

    protocol: int
    config: dict[str, Any]
    dtype: str
    device: str
    max_model_len: int
    step_timeout: float
    adapter: Adapter | None
    router_replay: bool = False


class Ticket(Message):
    session: str


class Welcome(Ticket):
    workers: int
    your_address: str  # as the server sees it


class Join(Ticket):
    nccl_id: str | None  # in hex


class Entry(Ticket):
    """Of the store in which gloo's ranks leave their addresses. The value is in hex; None asks for it, or lacks it."""

    key: str
    value: str | None = None


class Bucket(Ticket):
    pieces: tuple[Piece, ...] = Field(min_length=1)


class Finish(Ticket):
    policy_version: int


class Submission(Ticket):
    rank: int
    policy_version: int
    requests: tuple[Request, ...]


class Collection(Ticket):
    rank: int


class Finished(Message):
    responses: tuple[Response, ...]


def comparable_config(source: ModelSource) -> dict[str, Any]:
    values = json.loads(source.config.to_json_string(use_diff=False))
    return {key: value for key, value in values.items() if key not in INCIDENTAL}
