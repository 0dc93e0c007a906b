"""A bfloat16 model whose logits are always 512 + [2, 1, 0, -1], which only a float32 head can tell apart."""

from collections import Counter

import pytest
import torch
import transformers

from hybrid_grpo.rollout.base import Request, SamplingOptions
from hybrid_grpo.rollout.generate import complete
from tests.rollout.harness import build, load, needs_vllm
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_config

LOGITS = [2.0, 1.0, 0.0, -1.0]
LOGPROBS = [-0.1451, -2.1451, -4.1451, -6.1451]  # at temperature 0.5
SETTINGS = {
    "one token": SamplingOptions(1, 0.5, 1.0, 0, ()),
    "whole": SamplingOptions(25, 2.0, 1.0, 0, ()),
    "top_k": SamplingOptions(10, 0.5, 1.0, 2, ()),
    "top_p": SamplingOptions(10, 0.5, 0.8, 0, ()),  # token 0 has 0.86 at this temperature, and 0.64 at 1
    "top_k then top_p": SamplingOptions(10, 2.0, 0.6, 2, ()),  # token 0 has 0.62 of the two, and 0.46 of all
}


def sample(world, engine, folder):
    torch.cpu._is_amx_tile_supported = lambda: True  # on such a processor vLLM would repack bfloat16 weights
    sampler = build(world, engine, folder, world.size, torch.bfloat16)
    load(world, sampler, folder)
    return {
        name: complete(sampler, [Request(seed, (1, 2), seed, options) for seed in range(40)])
        for name, options in SETTINGS.items()
    }


# With two ranks, the second one's part of the vocabulary is all padding.
@pytest.fixture(scope="module", params=[("transformers", 1), pytest.param(("vllm", 2), marks=needs_vllm)], ids=str)
def drawn(request, tmp_path_factory):
    config = tiny_config("llama", vocab_size=4, eos_token_id=3, pad_token_id=3, num_hidden_layers=1, rms_norm_eps=1e-12)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_("norm" in name or "embed" in name)
    model.lm_head.weight[:, :2] = torch.tensor([[512, logit] for logit in LOGITS])
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    engine, ranks = request.param
    responses = run_ranks(ranks, sample, engine, folder)[0]
    return {
        name: [pair for response in batch for pair in zip(response.ids, response.logprobs, strict=True)]
        for name, batch in responses.items()
    }


@pytest.mark.parametrize("name", ["one token", "top_k", "top_p"])
def test_logprobs_are_the_known_ones(drawn, name):
    assert [logprob for _, logprob in drawn[name]] == pytest.approx([LOGPROBS[t] for t, _ in drawn[name]], abs=2e-4)


def test_tokens_come_as_often_as_their_probabilities_say(drawn):
    counts = Counter(token for token, _ in drawn["whole"])
    expected = 1000 * (torch.tensor(LOGITS) / 2).softmax(0)
    assert set(counts) == {0, 1, 2, 3}
    # The 99.9th percentile of chi-square with 3 degrees of freedom.
    assert sum((counts[token] - mean) ** 2 / mean for token, mean in enumerate(expected)) < 16.3


@pytest.mark.parametrize(("name", "tokens"), [("top_k", {0, 1}), ("top_p", {0}), ("top_k then top_p", {0})])
def test_truncation_follows_the_temperature(drawn, name, tokens):
    assert {token for token, _ in drawn[name]} == tokens
