"""vLLM compiles anew for each max_model_len, so the planner gives it a round one."""

import pytest

from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.planning.hardware import GIB
from hybrid_grpo.planning.planner import plan_sampler
from hybrid_grpo.planning.rollout_memory import SamplerLoad
from tests.planning.published import QWEN_7B, cpus, gpus, planned

TOKEN_BYTES = 2 * 28 * 4 * 128 * 2


def length(prompt, cluster=None, **flags):
    flags = {"tuner_type": "lora", "use_vllm": True, "max_completion_length": 512} | flags
    return planned(QWEN_7B, cluster or gpus(1), prompt, **flags).settings.sampler.vllm_max_model_len


def test_datasets_of_similar_lengths_get_the_same_length():
    assert [length(prompt) for prompt in (1, 300, 512, 513, 1500, 3000)] == [1024] * 3 + [2048] * 2 + [4096]


def test_it_stays_within_the_models_positions():
    assert length(2000, positions=3000) == 3000


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"vllm_max_model_len": 700}, 700),
        ({"vllm_mode": "server"}, 612),  # the server must take this much, and no more is asked of it
        ({"vllm_enforce_eager": True}, 612),
        ({"cluster": cpus(1)}, 612),
        ({"vllm_kv_cache_gb": (640 + 128) * TOKEN_BYTES / GIB}, 612),  # the least that was ever accepted
    ],
    ids=["given", "server", "eager", "cpu", "small-cache"],
)
def test_it_is_not_rounded_where_that_gains_nothing_or_would_stop_the_run(options, expected):
    assert length(100, **options) == expected


def test_a_sampler_alone_gets_a_round_length_and_a_cache_that_holds_it():
    load = SamplerLoad(SamplerSettings(use_vllm=True), QWEN_7B, gpus(1), 2, 10, 10, 1, 1)
    settings = plan_sampler(load, QWEN_7B, positions=32768)
    assert settings.vllm_max_model_len == 1024 < settings.kv_cache_bytes / TOKEN_BYTES
