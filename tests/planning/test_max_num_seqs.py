"""How many sequences vLLM may run at once."""

import pytest

from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.errors import UserError
from hybrid_grpo.planning.hardware import usable_bytes
from hybrid_grpo.planning.planner import plan_sampler
from hybrid_grpo.planning.resolve import resolve_flags
from hybrid_grpo.planning.rollout_memory import SamplerLoad
from tests.planning.published import QWEN_7B, QWEN_72B, gpus, planned, settings

SHORT = {"prompt": 128, "max_completion_length": 256, "tuner_type": "lora", "vllm_tensor_parallel_size": 1}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"global_batch_size": 64}, 32),
        ({"global_batch_size": 64, "vllm_tensor_parallel_size": 2}, 64),
        ({"global_batch_size": 64, "generation_batch_size": 256}, 128),
        ({"global_batch_size": 64, "partial_rollouts": True}, 64),
        ({"global_batch_size": 1200}, 600),
        ({"global_batch_size": 8192}, 1024),
        ({"global_batch_size": 8192, "vllm_kv_cache_gb": 12}, 768),
        ({"global_batch_size": 8192, "vllm_kv_cache_gb": 1}, 256),
        ({"global_batch_size": 8192, "vllm_max_num_seqs": 48}, 48),
        ({"global_batch_size": 64, "vllm_mode": "server"}, None),
    ],
    ids=str,
)
def test_it_is_a_replicas_share_of_the_batch_as_far_as_the_cache_holds_it(flags, expected):
    plan = planned(QWEN_7B, gpus(2), **SHORT | flags)
    assert plan.settings.sampler.vllm_max_num_seqs == expected
    assert plan.estimate.peak <= usable_bytes(gpus(2))
    again = planned(QWEN_7B, gpus(2), prompt=128, **plan.settings.flat())
    assert again.estimate == plan.estimate


def test_a_large_batch_keeps_the_layout_that_256_sequences_get():
    flags = {"tuner_type": "lora", "global_batch_size": 2048}
    assert planned(QWEN_72B, gpus(4), **flags).flags == planned(QWEN_72B, gpus(4), **flags, vllm_max_num_seqs=256).flags


def test_it_falls_before_a_job_is_refused():
    flags = SHORT | {"global_batch_size": 256}
    assert planned(QWEN_7B, gpus(1, 19), **flags).flags["vllm_max_num_seqs"] == 16
    with pytest.raises(UserError, match="leave out --vllm_max_num_seqs"):
        planned(QWEN_7B, gpus(1, 24), **flags, vllm_max_num_seqs=4096)


def test_evaluation_is_not_held_to_a_small_training_batch():
    resolved = resolve_flags(settings(global_batch_size=16, eval_steps=5), QWEN_7B, 32768, gpus(2))
    assert planned(QWEN_7B, gpus(2), **resolved.flat()).flags["vllm_max_num_seqs"] == 256


@pytest.mark.parametrize(("rows", "tokens", "expected"), [(30, 256, 30), (4096, 256, 1024), (4096, 8192, 256)])
def test_the_eval_command_sizes_it_from_its_rows(rows, tokens, expected):
    load = SamplerLoad(SamplerSettings(use_vllm=True), QWEN_7B, gpus(1), 2, 128, tokens, rows, 1)
    assert plan_sampler(load, QWEN_7B).vllm_max_num_seqs == expected
