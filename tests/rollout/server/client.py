"""The trainer's side of a server with no trainer behind it: a transformers model's weights, from this process."""

from contextlib import closing, contextmanager
from dataclasses import dataclass

from hybrid_grpo.distributed.world import World
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes, unsharded_layout
from hybrid_grpo.rollout.base import Request, SamplingOptions
from hybrid_grpo.rollout.server.client import Address, Connection, Heartbeat, ServerSampler, open_session
from hybrid_grpo.rollout.server.protocol import PROTOCOL, ConnectRequest, comparable_config
from hybrid_grpo.rollout.server.weight_sender import WeightSender, weight_buckets
from tests.support.replay import load


def hello_for(model, **changes):
    config = comparable_config(ModelSource.open(str(model)))
    values = {"protocol": PROTOCOL, "dtype": "float32", "device": "cpu", "max_model_len": 64, "adapter": None}
    values["step_timeout"] = 40
    return ConnectRequest(config=config, **values | changes)


def buckets_of(model):
    shapes = checkpoint_shapes(ModelSource.open(str(model)).spec)
    state = load(model).state_dict()
    weights = Weights(unsharded_layout(shapes, {0: shapes}), 0, {name: state[name] for name in shapes})
    return weight_buckets(weights, weights.dtype, World.alone(), 2**19)


def requests(count, max_tokens, temperature=0.7, top_k=0, stop_ids=()):
    options = SamplingOptions(max_tokens, temperature, 1.0, top_k, stop_ids)
    return [Request(number, (5, 6, number % 7), 2**62 + number, options) for number in range(count)]


@dataclass
class Client:
    sender: WeightSender
    sampler: ServerSampler

    def sample(self, requests):
        self.sampler.submit(requests)
        responses = []
        while len(responses) < len(requests):
            responses += self.sampler.step()
        return sorted(responses, key=lambda response: response.request_id)


def connect(server, key=None):
    return closing(Connection(Address("127.0.0.1", server.port, key)))


@contextmanager
def holding(server, key=None, **changes):
    with connect(server, key) as connection:
        welcome = open_session(connection, hello_for(server.model, **changes), 100, lambda: False)
        heartbeat = Heartbeat(connection, welcome.session)
        try:
            with closing(WeightSender(connection, welcome, World.alone())) as sender:
                yield Client(sender, ServerSampler(connection, welcome.session, World.alone()))
        finally:
            heartbeat.end()
