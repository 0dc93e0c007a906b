import subprocess
import sys

import pytest
import torch
from transformers import AttentionInterface

from hybrid_grpo.distributed.world import World
from hybrid_grpo.rollout import hf_decoder
from hybrid_grpo.rollout.generate import complete
from tests.rollout.harness import PROMPTS, build, largest_error, load, reference_model, requests
from tests.support.tiny import write_tiny_model

ALONE = World(0, 1, 1, torch.device("cpu"), None)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def test_each_prompt_is_prefilled_once_and_finished_rows_leave(folder):
    sampler = build(ALONE, "transformers", folder)
    load(ALONE, sampler, folder)
    fed = []
    sampler._decoder.register_forward_pre_hook(lambda _, args: fed.append(args[0].numel()))
    responses = complete(sampler, requests(copies=4))
    assert len({len(response.ids) for response in responses}) > 2
    assert sum(fed) == sum(map(len, PROMPTS)) + sum(len(response.ids) - 1 for response in responses)


def test_a_cache_that_grows_while_rows_join_and_leave_gives_transformers_logprobs(folder, monkeypatch):
    monkeypatch.setattr(hf_decoder, "CACHE_GROWTH", 2)
    sampler, asked, responses = build(ALONE, "transformers", folder), requests(copies=2), []
    load(ALONE, sampler, folder)
    for request in asked:
        sampler.submit([request])
        responses += sampler.step()
    while len(responses) < len(asked):
        responses += sampler.step()
    assert max(len(response.ids) for response in responses) > 3 * hf_decoder.CACHE_GROWTH
    responses.sort(key=lambda response: response.request_id)
    assert largest_error(reference_model(folder), asked, responses) < 1e-4


def test_attention_uses_the_models_own_scaling(folder):
    sampler, reference = build(ALONE, "transformers", folder), reference_model(folder)
    load(ALONE, sampler, folder)
    for layer in (*sampler._decoder.layers, *reference.model.layers):
        layer.self_attn.scaling *= 8
    responses = complete(sampler, requests())
    assert largest_error(reference, requests(), responses) < 1e-4
    assert largest_error(reference_model(folder), requests(), responses) > 1e-2


@pytest.mark.parametrize(
    "option", [{"softcap": 30.0}, {"s_aux": torch.zeros(4)}, {"dropout": 0.1}, {"is_causal": False}]
)
def test_attention_options_of_other_model_families_are_errors(folder, option):
    decoder = build(ALONE, "transformers", folder)._decoder
    attention, heads = AttentionInterface()[hf_decoder.ATTENTION], torch.zeros(1, 4, 1, 8)
    with pytest.raises(NotImplementedError, match=f"attention with {next(iter(option))}"):
        attention(decoder.layers[0].self_attn, heads, heads, heads, None, attend=None, **option)


def test_a_bfloat16_model_keeps_float32_rope_frequencies(folder):
    sampler = build(ALONE, "transformers", folder, dtype=torch.bfloat16)
    load(ALONE, sampler, folder)
    reference = reference_model(folder)
    torch.testing.assert_close(
        sampler._decoder.rotary_emb.inv_freq, reference.model.rotary_emb.inv_freq, rtol=0, atol=0
    )
    assert largest_error(reference, requests(), complete(sampler, requests())) < 0.4


def test_weights_that_were_never_written_are_an_error(folder):
    with pytest.raises(RuntimeError, match="never written"):
        complete(build(ALONE, "transformers", folder), requests(max_tokens=1))


def test_it_imports_on_a_host_without_vllm():
    modules = ", ".join(f"hybrid_grpo.rollout.{name}" for name in ("hf_engine", "generate", "vllm.setup"))
    subprocess.run([sys.executable, "-c", f"import sys; sys.modules['vllm'] = None; import {modules}"], check=True)
