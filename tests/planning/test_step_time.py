"""The time model, and the search that chooses by it."""

import re
from dataclasses import replace
from itertools import product

import pytest

from benchmarks import published_runs
from benchmarks.rehearsal_cases import published_config
from hybrid_grpo.config.engines import HardwareSettings
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.config import describe
from hybrid_grpo.planning import search
from hybrid_grpo.planning.cards import find_card
from hybrid_grpo.planning.hardware import GIB, Cluster, usable_bytes
from hybrid_grpo.planning.memory import estimate, least_bytes
from hybrid_grpo.planning.step_time import StepTime
from tests.planning.published import (
    QWEN_7B,
    QWEN_7B_PARAMETERS,
    QWEN_30B_A3B,
    QWEN_72B,
    QWEN_235B_A22B,
    gpus,
    planned,
)

LORA = {"tuner_type": "lora", "global_batch_size": 128}
ONE_STAGE = {"pipeline_model_parallel_size": 1, "context_parallel_size": 1}


def test_training_takes_six_flops_a_parameter_and_token_at_a_usual_mfu():
    flags = {"prompt": 128, "max_completion_length": 1024, "global_batch_size": 256, "gradient_checkpointing": False}
    tokens = 32 * (128 + 8 * 512)

    def seconds(**changes):
        return planned(QWEN_7B, gpus(1, 900), **flags | changes).seconds

    full = seconds()
    assert 0.45 < 6 * QWEN_7B_PARAMETERS * tokens / full.training / 989e12 < 0.65
    assert full.reference == pytest.approx(full.training / 3, rel=0.1) and seconds(beta=0).reference == 0
    assert seconds(tuner_type="lora").training == pytest.approx(full.training * 2 / 3, rel=0.1)
    assert seconds(gradient_checkpointing=True).training == pytest.approx(full.training * 4 / 3, rel=0.1)
    assert 2.5 < seconds(gpu="A100").training / full.training < 989 / 312


def test_decoding_a_small_batch_is_bound_by_reading_the_weights():
    def token_seconds(model, **flags):
        return planned(model, gpus(1, 900), prompt=16, num_generations=2, **flags).seconds.sampling / 2048

    assert 1 < token_seconds(QWEN_72B, beta=0, offload_optimizer=True) / (2 * 72.7e9 / 3.35e12) < 1.5
    assert token_seconds(QWEN_7B, gpu="H200") < 0.8 * token_seconds(QWEN_7B) < token_seconds(QWEN_7B, gpu="A100")
    assert token_seconds(QWEN_30B_A3B) < token_seconds(QWEN_7B)  # only the chosen experts are read
    assert token_seconds(QWEN_7B, vllm_enforce_eager=True) > 1.5 * token_seconds(QWEN_7B)


def test_a_small_cache_takes_more_decode_steps_and_partial_rollouts_fewer():
    small, large = (planned(QWEN_7B, gpus(1), **LORA, vllm_kv_cache_gb=gib).seconds for gib in (1, 20))
    assert small.sampling > 3 * large.sampling and small.training == large.training
    assert planned(QWEN_7B, gpus(1), **LORA, partial_rollouts=True).seconds.sampling < 0.8 * large.sampling


def test_each_link_costs_by_its_bandwidth():
    flags = LORA | ONE_STAGE | {"tensor_model_parallel_size": 8, "vllm_tensor_parallel_size": 8}
    flags |= {"gradient_checkpointing": True, "micro_batch_tokens": 8192}
    nvlink, slower_nvlink, network = (
        planned(QWEN_72B, gpus(8, per_node=per_node), **flags, gpu=card).seconds
        for per_node, card in ((8, "H100"), (8, "H800"), (4, "H100"))
    )
    assert nvlink.training < slower_nvlink.training < network.training / 2 and nvlink.sampling < network.sampling / 1.5

    flags = LORA | ONE_STAGE | {"tensor_model_parallel_size": 1, "vllm_tensor_parallel_size": 2, "sleep_level": 0}
    kept, moved = (planned(QWEN_7B, gpus(2), **flags, offload_model=x).seconds.switching for x in (False, True))
    assert kept == 0 and 1 < moved / (2 * 2 * QWEN_7B_PARAMETERS / 64e9) < 2


def test_sampling_is_divided_over_the_steps_that_use_it_and_a_servers_is_left_out():
    once, twice = (planned(QWEN_7B, gpus(1), **LORA, num_iterations=count).seconds for count in (1, 2))
    assert twice.sampling == once.sampling / 2
    served = planned(QWEN_7B, gpus(1), **LORA, vllm_mode="server")
    assert served.seconds.sampling == 0 and "without the server's sampling" in dict(served.lines)["step"]


@pytest.mark.parametrize(
    ("model", "cluster", "flags"),
    [(QWEN_72B, gpus(4), LORA), (QWEN_7B, gpus(4, 40), {"global_batch_size": 512})],
    ids=["72b-lora", "7b-full"],
)
def test_the_search_skips_no_better_candidate(model, cluster, flags):
    work = planned(model, cluster, **flags).work
    time, costs = StepTime(work), []
    for mesh, sampler_tp in search._layouts(work)[0]:
        options = product(search._memory_options(work, mesh, sampler_tp), search._pass_options(work, mesh))
        every = [estimate(work, replace(way, recompute=x, micro_batch_tokens=tokens)) for way, (x, tokens) in options]
        assert least_bytes(work, mesh, sampler_tp) <= min(found.peak for found in every)
        fitting = [found for found in every if search._is_acceptable(work, found)]
        costs += sorted(search.Choice(x, time.of(x.arrangement, x.kv_cache)).cost for x in fitting)[:1]
    assert [choice.cost for choice in search.ranked(work, 3)] == sorted(costs)[:3]


def test_235b_on_128_gpus_keeps_its_experts_in_a_node_and_adam_on_the_gpus():
    plan = planned(QWEN_235B_A22B, gpus(128))
    way = plan.estimate.arrangement
    assert 8 % way.ep == 0 == 8 % way.tp and not way.offload_optimizer and way.sampler_tp > 8
    assert plan.notices == ["vLLM's tensor-parallel group spans nodes, so every layer waits for the network."]


def test_experts_span_nodes_only_if_nothing_else_fits_and_a_notice_says_so():
    flags = {"pipeline_model_parallel_size": 1, "offload_optimizer": False}
    plan = planned(QWEN_30B_A3B, gpus(16, per_node=2), **flags)
    assert plan.estimate.arrangement.ep > 2 and any(notice.startswith("An expert-parallel") for notice in plan.notices)
    with pytest.raises(UserError, match="doesn't fit"):
        planned(QWEN_30B_A3B, gpus(16, per_node=2), expert_model_parallel_size=2, **flags)


@pytest.mark.parametrize("batch", [None, 128])
@pytest.mark.parametrize(("name", "count"), [("Qwen3-30B-A3B", 8), ("Qwen3.5-35B-A3B", 4)])
def test_experts_under_lora_are_divided_and_shared_which_leaves_a_large_cache(name, count, batch):
    found = planned(describe(published_config(name)), gpus(count), tuner_type="lora", global_batch_size=batch).estimate
    assert found.arrangement.shared and found.weights < 20 * GIB and found.kv_cache >= 8 * GIB


@pytest.mark.parametrize(
    ("model", "cluster", "flags"),
    [
        (QWEN_72B, gpus(8, 30, per_node=2), {"tuner_type": "lora", "pipeline_model_parallel_size": 1}),
        (QWEN_7B, gpus(4, 24), {"tuner_type": "lora", "deepspeed": "zero2", "gradient_checkpointing": False}),
        (QWEN_7B, gpus(1, 20), {"tuner_type": "lora", "prompt": 64, "max_completion_length": 64}),
    ],
    ids=["tp-across-nodes", "cp-with-few-tokens", "short-rows"],
)
def test_no_layout_that_flags_can_give_needs_less_than_a_refusal_says(model, cluster, flags):
    tiny = replace(cluster, gpu_bytes=4 * GIB)
    with pytest.raises(UserError, match="doesn't fit") as refusal:
        planned(model, tiny, **flags)
    at_best = float(re.search(r"At best a GPU needs ([\d.]+)", str(refusal.value))[1])
    sizes = [size for size in (1, 2, 4, 8) if size <= cluster.ranks]
    peaks = []
    for tp, cp, sampler_tp in product([1] if "deepspeed" in flags else sizes, sizes, sizes):
        given = {"tensor_model_parallel_size": tp, "context_parallel_size": cp, "vllm_tensor_parallel_size": sampler_tp}
        if tp * cp <= cluster.ranks:
            peaks.append(planned(model, tiny, **flags, **given, micro_batch_tokens=1, check_memory=False).estimate.peak)
    assert min(peaks) / GIB == pytest.approx(at_best, abs=0.05)
    assert planned(model, replace(cluster, gpu_bytes=int((at_best + 0.6) / 0.95 * GIB)), **flags).fits


def test_the_batch_is_counted_in_cpu_ram():
    flags = {"tuner_type": "lora", "tensor_model_parallel_size": 8, "vllm_tensor_parallel_size": 8} | ONE_STAGE
    flags |= {"max_completion_length": 16384, "offload_model": False}
    small, large = (planned(QWEN_72B, gpus(64), **flags, global_batch_size=n).estimate.host for n in (64, 8192))
    assert 0.4 * GIB < (large - small) / 8 < GIB


def test_the_cpu_optimizer_is_a_last_resort_and_a_notice_says_by_how_much_the_gpus_missed():
    (notice,) = planned(QWEN_72B, gpus(8)).notices[-1:]
    missed, needed = map(float, re.search(r"misses by ([\d.]+) GiB: at best a GPU needs ([\d.]+),", notice).groups())
    assert "Adam runs on the CPU" in notice and needed - missed == pytest.approx(75.05, abs=0.11)
    assert not planned(QWEN_72B, gpus(8, (needed + 0.6) / 0.95), offload_optimizer=False).flags["offload_optimizer"]
    assert not planned(QWEN_72B, gpus(8, 200)).flags["offload_optimizer"]
    assert not any("Adam" in notice for notice in planned(QWEN_72B, gpus(8), offload_optimizer=True).notices)


@pytest.mark.parametrize("prompt", [203, 256, 2048])
def test_a_micro_batch_has_room_for_completions_that_share_their_prompt_at_full_length(prompt):
    assert planned(QWEN_72B, gpus(4, 79), prompt=prompt, **LORA).flags["micro_batch_tokens"] >= prompt + 2 * 2048


def test_one_long_prompt_among_short_ones_doesnt_turn_on_recomputation():
    work = planned(QWEN_72B, gpus(4, 79), prompt=2048, **LORA).work
    all_long, one_long = (search.best(replace(work, mean_prompt_tokens=mean)).estimate for mean in (2048, 200))
    assert all_long.arrangement.recompute and not one_long.arrangement.recompute
    assert one_long.arrangement.micro_batch_tokens >= 200 + 2 * 2048


@pytest.mark.parametrize(
    ("model", "count", "flags"),
    [
        (QWEN_72B, 4, LORA | {"prompt": 203}),
        (QWEN_72B, 4, LORA | {"global_batch_size": 1024, "max_completion_length": 1999}),
        (QWEN_72B, 32, {"global_batch_size": 128, "max_completion_length": 14336}),
        (QWEN_235B_A22B, 8, LORA),
    ],
)
def test_the_flags_for_80_gb_are_round_and_fit_what_such_cards_report(model, count, flags):
    chosen = planned(model, gpus(count), **flags).flags
    assert chosen["vllm_kv_cache_gb"] % 0.25 == 0 == chosen["micro_batch_tokens"] % 128
    for gib in (79, 79.2):
        assert planned(model, gpus(count, gib), **flags | chosen).estimate.peak <= usable_bytes(gpus(count, gib))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("h100", "H100"),
        ("NVIDIA H100 80GB HBM3", "H100"),
        ("NVIDIA H100 PCIe", "H100-PCIe"),
        ("NVIDIA H200", "H200"),
        ("NVIDIA H20", "H20"),
        ("NVIDIA A100-SXM4-40GB", "A100-40GB"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("NVIDIA GeForce RTX 4090", "RTX-4090"),
        ("NVIDIA A10", None),
    ],
)
def test_a_card_is_found_by_the_name_that_cuda_gives_it(name, expected):
    assert getattr(find_card(name), "name", None) == expected


def test_a_cards_name_sets_its_memory_unless_that_is_given():
    def cluster(**flags):
        return Cluster.of(HardwareSettings(gpus=8, **flags), 1, 1, dry_run=True)

    assert cluster(gpu="H200") == gpus(8, 139.5) and cluster(gpu="H200", gpu_memory_gb=60) == gpus(8, 60)
    with pytest.raises(UserError, match=r"'4' is not a known card. Use one of: H100, .* The number of GPUs is --gpus"):
        cluster(gpu="4")
    assert cluster(gpu="rtx4090") == gpus(8, 23.5) and cluster(gpu="A100 80GB") == gpus(8, 79)
    with pytest.raises(UserError, match="not a known card"):
        cluster(gpu="A100-40G")


def test_the_estimates_for_published_runs_are_as_close_as_the_docs_say(capsys):
    published_runs.main([])
    step_errors = re.findall(r"vLLM TP \d+ \| [^|]*\(([-+]\d+)%\)", capsys.readouterr().out)
    assert len(step_errors) == len(published_runs.RUNS) and all(-75 <= int(error) < 0 for error in step_errors)
