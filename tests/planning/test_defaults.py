import pytest

from hybrid_grpo.config.engines import HardwareSettings, SamplerSettings
from hybrid_grpo.errors import UserError, collect_notices
from hybrid_grpo.planning.defaults import fill_defaults, prompt_limit
from hybrid_grpo.planning.hardware import Cluster, node_memory
from hybrid_grpo.planning.resolve import resolve_flags
from tests.planning.published import QWEN_7B, QWEN_30B_A3B, cpus, gpus, settings
from tests.support.sharding import make_spec


def filled(cluster, spec=QWEN_7B, **flags):
    return fill_defaults(settings(**flags), spec, cluster)


def test_what_is_left_out_follows_the_device_and_the_tuner():
    names = ("torch_dtype", "use_vllm", "learning_rate")
    cpu, gpu = filled(cpus(4)).flat(), filled(gpus(4), tuner_type="lora").flat()
    assert [cpu[name] for name in names] == ["float32", False, 1e-5]
    assert [gpu[name] for name in names] == ["bfloat16", True, 1e-4]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"tensor_model_parallel_size": 8}, "--tensor_model_parallel_size 8 can't split .* Use one of: 1, 2, 4.$"),
        ({"vllm_tensor_parallel_size": 7}, "--vllm_tensor_parallel_size 7 can't split .* Use one of: 1, 2, 4.$"),
        ({"vllm_tensor_parallel_size": 4}, "doesn't divide the 6 processes.* one of: 1, 2.$"),
        ({"pipeline_model_parallel_size": 29}, "Use at most 28"),
        ({"tensor_model_parallel_size": 2, "pipeline_model_parallel_size": 2}, "Set NPROC_PER_NODE=4"),
        ({"tensor_model_parallel_size": 2, "context_parallel_size": 2}, "size 2 needs a multiple of 4"),
        ({"expert_model_parallel_size": 2}, "this model has none"),
        ({"temperature": 2.5}, "vLLM takes at most 2.0"),
        ({"vllm_kv_cache_gb": 1, "vllm_gpu_memory_utilization": 0.5}, "Give only one"),
        ({"deepspeed": "zero2_offload", "offload_optimizer": False}, "Leave one out"),
        ({"tuner_type": "lora", "lora_rank": 513}, "--lora_rank"),
    ],
)
def test_an_impossible_choice_is_refused_with_those_that_work(flags, message):
    with pytest.raises(UserError, match=message):
        filled(cpus(6), use_vllm=True, **flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"expert_model_parallel_size": 3}, "the model's 128 experts and the 12 processes .* one of: 1, 2, 4;"),
        ({"expert_model_parallel_size": 4, "pipeline_model_parallel_size": 2}, "the 6 processes .* one of: 1, 2;"),
        ({"tensor_model_parallel_size": 2, "sequence_parallel": False}, "Leave out --sequence_parallel false"),
    ],
)
def test_experts_that_cannot_be_divided_as_asked_are_refused(flags, message):
    with pytest.raises(UserError, match=message):
        filled(cpus(12), QWEN_30B_A3B, **flags)


def test_vllm_needs_a_size_that_divides_its_padded_vocabulary():
    spec = make_spec(28, 3584, 1536, 9, 3, 128, vocab=32000, tied=False)
    with pytest.raises(UserError, match=r"--vllm_tensor_parallel_size 3 can't split .* Use one of: 1\.$"):
        filled(cpus(3), spec, use_vllm=True, tensor_model_parallel_size=3)


@pytest.mark.parametrize(
    ("use_vllm", "flag", "value"),
    [
        (False, "vllm_enforce_eager", True),
        (False, "vllm_tensor_parallel_size", 2),
        (False, "vllm_kv_cache_gb", 1),
        (False, "sleep_level", 1),
        (True, "vllm_gpu_memory_utilization", 0.5),
        (True, "vllm_device", "auto"),
        (True, "ds3_gather_for_generation", False),
    ],
)
def test_a_flag_with_no_effect_gets_a_notice(use_vllm, flag, value):
    with collect_notices() as notices:
        resolve_flags(settings(use_vllm=use_vllm), QWEN_7B, 131072, cpus(2))
        assert not notices
        resolve_flags(settings(use_vllm=use_vllm, **{flag: value}), QWEN_7B, 131072, cpus(2))
    (notice,) = notices
    assert notice.startswith(f"--{flag} has no effect")


def test_a_prompt_must_leave_room_for_its_completion():
    plain, bounded = SamplerSettings(), SamplerSettings(use_vllm=True, vllm_max_model_len=300)
    assert prompt_limit(1000, plain, 100, None) == 900
    assert prompt_limit(1000, plain, 100, 50) == 50
    assert prompt_limit(1000, bounded, 100, None) == 200
    with pytest.raises(UserError, match="leaves no room for a prompt"):
        prompt_limit(1000, plain, 1000, None)


def test_a_dry_run_plans_for_the_gpus_that_it_is_told_of():
    assert Cluster.of(HardwareSettings(gpus=32), 1, 1, dry_run=True) == gpus(32)
    described = HardwareSettings(gpus=8, gpus_per_node=4, gpu_memory_gb=40, host_memory_gb=512)
    assert Cluster.of(described, 1, 1, dry_run=True) == gpus(8, 40, 512, per_node=4)
    assert Cluster.of(HardwareSettings(), 2, 2, dry_run=True) == cpus(2)


@pytest.mark.parametrize(
    ("flags", "dry_run", "message"),
    [
        ({"gpus": 2}, False, "no GPU is visible. Add --dry_run true"),
        ({"gpus": 12}, True, "doesn't fill nodes of 8"),
        ({"gpus_per_node": 4}, False, "differs from the 2 launched"),
        ({"gpu_memory_gb": 40}, True, "need a GPU, or --dry_run true --gpus N"),
    ],
)
def test_hardware_that_contradicts_the_launch_is_refused(flags, dry_run, message):
    with pytest.raises(UserError, match=message):
        Cluster.of(HardwareSettings(**flags), 2, 2, dry_run=dry_run)


@pytest.mark.parametrize(("controller", "name"), [("", "memory.max"), ("memory", "memory.limit_in_bytes")])
def test_a_limit_on_a_cgroup_above_this_one_is_the_hosts_memory(tmp_path, controller, name):
    step = tmp_path / "sys/fs/cgroup" / controller / "job/step"
    for folder in (step, tmp_path / "proc/self"):
        folder.mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu:/\n0:{controller}:/job/step\n")
    (step / name).write_text("max\n")
    assert node_memory(tmp_path) > 2**29
    (step.parent / name).write_text(f"{2**29}\n")
    assert node_memory(tmp_path) == 2**29


@pytest.mark.gpu
def test_a_run_plans_for_the_gpu_that_it_has():
    import torch

    total = torch.cuda.mem_get_info(0)[1]
    assert total - 2**29 <= Cluster.of(HardwareSettings(), 1, 1, dry_run=False).gpu_bytes <= total
