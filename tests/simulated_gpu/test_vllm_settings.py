"""What vLLM's CUDA platform makes of our arguments. An upgrade that changes a default we rely on fails here."""

import os
from dataclasses import replace
from operator import attrgetter

import pytest
import torch

from tests.support.simulated_gpu.launch import on_simulated_gpus, run_on_ranks
from tests.support.tiny import write_tiny_model

pytestmark = pytest.mark.simulated_gpu

RELIED_ON = {
    "cache_config.block_size": 16,  # router replay, and how much of a prompt a group shares
    "cache_config.cache_dtype": "auto",  # the planner counts the cache in the model's dtype
    "cache_config.enable_prefix_caching": True,
    "cache_config.enable_extensible_kv_cache": False,
    "scheduler_config.async_scheduling": True,  # the sampler finishes the batch that this starts early
    "scheduler_config.enable_chunked_prefill": True,
    "scheduler_config.max_num_seqs": 256,  # these two bound the activations in a plan
    "scheduler_config.max_num_batched_tokens": 8192,
    "scheduler_config.policy": "fcfs",  # the ranks of a TP group must schedule alike
    "compilation_config.mode.name": "VLLM_COMPILE",
    "compilation_config.cudagraph_mode.name": "FULL_AND_PIECEWISE",  # these three size the graphs in a plan
    "compilation_config.max_cudagraph_capture_size": 512,
    "compilation_config.cudagraph_specialize_lora": True,
    "model_config.logprobs_mode": "raw_logprobs",
    "model_config.head_dtype": torch.float32,
    "model_config.enable_cumem_allocator": True,  # or sleep would release nothing
    "parallel_config.disable_custom_all_reduce": False,
    "parallel_config.enable_batch_sharded_sampling": False,  # each rank of a TP group needs every sampled token
    "parallel_config.enable_expert_parallel": False,  # the layouts split each expert over TP
    "lora_config.fully_sharded_loras": False,  # the layouts split one factor, not both
    "lora_config.lora_dtype": torch.bfloat16,
    "speculative_config": None,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), "qwen3", num_hidden_layers=1, head_dim=64)


def resolve(model, has_toolkit=False, capability=(9, 0), sequences=None):
    """Return vLLM's configuration for LoRA at TP 2, without starting an engine."""
    from hybrid_grpo.config.engines import SamplerSettings
    from hybrid_grpo.distributed.world import World
    from hybrid_grpo.models.lora import Lora
    from hybrid_grpo.models.source import ModelSource
    from hybrid_grpo.rollout.vllm import args as vllm_engine

    # isort: split
    from vllm.platforms import current_platform
    from vllm.platforms.interface import DeviceCapability
    from vllm.utils import flashinfer

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="2", VLLM_HAS_FLASHINFER_CUBIN=str(int(has_toolkit)))
    flashinfer.has_flashinfer_cubin.cache_clear()
    flashinfer.has_flashinfer.cache_clear()
    assert flashinfer.has_flashinfer() == has_toolkit
    type(current_platform).get_device_capability = classmethod(lambda *_, **__: DeviceCapability(*capability))
    vllm_engine.LLMEngine.from_engine_args = lambda arguments, usage: arguments.create_engine_config(usage)
    source, world = ModelSource.open(str(model)), World(0, 2, 2, torch.device("cuda", 0), None)
    settings, lora = (
        SamplerSettings(vllm_tensor_parallel_size=2, vllm_max_num_seqs=sequences),
        Lora.on(source.spec, 8, 32.0),
    )
    return vllm_engine.start_engine(
        source, torch.bfloat16, world, settings, 512, 2**30, shared=None, lora=lora, sleeps=True
    )


def values_of(names, *args):
    config = resolve(*args)
    return {name: attrgetter(name)(config) for name in names}


def test_the_settings_that_we_rely_on(model):
    assert on_simulated_gpus(values_of, list(RELIED_ON), model) == RELIED_ON


def largest_graph_and_step(model, counts):
    configs = [resolve(model, sequences=count) for count in counts]
    return [
        (
            max(each.compilation_config.decode_cudagraph_capture_request_sizes),
            each.scheduler_config.max_num_batched_tokens,
        )
        for each in configs
    ]


def test_every_decode_batch_has_a_cuda_graph_and_no_larger_one_does(model):
    assert on_simulated_gpus(largest_graph_and_step, model, [12, 1000]) == [(12, 12 * 512), (1000, 8192)]


def adapters_of_each_graph(world, model):
    from hybrid_grpo.models.lora import Lora
    from hybrid_grpo.models.source import ModelSource
    from tests.rollout.harness import build

    sampler = build(
        world, "vllm", model, dtype=torch.bfloat16, lora=Lora.on(ModelSource.open(str(model)).spec, 8, 32.0)
    )
    (graphs,) = sampler._engine.collective_rpc(lambda worker: list(worker.model_runner.cudagraph_manager.graphs))
    sampler.close()
    return [graph.num_active_loras for graph in graphs]


def test_a_colocated_engine_with_lora_captures_no_graph_without_the_adapter(model):
    (adapters,) = run_on_ranks(1, adapters_of_each_graph, model)
    assert adapters and all(adapters)


def test_flashinfer_compiles_nothing_on_a_host_that_has_a_toolkit(model):
    names = ["compilation_config.pass_config.fuse_allreduce_rms", "kernel_config.enable_flashinfer_autotune"]
    assert on_simulated_gpus(values_of, names, model, True) == dict.fromkeys(names, False)


def attention_backend(*args):
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.selector import get_attn_backend

    with set_current_vllm_config(resolve(*args)):
        return get_attn_backend(64, torch.bfloat16, "auto").get_name()


@pytest.mark.parametrize("capability", [(8, 0), (9, 0), (10, 0), (12, 0)], ids=str)
def test_attention_needs_no_nvcc_on_any_gpu(model, capability):
    assert on_simulated_gpus(attention_backend, model, False, capability) == "FLASH_ATTN"


def sample_one_group(world, model):
    from hybrid_grpo.distributed import progress
    from hybrid_grpo.rollout.generate import complete
    from tests.rollout.harness import OPTIONS, Request, build, count_scheduled_tokens, load

    # isort: split
    from vllm.distributed import get_tp_group

    places = []
    with progress.following(places.append):
        sampler = build(world, "vllm", model, tp_size=2, dtype=torch.bfloat16)
    load(world, sampler, model)
    counts = count_scheduled_tokens(sampler)
    complete(sampler, [Request(i, tuple(range(100, 141)), i, replace(OPTIONS, max_tokens=1)) for i in range(8)])
    has_flashinfer = get_tp_group().device_communicator.fi_ar_comm is not None
    sampler.close()
    return {"tokens": sum(counts), "has_flashinfer": has_flashinfer, "places": places}


@pytest.fixture(scope="module")
def started(model):
    return run_on_ranks(2, sample_one_group, model)[0]


def test_qwen3_at_tp_2_does_not_use_flashinfers_all_reduce(started):
    assert not started["has_flashinfer"]


def test_eight_samples_of_a_41_token_prompt_share_32_of_its_tokens(started):
    assert started["tokens"] == 32 + 8 * 9


def test_the_watchdog_hears_of_each_stage_of_vllms_start(started):
    stages = [place for place in started["places"] if "vLLM" in place]
    assert ["load" in stages[0], "compil" in stages[1], "CUDA graphs" in stages[2]] == [True] * 3
