"""vLLM with a model that has linear attention, whose cache blocks hold hundreds of tokens."""

from dataclasses import replace

import pytest

from hybrid_grpo.errors import UserError
from hybrid_grpo.models.config import describe
from hybrid_grpo.planning.defaults import fill_defaults
from hybrid_grpo.rollout.generate import complete
from tests.planning.published import gpus, settings
from tests.rollout.harness import (
    OPTIONS,
    PROMPTS,
    Request,
    build,
    count_scheduled_tokens,
    largest_error,
    load,
    needs_vllm,
    reference_model,
)
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_config, write_tiny_model

pytestmark = needs_vllm
GROUP = [Request(index, PROMPTS[2], index, replace(OPTIONS, max_tokens=2, stop_ids=())) for index in range(8)]


def sample_a_group(world, model):
    sampler = build(world, "vllm", model)
    load(world, sampler, model)
    counts = count_scheduled_tokens(sampler)
    responses = complete(sampler, GROUP)
    config = sampler._engine.vllm_config
    cache = config.cache_config
    return cache.block_size, cache.num_gpu_blocks, config.scheduler_config.max_num_seqs, counts, responses


def test_a_group_shares_a_prompt_that_is_shorter_than_a_block(tmp_path):
    model = write_tiny_model(tmp_path, "qwen3_5", linear_key_head_dim=64, linear_value_head_dim=32)
    ((block, blocks, max_num_seqs, counts, responses),) = run_ranks(1, sample_a_group, model)
    assert block > len(PROMPTS[2]) == 41
    assert len(GROUP) <= max_num_seqs <= blocks < 256  # or a GPU could capture no CUDA graphs
    assert largest_error(reference_model(model), GROUP, responses) < 1e-4
    assert sum(counts) == 32 + 8 * (9 + 1), counts


def test_float32_is_refused_for_vllm_on_a_gpu():
    spec = describe(tiny_config("qwen3_5"))
    with pytest.raises(UserError, match="linear attention doesn't take float32"):
        fill_defaults(settings(torch_dtype="float32"), spec, gpus(1))
    assert fill_defaults(settings(torch_dtype="float32", use_vllm=False), spec, gpus(1)).model.torch_dtype == "float32"
