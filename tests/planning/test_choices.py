from dataclasses import replace

import pytest

from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.architecture import Architecture, Dimensions
from hybrid_grpo.models.decoder import decoder_tensors
from hybrid_grpo.planning.choices import choose, prompt_limit
from hybrid_grpo.planning.kv_cache import GIB, kv_cache_bytes
from hybrid_grpo.runtime.errors import UserError

QWEN_7B = Dimensions(28, 3584, 18944, heads=28, kv_heads=4, head_dim=128, vocab=152064, tied=False)


def settings(**flags):
    return Settings.from_flat({"model": "org/name", "dataset": ["d"], "reward_funcs": ["format"], **flags})


def test_what_is_left_out_follows_the_device():
    names = ("torch_dtype", "use_vllm", "vllm_tensor_parallel_size", "output_dir")
    cpu, gpu = (choose(settings(tensor_model_parallel_size=2), QWEN_7B, 4, on).settings.flat() for on in (False, True))
    assert [cpu[name] for name in names] == ["float32", False, 1, "output/name"]
    assert [gpu[name] for name in names] == ["bfloat16", True, 2, "output/name"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tensor_model_parallel_size": 8}, "--tensor_model_parallel_size 8 can't split .* Use one of: 1, 2, 4.$"),
        ({"vllm_tensor_parallel_size": 7}, "--vllm_tensor_parallel_size 7 can't split .* Use one of: 1, 2, 4.$"),
        ({"vllm_tensor_parallel_size": 4}, "doesn't divide the 6 processes.* one of: 1, 2.$"),
        ({"pipeline_model_parallel_size": 29}, "Use at most 28"),
        ({"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}, "Set NPROC_PER_NODE=4"),
        ({"temperature": 2.5}, "vLLM takes at most 2.0"),
        ({"loss_type": "gpro"}, "Did you mean grpo"),
    ],
)
def test_an_impossible_choice_is_refused_with_those_that_work(flags, message):
    with pytest.raises(UserError, match=message):
        choose(settings(use_vllm=True, **flags), QWEN_7B, 6, on_gpu=False)


def test_vllm_needs_a_size_that_divides_its_padded_vocabulary():
    dims = replace(QWEN_7B, heads=9, kv_heads=3, intermediate=1536, vocab=32000)
    with pytest.raises(UserError, match=r"--vllm_tensor_parallel_size 3 can't split .* Use one of: 1\.$"):
        choose(settings(use_vllm=True, tensor_model_parallel_size=3), dims, 3, on_gpu=False)


def test_a_flag_with_no_effect_gets_a_notice():
    notices = choose(settings(sequence_parallel=True, vllm_enforce_eager=True), QWEN_7B, 1, on_gpu=False).notices
    assert [notice.split()[0] for notice in notices] == ["--sequence_parallel", "--vllm_enforce_eager"]


def test_a_prompt_must_leave_room_for_its_completion():
    assert prompt_limit(settings(max_completion_length=100), 1000) == 900
    assert prompt_limit(settings(max_completion_length=100, max_length=50), 1000) == 50
    assert prompt_limit(settings(max_completion_length=100, use_vllm=True, vllm_max_model_len=300), 1000) == 200
    with pytest.raises(UserError, match="leaves no room for a prompt"):
        prompt_limit(settings(max_completion_length=1000), 1000)


def test_the_kv_cache_holds_the_batch_as_far_as_memory_allows():
    architecture = Architecture(QWEN_7B, tuple(decoder_tensors(QWEN_7B, qkv_bias=True)))

    def size(sequences, free):
        options = {"tp_size": 1, "itemsize": 2, "max_tokens": 1000}
        return kv_cache_bytes(architecture, sequences=sequences, free_bytes=free, **options)

    per_token, weights = 56 * 1024, 2 * 7_615_616_512
    assert size(8, 60 * GIB) == (8 * 1024 + 128) * per_token
    assert size(8000, weights + 10 * GIB) == 5 * GIB
    with pytest.raises(UserError, match=r"too little for vLLM's weights \(14.2 GiB\)"):
        size(8, 14 * GIB)
