"""A model whose layers differ: the first has a dense MLP, and the others have experts."""

from dataclasses import replace
from math import prod

import pytest
import torch
from transformers import AutoModelForCausalLM

from hybrid_grpo.checkpoint.convert.megatron import write_megatron
from hybrid_grpo.config.engines import ParallelDims
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.config import describe
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.mlps import DenseMLP, Experts
from hybrid_grpo.planning.activations import Passes
from hybrid_grpo.planning.layouts import expert_parallel_sizes, sampler_sizes, tensor_parallel_sizes
from hybrid_grpo.planning.memory import Stage, estimate
from hybrid_grpo.planning.workload import shards_of
from hybrid_grpo.resharding.model_layouts import checkpoint_shapes, sampler_shard_specs, trainer_shard_specs
from tests.planning.published import QWEN_30B_A3B, gpus, planned
from tests.support.sharding import numbered_checkpoint, shard_by_hand
from tests.support.tiny import tiny_config


def dense_first(**changes):
    return describe(tiny_config("qwen3_moe", mlp_only_layers=[0], **changes))


def with_dense_layers(spec, indices):
    layers = [replace(layer, mlp=DenseMLP(6144)) if i in indices else layer for i, layer in enumerate(spec.layers)]
    return replace(spec, layers=tuple(layers))


@pytest.mark.parametrize(
    ("changes", "kinds"),
    [
        ({"mlp_only_layers": [0]}, [DenseMLP, Experts, Experts]),
        ({"decoder_sparse_step": 2}, [DenseMLP, Experts, DenseMLP]),
    ],
)
def test_the_tensors_are_the_parameters_of_transformers(changes, kinds):
    config = tiny_config("qwen3_moe", **changes)
    spec = describe(config)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    sizes = dict.fromkeys(model.state_dict(), 0)
    for tensor in spec.tensors:  # transformers stacks the experts
        sizes[tensor.name if tensor.expert is None else tensor.fused_name] += prod(tensor.shape)
    assert [type(layer.mlp) for layer in spec.layers] == kinds
    assert sizes == {name: parameter.numel() for name, parameter in model.named_parameters()}


def test_every_block_limits_the_parallel_sizes():
    assert tensor_parallel_sizes(dense_first()) == [1, 2, 4, 8]
    assert tensor_parallel_sizes(dense_first(intermediate_size=98)) == [1, 2]
    assert sampler_sizes(dense_first()) == [1, 2, 4]  # there are six experts
    assert expert_parallel_sizes(dense_first(), 12) == [1, 2, 3, 6]


def test_lora_applies_to_no_mlp_of_a_model_with_experts():
    assert Lora.on(dense_first(), 4, 8).projections == ["k_proj", "o_proj", "q_proj", "v_proj"]


def test_the_planner_counts_the_parameters_that_each_rank_holds():
    spec = dense_first()
    checkpoint, shards = numbered_checkpoint(spec), shards_of(spec)

    def held(shard_spec):
        return sum(tensor.numel() for tensor in shard_by_hand(checkpoint, spec, shard_spec).values())

    assert shards.whole == sum(map(prod, checkpoint_shapes(spec).values()))
    assert shards.on_sampler(2) == held(sampler_shard_specs(spec, 2, 2)[1])
    for stage, shard_spec in enumerate(trainer_shard_specs(spec, 6, 2, 3, 2)[::2]):
        assert shards.on_trainer(ParallelDims(tp=2, pp=3, ep=2), stage) == held(shard_spec)


@pytest.fixture(scope="module")
def four_stages():
    return planned(QWEN_30B_A3B, gpus(32), pipeline_model_parallel_size=4, gradient_checkpointing=False)


def test_a_stage_has_the_activations_of_its_own_layers(four_stages):
    def training(dense_layers, stage):
        work = replace(four_stages.work, spec=with_dense_layers(QWEN_30B_A3B, dense_layers))
        return Passes(work, four_stages.estimate.arrangement, stage).training().activations

    assert training(range(12), 0) == training(range(48), 0) < training(range(6), 0) < training((), 0)
    assert training(range(12), 1) == training((), 1)


def test_a_middle_stage_can_need_the_most_memory(four_stages):
    spec = with_dense_layers(QWEN_30B_A3B, [*range(12), *range(24, 48)])
    work, candidate = replace(four_stages.work, spec=spec), four_stages.estimate.arrangement
    totals = [Stage(work, candidate, stage).phases()["training"].total for stage in range(4)]
    found = estimate(work, candidate).phases["training"]
    assert found.total - found.kv_cache == totals[1] > max(totals[0], totals[3])


def test_megatrons_format_is_refused(tmp_path):
    with pytest.raises(UserError, match="layers differ"):
        write_megatron(tmp_path, None, dense_first())
