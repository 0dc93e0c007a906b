import re

import pytest

from hybrid_grpo.config.engines import SamplerSettings
from hybrid_grpo.errors import UserError
from hybrid_grpo.planning.hardware import GIB
from hybrid_grpo.planning.planner import plan_sampler
from hybrid_grpo.planning.rollout_memory import SamplerLoad
from tests.planning.published import (
    LLAMA_70B,
    QWEN_7B,
    QWEN_7B_PARAMETERS,
    QWEN_72B,
    QWEN_72B_PARAMETERS,
    cpus,
    gpus,
    planned,
    write_config,
)

TOKEN_BYTES_70B_TP4 = 2 * 80 * 2 * 128 * 2  # key and value, layers, KV heads on a rank, head width, bfloat16
WHOLE = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
LARGE_BATCH = {"global_batch_size": 2048, "max_completion_length": 512}


def layout(plan):
    way = plan.estimate.arrangement
    return way.tp, way.pp, way.sampler_tp


@pytest.mark.parametrize("model", [QWEN_72B, LLAMA_70B], ids=["qwen", "llama"])
@pytest.mark.parametrize("flags", [{}, {"global_batch_size": 256}, {"deepspeed": "zero3"}])
def test_70b_lora_fits_four_gpus_with_one_copy_of_the_weights(model, flags):
    plan = planned(model, gpus(4), tuner_type="lora", **flags)
    assert layout(plan) == (4, 1, 4)
    assert not plan.flags["offload_model"] and not plan.flags["offload_optimizer"]
    assert 32 * GIB < plan.estimate.weights < 35 * GIB
    assert plan.flags["vllm_kv_cache_gb"] * GIB / TOKEN_BYTES_70B_TP4 >= 350_000
    assert plan.estimate.peak <= 76 * GIB


def test_72b_full_fits_eight_gpus_with_the_optimizer_on_the_host():
    plan = planned(QWEN_72B, gpus(8))
    assert layout(plan) == (8, 1, 8) and plan.flags["offload_optimizer"]
    assert 16 * QWEN_72B_PARAMETERS < plan.estimate.host < 20 * QWEN_72B_PARAMETERS


def test_72b_full_on_four_gpus_is_refused_with_what_would_fit():
    with pytest.raises(UserError, match=r"(?s)doesn't fit on 4 x 80 GiB.*--gpus 8.*--tuner_type lora.*--check_memory"):
        planned(QWEN_72B, gpus(4))


def test_too_little_host_ram_is_refused():
    with pytest.raises(UserError, match=r"needs 1,\d\d\d.\d GiB of host RAM per node, and there are 512.0"):
        planned(QWEN_72B, gpus(8, host_gib=512), tensor_model_parallel_size=8, vllm_tensor_parallel_size=8)


def test_a_plan_that_needs_too_much_host_ram_is_refused_with_the_flags_of_one_that_needs_less():
    assert planned(QWEN_7B, gpus(2), vllm_tensor_parallel_size=1).estimate.host > 16 * GIB
    with pytest.raises(UserError, match="of host RAM per node") as refusal:
        planned(QWEN_7B, gpus(2, host_gib=16), vllm_tensor_parallel_size=1)
    offer = dict(re.findall(r"--(\w+) (\w+)", str(refusal.value).splitlines()[1]))
    assert planned(QWEN_7B, gpus(2, host_gib=16), vllm_tensor_parallel_size=1, **offer).fits


@pytest.mark.parametrize(
    ("model", "cluster", "flags", "expected"),
    [
        (QWEN_7B, gpus(8), {"tuner_type": "lora"}, (4, 1, 4)),  # one group, whose decoding reads the weights
        (QWEN_7B, gpus(8), {"tuner_type": "lora", **LARGE_BATCH}, (1, 1, 1)),
        (QWEN_7B, gpus(8, 20), {"tuner_type": "lora", **LARGE_BATCH}, (4, 1, 4)),
        (QWEN_7B, gpus(8), {"deepspeed": "zero2", **LARGE_BATCH}, (1, 1, 1)),
        (QWEN_7B, gpus(8), {"tuner_type": "lora", "vllm_tensor_parallel_size": 4}, (4, 1, 4)),
        (QWEN_7B, gpus(8), {"tuner_type": "lora", "tensor_model_parallel_size": 2, **LARGE_BATCH}, (2, 1, 2)),
        (QWEN_72B, gpus(8, per_node=4), {"tuner_type": "lora"}, (4, 1, 4)),
    ],
)
def test_the_model_is_split_no_further_than_pays_and_its_weights_are_shared(model, cluster, flags, expected):
    assert layout(planned(model, cluster, **flags)) == expected


def test_across_nodes_a_pipeline_beats_an_optimizer_on_the_host():
    plan = planned(QWEN_72B, gpus(32), max_completion_length=14336, global_batch_size=128)
    tp, pp, sampler_tp = layout(plan)
    assert max(tp, sampler_tp) <= 8 and pp > 1 and not plan.flags["offload_optimizer"]


@pytest.mark.parametrize(
    ("model", "cluster", "flags"),
    [
        (QWEN_72B, gpus(4, 79), {"tuner_type": "lora", "global_batch_size": 256}),
        (QWEN_72B, gpus(32), {}),
        (QWEN_7B, gpus(7), {"vllm_gpu_memory_utilization": 0.8}),
        (QWEN_7B, gpus(2), {"vllm_gpu_memory_utilization": 0.3}),
        (QWEN_7B, gpus(1), {"tuner_type": "lora", "use_vllm": False}),
        (QWEN_7B, cpus(2), {"use_vllm": True}),
    ],
)
def test_a_plans_own_settings_plan_the_same_again(model, cluster, flags):
    first = planned(model, cluster, **flags)
    again = planned(model, cluster, **first.settings.flat())
    assert again.settings == first.settings and again.estimate == first.estimate
    assert None not in first.flags.values()


def test_a_cpu_run_is_plain_and_never_too_large():
    plan = planned(QWEN_72B, cpus(4), prompt=100, max_completion_length=28, use_vllm=True, global_batch_size=64)
    assert plan.flags == WHOLE | {
        "context_parallel_size": 1,
        "expert_model_parallel_size": 1,
        "vllm_tensor_parallel_size": 1,
        "sequence_parallel": False,
        "gradient_checkpointing": True,
        "micro_batch_tokens": 128,
        "sleep_level": 0,
        "offload_model": False,
        "offload_optimizer": False,
        "vllm_kv_cache_gb": (16 + 1) * 128 * 8 * TOKEN_BYTES_70B_TP4 / GIB,  # a spare block; 8 heads in float32
        "vllm_max_num_seqs": 16,
    }


def test_each_offload_takes_its_part_off_the_gpu_and_onto_the_host():
    def estimate(**flags):
        off = {"sleep_level": 0, "offload_model": False, "offload_optimizer": False, "vllm_tensor_parallel_size": 2}
        return planned(QWEN_7B, gpus(2, 400), **WHOLE, **off | flags).estimate

    count, kept = QWEN_7B_PARAMETERS, estimate()
    training = kept.phases["training"]
    assert (training.weights, training.reference, training.gradients) == (2 * count, 2 * count, 4 * count)
    assert training.optimizer == 12 * count / 2 and training.kv_cache > 0
    assert training.sampler_weights == pytest.approx(2 * count / 2, rel=1e-3)

    def host(found):
        return (found.host - kept.host) / count

    for level, on_host in ((1, 2), (2, 0)):
        asleep = estimate(sleep_level=level)
        assert asleep.phases["training"].sampler_weights == asleep.phases["training"].kv_cache == 0
        assert host(asleep) == pytest.approx(on_host, rel=1e-3)
    away = estimate(offload_model=True)
    sampling, reference = away.phases["sampling"], away.phases["reference"]
    assert sampling.weights == sampling.reference == sampling.gradients == reference.gradients == 0
    assert (reference.reference, away.phases["training"].reference, host(away)) == (2 * count, 0, 2 * 4)
    stepped = estimate(offload_optimizer=True)
    assert (stepped.phases["training"].optimizer, host(stepped)) == (0, 16)


def test_shared_weights_stay_through_sleep_and_offload_and_a_notice_says_so():
    plan = planned(QWEN_72B, gpus(4), tuner_type="lora", sleep_level=2, offload_model=True)
    assert all(parts.weights > 33 * GIB for parts in plan.estimate.phases.values())
    assert plan.estimate.host < 33 * GIB
    assert [re.search("releases only the (.*)\\.", notice)[1] for notice in plan.notices] == ["KV cache", "gradients"]


def test_shared_weights_are_not_charged_to_vllms_share():
    plan = planned(QWEN_72B, gpus(4), tuner_type="lora", vllm_gpu_memory_utilization=0.4)
    assert layout(plan) == (4, 1, 4) and 28 * GIB < plan.estimate.kv_cache < 29.5 * GIB  # 32, less the graphs
    assert plan.settings.sampler.vllm_kv_cache_gb is None and not plan.notices


@pytest.mark.parametrize(
    ("model", "count", "flags", "expected"),
    [
        (QWEN_72B, 4, {"tuner_type": "lora", "vllm_gpu_memory_utilization": 0.5, "offload_model": True}, (4, 1, 4)),
        (QWEN_7B, 7, {"vllm_gpu_memory_utilization": 0.8}, (1, 1, 1)),
    ],
)
def test_a_share_that_would_force_a_slow_layout_is_lowered_with_a_notice(model, count, flags, expected):
    plan, asked = planned(model, gpus(count), **flags), flags["vllm_gpu_memory_utilization"]
    assert layout(plan) == expected and not plan.flags["offload_optimizer"]
    assert plan.settings.sampler.vllm_gpu_memory_utilization < asked
    assert plan.notices[-1].startswith(f"--vllm_gpu_memory_utilization {asked} leaves the trainer too little")


def test_a_reward_model_is_sized_from_its_config(tmp_path):
    judge = write_config(tmp_path, QWEN_7B, head="SequenceClassification")
    phases = planned(QWEN_7B, gpus(1), tuner_type="lora", reward_model=[str(judge)]).estimate.phases
    assert phases["scoring"].activations > GIB
    body = QWEN_7B_PARAMETERS - 152064 * 3584
    assert [parts.reward_models for parts in phases.values()] == [pytest.approx(2 * body, rel=1e-5)] * len(phases)


@pytest.mark.parametrize(
    ("flags", "offer"),
    [
        ({"gradient_checkpointing": False, "micro_batch_tokens": 16384}, "leave out --gradient_checkpointing"),
        ({"vllm_kv_cache_gb": 60}, "leave out --vllm_kv_cache_gb"),
        ({"deepspeed": "zero2"}, "leave out --deepspeed"),
        ({"max_completion_length": 128_000}, "--max_completion_length 64000"),
        ({"use_vllm": False}, "--use_vllm true"),
    ],
)
def test_the_first_offer_is_the_smallest_change(flags, offer):
    with pytest.raises(UserError, match=f"Any one of these fits:\n  - {offer}"):
        planned(QWEN_72B, gpus(4), tuner_type="lora", **flags)


def test_a_refusal_can_be_overridden():
    plan = planned(QWEN_7B, gpus(1, 16), tuner_type="lora", check_memory=False)
    assert not plan.fits and plan.flags["gradient_checkpointing"] and plan.flags["micro_batch_tokens"] == 4096
    assert "won't fit" in plan.notices[-1]


def test_a_job_that_has_run_keeps_the_cache_that_an_earlier_release_planned():
    flags = {"tuner_type": "lora", "global_batch_size": 128}
    flags |= planned(QWEN_72B, gpus(4), **flags).flags | {"vllm_kv_cache_gb": 36.25}
    with pytest.raises(UserError, match="doesn't fit"):
        planned(QWEN_72B, gpus(4), **flags)
    plan = planned(QWEN_72B, gpus(4), has_run=True, **flags)
    assert plan.flags.items() <= flags.items() and "it has run" in plan.notices[-1]


@pytest.mark.parametrize("override", [{"has_run": True}, {"check_memory": False}])
def test_a_share_that_seems_too_small_is_left_for_vllm_to_measure(override):
    flags = {"tuner_type": "lora", "vllm_gpu_memory_utilization": 0.03}
    with pytest.raises(UserError, match="one whole sequence needs"):
        planned(QWEN_72B, gpus(4), **flags)
    assert planned(QWEN_72B, gpus(4), **flags, **override).flags["vllm_gpu_memory_utilization"] == 0.03


@pytest.mark.parametrize("cluster", [gpus(1), cpus(1)])
def test_a_cache_too_small_for_one_sequence_is_always_refused(cluster):
    with pytest.raises(UserError, match=r"--vllm_kv_cache_gb 0\.01 gives .* one whole sequence needs"):
        planned(QWEN_7B, cluster, tuner_type="lora", use_vllm=True, vllm_kv_cache_gb=0.01, check_memory=False)


def test_a_sampler_alone_is_split_only_to_make_room(tmp_path):
    def alone(model, cluster, *reward_models):
        load = SamplerLoad(SamplerSettings(use_vllm=True), model, cluster, 2, 2048, 2048, 500, 1)
        return plan_sampler(load, model, reward_models)

    assert [alone(model, gpus(8)).vllm_tensor_parallel_size for model in (QWEN_7B, QWEN_72B)] == [1, 8]
    assert alone(QWEN_72B, gpus(4)).vllm_kv_cache_gb < 76 - 33.9
    judge = str(write_config(tmp_path, QWEN_7B, head="SequenceClassification"))
    assert alone(QWEN_72B, gpus(4), judge).vllm_kv_cache_gb < 76 - 33.9 - 13.2
    with pytest.raises(UserError, match="Split it over more GPUs"):
        alone(QWEN_72B, gpus(1))
