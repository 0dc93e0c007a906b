"""What a server gives a trainer, and whom it refuses."""

import threading

import pytest
import torch

from hybrid_grpo.errors import UserError
from hybrid_grpo.rollout.server.protocol import Adapter
from tests.rollout.server.client import buckets_of, connect, hello_for, holding, requests
from tests.support.command import hybrid_grpo, train_words
from tests.support.replay import chosen, distributions, load
from tests.support.tiny import write_tiny_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), seed=2)


@torch.no_grad()
def test_log_probabilities_are_tempered_over_the_whole_vocabulary_and_seeds_and_stop_ids_hold(servers, model):
    stop_ids = tuple(range(0, 256, 8))
    asked, reference = requests(12, 8, top_k=5, stop_ids=stop_ids), load(model)
    with holding(servers(2)) as client:
        client.sender.push(buckets_of(model), 0)
        responses, again = client.sample(asked), client.sample(asked[::-1])
    assert [response.ids for response in again] == [response.ids for response in responses]
    assert {response.finish_reason for response in responses} == {"stop", "length"}
    for request, response in zip(asked, responses, strict=True):
        expected = distributions(reference, list(request.prompt_ids), list(response.ids), 0.7)
        assert response.logprobs == pytest.approx(chosen(expected, list(response.ids)).tolist(), abs=1e-4)
        assert [token in stop_ids for token in response.ids[:-1]] == [False] * (len(response.ids) - 1)
        assert (response.ids[-1] in stop_ids) == (response.finish_reason == "stop")


def test_thousands_of_requests_wait_in_the_server_and_take_no_thread(servers, model):
    with holding(servers(1)) as client:
        client.sender.push(buckets_of(model), 0)
        threads, asked = threading.active_count(), requests(2000, 1)
        client.sampler.submit(asked)
        assert (client.sampler.in_flight, threading.active_count() <= threads) == (2000, True)
        answered = []
        while client.sampler.in_flight:
            answered += [response.request_id for response in client.sampler.step()]
    assert sorted(answered) == list(range(2000))


def test_nothing_is_sampled_before_the_weights_have_come_or_from_a_part_of_them(servers, model):
    server, buckets = servers(2), buckets_of(model)
    with holding(server) as client:
        with pytest.raises(UserError, match="does not hold all the weights"):
            client.sample(requests(1, 1))
        client.sender.push(buckets, 0)
        assert server.completes() == 200
        with pytest.raises(UserError, match="did not get the whole update"):
            client.sender.push(buckets[:-1], 0)
        with pytest.raises(UserError, match="does not hold all the weights"):
            client.sample(requests(1, 1))
        assert server.ask("/resume").status_code == 404
    assert server.completes() == 503


def test_a_second_trainer_is_refused_and_the_first_carries_on(servers, model):
    server = servers(1)
    with holding(server) as first:
        first.sender.push(buckets_of(model), 0)
        with pytest.raises(UserError, match=r"is in use by a trainer at 127\.0\.0\.1"), holding(server):
            pass
        assert len(first.sample(requests(2, 2))) == 2


@pytest.mark.parametrize(
    ("changes", "phrase"),
    [
        ({"max_model_len": 513}, "up to 512 tokens.*--vllm_max_model_len 513"),
        ({"dtype": "bfloat16"}, "--torch_dtype bfloat16"),
        ({"device": "cuda"}, "runs on the CPU"),
        ({"protocol": 0}, "another version"),
        ({"adapter": Adapter(rank=129, alpha=1, targets=("q_proj",))}, "--vllm_max_lora_rank 129"),
    ],
)
def test_a_trainer_that_needs_something_else_is_refused(servers, model, changes, phrase):
    with connect(servers(1)) as connection, pytest.raises(UserError, match=phrase):
        connection.post("hello", hello_for(model, **changes))


def test_a_model_of_the_same_shape_and_another_config_is_refused(servers, tmp_path):
    other = write_tiny_model(tmp_path / "other", rms_norm_eps=1e-5)
    outcome = hybrid_grpo(train_words(other, tmp_path, **servers(1).flags), NPROC_PER_NODE="2")
    assert outcome.status == 2
    assert outcome.output.count("rms_norm_eps is 0.001 there and 1e-05 here") == 1, outcome.output


def test_a_web_page_cant_use_a_server_that_has_no_key(servers):
    assert servers(1).ask("/v1/models", method="GET").status_code == 200
    assert servers(1).ask("/v1/models", method="GET", Origin="null").status_code == 403
