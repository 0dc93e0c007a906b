"""What every sampler promises, against plain transformers. Each case starts one engine."""

import random
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hybrid_grpo.models.blocks import EMBEDDING, HEAD
from hybrid_grpo.rollout.generate import complete
from tests.rollout.harness import (
    build,
    error_of,
    largest_error,
    load,
    needs_vllm,
    reference_logprobs,
    reference_model,
    requests,
)
from tests.support.ranks import run_ranks
from tests.support.tiny import STOP_IDS, write_tiny_model

TOLERANCE = 5e-5
TIED = {"tie_word_embeddings": True}
LLAMA3 = {
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 777.0,
        "factor": 4.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    }
}
YARN = {
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 777.0,
        "factor": 4.0,
        "original_max_position_embeddings": 128,
    }
}
BATCHES = {
    "plain": requests(copies=4),
    "other seeds": requests(copies=4, first_seed=2**62),
    "top_k": requests(top_k=3, temperature=1.3),
    "top_p": requests(top_p=0.5, temperature=1.0),
    "no stop ids": requests(copies=4, stop_ids=()),
    "greedy": [*requests(temperature=0, top_k=5), replace(requests(stop_ids=())[-1], id=6)],
    "mixed": [*requests(temperature=1.0)[:2], *requests(top_k=5, top_p=0.8)[2:4], *requests(max_tokens=1)[4:]],
}


@dataclass(frozen=True)
class Case:
    engine: str
    family: str
    tp_size: int = 1
    config: dict = field(default_factory=dict)


CASES = {
    "transformers-llama": Case("transformers", "llama", config=LLAMA3),
    "transformers-qwen2-tied": Case("transformers", "qwen2", config=TIED),
    "transformers-qwen3": Case("transformers", "qwen3", config=YARN),
    "vllm-llama-tp1-tied": Case("vllm", "llama", 1, LLAMA3 | TIED),
    "vllm-qwen2-tp1": Case("vllm", "qwen2", 1, YARN),
    "vllm-qwen3-tp1": Case("vllm", "qwen3", 1, YARN),
    "vllm-llama-tp2": Case("vllm", "llama", 2),
    "vllm-qwen2-tp2-tied-one-kv-head": Case("vllm", "qwen2", 2, TIED | {"num_key_value_heads": 1}),
    "vllm-qwen3-tp2-tied": Case("vllm", "qwen3", 2, TIED),
}


def process_state():
    generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return generators, torch.get_num_threads(), torch.get_float32_matmul_precision()


def exercise(world, case, old, new):
    torch.set_float32_matmul_precision("high")
    torch.set_num_threads(2)
    before = process_state()
    sampler = build(world, case.engine, old, case.tp_size)
    seen = {"state kept": process_state() == before, "names": set(sampler.weights.tensors)}
    torch.set_float32_matmul_precision("highest")
    torch.set_num_threads(1)

    for tensor in sampler.weights.tensors.values():
        tensor.data.fill_(torch.nan)
    seen["unwritten"] = error_of(complete, sampler, requests(max_tokens=1)[:1])
    load(world, sampler, old)
    seen["idle step"] = sampler.step()
    seen |= {name: complete(sampler, batch) for name, batch in BATCHES.items()}
    seen["alone"] = [complete(sampler, [request])[0] for request in BATCHES["plain"][::5]]

    waiting, finished = list(BATCHES["plain"]), []
    while len(finished) < len(BATCHES["plain"]):
        sampler.submit([waiting.pop(len(waiting) // 2)] if waiting else [])
        finished += sampler.step()
    seen["one by one"] = sorted(finished, key=lambda response: response.request_id)

    load(world, sampler, new, version=3)
    seen["updated"] = complete(sampler, BATCHES["plain"])
    sampler.submit(BATCHES["plain"])
    seen["busy"] = error_of(sampler.weights_changed, 4)
    seen["version"] = sampler.policy_version
    sampler.close()
    return seen


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(case, id=name, marks=needs_vllm if case.engine == "vllm" else ()) for name, case in CASES.items()
    ],
)
def run(request, tmp_path_factory):
    case = request.param
    old, new = (write_tiny_model(tmp_path_factory.mktemp("model"), case.family, seed, **case.config) for seed in (0, 1))
    tied = case.config.get("tie_word_embeddings", False)
    if tied:  # some tied checkpoints ship the head as well
        tensors = load_file(old / "model.safetensors")
        save_file(tensors | {HEAD: tensors[EMBEDDING].clone()}, old / "model.safetensors", {"format": "pt"})
    ranks = run_ranks(case.tp_size, exercise, case, old, new)
    return SimpleNamespace(ranks=ranks, seen=ranks[0], old=reference_model(old), new=reference_model(new), tied=tied)


def ids(responses):
    return [response.ids for response in responses]


def test_logprobs_are_tempered_and_over_the_whole_vocabulary(run):
    errors = {name: largest_error(run.old, batch, run.seen[name]) for name, batch in BATCHES.items()}
    assert all(error < TOLERANCE for error in errors.values()), errors


def test_top_k_and_top_p_bound_what_is_sampled(run):
    def likelier(name):
        """For every sampled token, the probabilities of the tokens above it, and 0 for the rest."""
        for request, response in zip(BATCHES[name], run.seen[name], strict=True):
            shares = reference_logprobs(run.old, request, response).exp()
            yield shares * (shares > shares[range(len(shares)), response.ids][:, None])

    assert torch.cat(list(likelier("top_k"))).count_nonzero(dim=1).max() == 2
    assert 0.3 < torch.cat(list(likelier("top_p"))).sum(dim=1).max() < 0.5


def test_temperature_0_takes_the_likeliest_token_and_leaves_the_rest_of_the_batch_alone(run):
    *greedy, sampled = (
        list(response.ids) == reference_logprobs(run.old, request, response).argmax(-1).tolist()
        for request, response in zip(BATCHES["greedy"], run.seen["greedy"], strict=True)
    )
    assert all(greedy)
    assert not sampled


def test_top_k_in_the_generation_config_is_ignored(run):
    assert len(set(ids(run.seen["plain"][-4:]))) == 4


def test_a_seed_decides_its_tokens_on_every_rank_whatever_shares_the_batch(run):
    assert all(seen[name] == run.seen[name] for seen in run.ranks for name in BATCHES)
    assert ids(run.seen["alone"]) == ids(run.seen["plain"][::5])
    assert all(one != other for one, other in zip(ids(run.seen["plain"]), ids(run.seen["other seeds"]), strict=True))


def test_requests_that_arrive_midway_are_served_alike(run):
    assert ids(run.seen["one by one"]) == ids(run.seen["plain"])
    assert largest_error(run.old, BATCHES["plain"], run.seen["one by one"]) < TOLERANCE


def test_each_stop_id_stops_and_is_kept(run):
    responses = run.seen["plain"] + run.seen["other seeds"]
    for response in responses:
        assert not set(response.ids[:-1]) & set(STOP_IDS)
        assert response.finish_reason == ("stop" if response.ids[-1] in STOP_IDS else "length")
        assert response.finish_reason == "stop" or len(response.ids) == 12
    assert len({response.ids[-1] for response in responses if response.finish_reason == "stop"}) > 1


def test_the_models_own_end_tokens_do_not_stop_a_request(run):
    responses = run.seen["no stop ids"]
    assert {(len(response.ids), response.finish_reason) for response in responses} == {(12, "length")}
    assert any(set(response.ids[:-1]) & set(STOP_IDS) for response in responses)


def test_nothing_cached_outlives_an_update(run):
    assert largest_error(run.new, BATCHES["plain"], run.seen["updated"]) < TOLERANCE


def test_an_update_with_requests_in_flight_is_refused(run):
    assert "12 requests in flight" in run.seen["busy"]
    assert run.seen["version"] == 3


def test_sampling_from_nan_weights_is_an_error(run):
    assert "not finite" in run.seen["unwritten"]


def test_an_idle_step_returns_nothing(run):
    assert run.seen["idle step"] == []


def test_a_tied_head_is_held_once(run):
    assert (HEAD in run.seen["names"]) != run.tied


def test_start_up_leaves_generators_threads_and_precision_alone(run):
    assert all(seen["state kept"] for seen in run.ranks)


def sample_in_bfloat16(world, engine, old, new):
    sampler = build(world, engine, old, dtype=torch.bfloat16, kv_cache_bytes=2**26)
    responses = []
    for folder in (old, new):
        load(world, sampler, folder)
        responses.append([complete(sampler, BATCHES[name]) for name in ("plain", "mixed", "greedy")])
    sampler.close()
    return responses


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["transformers", "vllm"])
def test_on_a_gpu_a_sampler_follows_an_update(engine, tmp_path):
    if engine == "vllm":
        pytest.importorskip("vllm")
    folders = [write_tiny_model(tmp_path / str(seed), "qwen3", seed, head_dim=64) for seed in (0, 1)]
    (rounds,) = run_ranks(1, sample_in_bfloat16, engine, *folders)
    for folder, (plain, mixed, greedy) in zip(folders, rounds, strict=True):
        # Rounding to bfloat16 costs about 0.1; stale weights or a missed temperature cost over 1.
        model, asked = reference_model(folder), BATCHES["plain"] + BATCHES["mixed"] + BATCHES["greedy"]
        assert largest_error(model, asked, plain + mixed + greedy) < 0.4
        for request, response in zip(BATCHES["greedy"][:-1], greedy[:-1], strict=True):
            best = reference_logprobs(model, request, response).max(-1).values
            assert (best - torch.tensor(response.logprobs)).max() < 0.4
