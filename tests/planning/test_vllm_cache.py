"""The planned cache of models with recurrent states or windows, against a running vLLM engine."""

from dataclasses import replace

import pytest
import torch

from benchmarks.rehearsal_cases import published_config
from hybrid_grpo.models.config import describe
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.planning.explain import kv_cache_tokens
from hybrid_grpo.planning.vllm_cache import paged_cache
from hybrid_grpo.rollout.base import Request
from tests.planning.published import cpus, gpus, planned
from tests.rollout.harness import OPTIONS, build, error_of, load, needs_vllm
from tests.support.ranks import run_ranks
from tests.support.tiny import write_tiny_model

MIB = 2**20
PROMPT, COMPLETION, GROUP = 41, 55, 4  # the harness's engines take 96 tokens


def spec_of(folder):
    return ModelSource.open(str(folder)).spec


def most_blocks_in_use(world, folder, cache):
    """Sample two groups, and return the most blocks that vLLM held, and the number that it has."""
    sampler = build(world, "vllm", folder, kv_cache_bytes=cache)
    load(world, sampler, folder)
    scheduler = sampler._engine.engine_core.engine_core.scheduler
    pool, options = scheduler.kv_cache_manager.block_pool, replace(OPTIONS, max_tokens=COMPLETION, stop_ids=())
    prompts = [tuple(range(first, first + PROMPT)) for first in range(2) for _ in range(GROUP)]
    sampler.submit([Request(number, prompt, number, options) for number, prompt in enumerate(prompts)])
    finished = blocks = 0
    while finished < 2 * GROUP:
        finished += len(sampler.step())
        blocks = max(blocks, pool.num_gpu_blocks - pool.get_num_free_blocks())
    return blocks, pool.num_gpu_blocks


def start_twice(world, folder, least):
    too_small = error_of(lambda: build(world, "vllm", folder, kv_cache_bytes=least - 1))
    return too_small, error_of(lambda: build(world, "vllm", folder, kv_cache_bytes=least))


@needs_vllm
def test_a_batch_with_recurrent_states_holds_the_planned_blocks(tmp_path):
    folder = write_tiny_model(tmp_path, "qwen3_5", linear_value_head_dim=32)
    cache = paged_cache(spec_of(folder), 1, torch.float32.itemsize, on_gpu=False)
    batch = cache.for_batch(2, 2 * GROUP, PROMPT, PROMPT + COMPLETION)
    ((used, total),) = run_ranks(1, most_blocks_in_use, folder, 2 * batch)
    assert total == 2 * batch // cache.block_bytes and 0.85 * total / 2 < used <= total / 2


@needs_vllm
def test_vllm_starts_with_the_least_cache_and_not_with_less(tmp_path):
    folder = write_tiny_model(tmp_path, "qwen3_5")
    least = paged_cache(spec_of(folder), 1, torch.float32.itemsize, on_gpu=False).to_start(PROMPT + COMPLETION)
    ((too_small, enough),) = run_ranks(1, start_twice, folder, least)
    assert "KV cache" in too_small and enough == "no error"


@pytest.mark.parametrize(("use_vllm", "copies"), [(True, 2), (False, 1)])
@pytest.mark.parametrize("cluster", [gpus(1, 900), cpus(1)], ids=["gpu", "cpu"])
def test_short_sequences_still_get_room_for_their_states(cluster, use_vllm, copies):
    spec = describe(published_config("Qwen3.5-27B"))
    flags = {"tuner_type": "lora", "torch_dtype": "bfloat16", "global_batch_size": 64, "max_completion_length": 16}
    load = planned(spec, cluster, prompt=16, use_vllm=use_vllm, **flags).work.sampler
    assert round(spec.state_bytes(1, 2) / MIB) == 147
    assert copies <= load.batch_cache(1) / (64 * 147 * MIB) < 1.35 * copies


def test_only_vllm_frees_the_keys_outside_a_window():
    spec = describe(published_config("Gemma-3-27B"))
    flags = {"tuner_type": "lora", "max_completion_length": 30720}
    vllm, plain = (planned(spec, gpus(1, 900), use_vllm=x, **flags) for x in (True, False))
    all_layers = spec.cache_bytes_per_token(1, 2)
    assert plain.estimate.kv_cache == all_layers * kv_cache_tokens(plain.work, plain.estimate)
    assert 10 / 62 < vllm.estimate.kv_cache / (all_layers * kv_cache_tokens(vllm.work, vllm.estimate)) < 0.2
