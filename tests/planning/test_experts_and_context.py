from dataclasses import replace
from math import prod

import pytest

from hybrid_grpo.config.engines import ParallelDims
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.mlps import Experts
from hybrid_grpo.planning.layouts import check_sampler_layout
from hybrid_grpo.planning.workload import shards_of
from hybrid_grpo.resharding.model_layouts import sampler_shard_specs, sharded_layout, trainer_shard_specs
from tests.planning.published import QWEN_7B, QWEN_30B_A3B, QWEN_30B_A3B_PARAMETERS, QWEN_72B, cpus, gpus, planned

WHOLE = {"tensor_model_parallel_size": 1, "pipeline_model_parallel_size": 1}
STAYING = {"offload_model": False, "offload_optimizer": False, "gradient_checkpointing": True}


def test_a_ranks_parameters_are_those_of_its_layout():
    def held(shard_spec):
        return sum(map(prod, sharded_layout(QWEN_30B_A3B, [shard_spec]).local_shapes[0].values()))

    shards, spec = shards_of(QWEN_30B_A3B), QWEN_30B_A3B
    assert shards.whole == QWEN_30B_A3B_PARAMETERS
    assert shards.on_trainer(ParallelDims(tp=2, pp=5, ep=4), 4) == held(trainer_shard_specs(spec, 20, 2, 5, 4)[-1])
    assert shards.on_sampler(8) == held(sampler_shard_specs(spec, 8, 8)[3])


@pytest.mark.parametrize(
    "sizes",
    [{"expert_model_parallel_size": 1}, {"expert_model_parallel_size": 4, "context_parallel_size": 2}],
    ids=["ep1", "ep4-cp2"],
)
def test_adams_state_is_held_once_by_all_the_ranks_together(sizes):
    training = planned(QWEN_30B_A3B, gpus(8, 900), **WHOLE, **STAYING, **sizes).estimate.phases["training"]
    assert 8 * training.optimizer == 12 * QWEN_30B_A3B_PARAMETERS


@pytest.mark.parametrize(("tp", "ep", "shared"), [(1, 1, True), (1, 2, False), (2, 1, False), (2, 2, True)])
def test_experts_are_shared_with_the_sampler_only_where_both_hold_the_same(tp, ep, shared):
    sizes = {"tensor_model_parallel_size": tp, "expert_model_parallel_size": ep, "use_vllm": True}
    way = planned(QWEN_30B_A3B, cpus(2), **sizes).estimate.arrangement
    assert (way.shared, way.sequence_parallel) == (shared, tp > 1)


def test_without_sequence_parallelism_experts_get_no_tensor_parallelism():
    assert planned(QWEN_30B_A3B, gpus(8)).estimate.arrangement.tp > 1
    assert planned(QWEN_30B_A3B, gpus(8), sequence_parallel=False).estimate.arrangement.tp == 1


def test_vllm_gets_no_more_ranks_than_experts():
    with pytest.raises(UserError, match=r"4 experts.*Use one of: 1, 2, 4\."):
        check_sampler_layout(
            replace(QWEN_30B_A3B, layers=(replace(QWEN_30B_A3B.layers[0], mlp=Experts(4, 2, 768)),)), 8, 8
        )


def test_experts_stay_inside_a_node():
    assert planned(QWEN_30B_A3B, gpus(64)).estimate.arrangement.ep == 8


def test_context_parallelism_divides_the_activations():
    flags = WHOLE | STAYING | {"tuner_type": "lora", "max_completion_length": 30720, "micro_batch_tokens": 32768}
    one, four = (planned(QWEN_7B, gpus(4), context_parallel_size=cp, **flags).estimate for cp in (1, 4))
    assert four.phases["training"].activations == pytest.approx(one.phases["training"].activations / 4, rel=0.01)


def test_a_row_too_long_for_one_gpu_is_split_and_a_short_one_never():
    flags = {"tuner_type": "lora", "tensor_model_parallel_size": 4, "pipeline_model_parallel_size": 1}
    flags |= {"max_completion_length": 128_000, "sleep_level": 1, "vllm_tensor_parallel_size": 4}
    assert planned(QWEN_72B, gpus(8), **flags).flags["context_parallel_size"] == 2
    with pytest.raises(UserError, match="leave out --context_parallel_size"):
        planned(QWEN_72B, gpus(8), context_parallel_size=1, **flags)
    assert planned(QWEN_72B, gpus(32)).flags["context_parallel_size"] == 1
