"""What the plan sets aside for NCCL and vLLM, against real runs and vLLM's own classes."""

import inspect
import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from hybrid_grpo.config.engines import VLLM_MAX_BATCHED_TOKENS, VLLM_MAX_SEQUENCES, SamplerSettings
from hybrid_grpo.models.config import describe, read_config
from hybrid_grpo.planning import hardware
from hybrid_grpo.planning.hardware import GIB
from hybrid_grpo.planning.rollout_memory import SamplerLoad
from tests.planning.published import QWEN_7B, QWEN_30B_A3B, QWEN_72B, gpus, planned
from tests.support.command import layout, train
from tests.support.ranks import in_fresh_process
from tests.support.tiny import write_tiny_model

MIB = 2**20
PLUGIN = {"external_plugins": Path(__file__).with_name("groups_in_use.py"), "reward_funcs": "notes_groups"}
AWAKE = {"sleep_level": 0, "offload_model": False, "offload_optimizer": False, "vllm_kv_cache_gb": 4}


def overhead(model, cluster, phase="start-up", **flags):
    """Without the allocator's gaps."""
    parts = planned(model, cluster, **flags).estimate.phases[phase]
    return parts.overheads - int(hardware.FRAGMENTATION * (parts.activations + parts.head_scratch))


@pytest.mark.parametrize(
    ("family", "changes", "flags"),
    [
        ("qwen3", {}, layout(2, tp=2, vllm_tp=2, tuner_type="lora")),
        ("qwen3", {"tie_word_embeddings": True, "num_key_value_heads": 1}, layout(4, tp=2, pp=2)),
        ("qwen3", {}, layout(2, context_parallel_size=2)),
        ("qwen3_moe", {}, layout(4, tp=2, vllm_tp=2, expert_model_parallel_size=2)),
        ("qwen3_moe", {}, layout(2, vllm_tp=1)),
    ],
    ids=["tp-vllm", "tp-pp-tied-copied-kv-head", "cp", "tp-dp-ep-vllm", "dp-experts"],
)
def test_nccl_gets_room_for_each_group_that_a_run_uses(tmp_path, monkeypatch, family, changes, flags):
    model = write_tiny_model(tmp_path / "model", family, **changes)
    monkeypatch.setenv("GROUPS_FOLDER", str(tmp_path))
    train(model, tmp_path, **flags, **PLUGIN, max_steps=2, max_completion_length=2)
    used = max((json.loads(path.read_text()) for path in tmp_path.glob("*.json")), key=len)

    flags = {"context_parallel_size": 1, "expert_model_parallel_size": 1} | flags
    spec, cluster = describe(read_config(model)), gpus(flags.pop("ranks"))
    budget = overhead(spec, cluster, **flags)
    monkeypatch.setattr(hardware, "COMMUNICATOR_BYTES", 0)
    assert budget - overhead(spec, cluster, **flags) == len(used) * GIB // 2, used


def test_a_lone_rank_has_a_communicator_only_for_a_server():
    alone = overhead(QWEN_7B, gpus(1), tuner_type="lora", use_vllm=False)
    served = overhead(QWEN_7B, gpus(1), tuner_type="lora", vllm_mode="server")
    assert (alone, served) == (GIB, GIB + GIB // 2)


def vllms_own_figures(vocab, hidden, intermediate, per_token):
    from hybrid_grpo.rollout.vllm.setup import import_vllm, prepare_environment

    prepare_environment()
    import_vllm()
    from vllm.config import CompilationConfig, LoRAConfig
    from vllm.distributed.device_communicators.all_reduce_utils import SYMM_MEM_ALL_REDUCE_MAX_SIZES
    from vllm.distributed.device_communicators.custom_all_reduce import CustomAllreduce
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
    from vllm.v1.worker.cpu.buffer_utils import UvaBuffer
    from vllm.v1.worker.gpu import buffer_utils
    from vllm.v1.worker.gpu.lora_utils import get_lora_capture_cases
    from vllm.v1.worker.gpu.sample.penalties import PenaltiesState

    buffer_utils.UvaBuffer = UvaBuffer  # vLLM's own for a CPU, which pins no memory
    requests = SimpleNamespace(device=torch.device("meta"), max_num_reqs=VLLM_MAX_SEQUENCES, vocab_size=vocab)
    tables = [x for x in vars(PenaltiesState(None, requests)).values() if isinstance(x, torch.Tensor)]
    sizes = VLLM_MAX_BATCHED_TOKENS, 2 * intermediate, hidden, per_token, 128, 128, None, MoEActivation.SILU
    *workspaces, _ = TritonExperts.workspace_shapes(TritonExperts, *sizes)
    custom = {name: x.default for name, x in inspect.signature(CustomAllreduce).parameters.items()}
    # Scratch, the input's copy, 8 MiB of pointers, and six stages for multicast.
    buffers = custom["max_size"] + custom["max_reduce_scatter_size"] + 8 * MIB
    buffers += 6 * custom["max_mnnvl_reduce_scatter_size"]
    return {
        "penalties": sum(table.nbytes for table in tables),
        "experts": sum(2 * torch.Size(shape).numel() for shape in workspaces),
        "all-reduce": buffers + max(SYMM_MEM_ALL_REDUCE_MAX_SIZES["9.0"].values()),
        "graphs with LoRA": len(get_lora_capture_cases(LoRAConfig(max_loras=1), CompilationConfig())),
    }


@pytest.fixture(scope="module")
def vllm():
    """For Qwen3-30B-A3B at TP 2, where a rank holds whole experts."""
    return in_fresh_process(vllms_own_figures, 151936, 2048, 768, 8)


def test_vllms_tables_stay_while_it_is_awake_and_only_its_all_reduce_buffers_while_it_sleeps(vllm, monkeypatch):
    monkeypatch.setattr(hardware, "COMMUNICATOR_BYTES", 0)
    flags = AWAKE | {
        "tensor_model_parallel_size": 1,
        "vllm_tensor_parallel_size": 2,
        "vllm_enforce_eager": True,
        "vllm_max_num_seqs": VLLM_MAX_SEQUENCES,
    }
    awake, asleep = (
        overhead(QWEN_30B_A3B, gpus(2, 900), "training", **flags | {"sleep_level": level}) for level in (0, 1)
    )
    assert (awake - asleep, asleep - GIB) == (vllm["penalties"] + vllm["experts"], vllm["all-reduce"])


def test_with_shared_weights_vllms_tables_stay_while_it_sleeps():
    flags = {"tuner_type": "lora", "vllm_enforce_eager": True, "sleep_level": 1, "vllm_max_num_seqs": 256}
    assert overhead(QWEN_7B, gpus(1), "training", **flags) - GIB == pytest.approx(153 * MIB, rel=0.01)


def test_lora_doubles_the_cuda_graphs_of_a_server_alone(vllm):
    def graphs(tuner):
        flags = {"tuner_type": tuner, **AWAKE}
        captured, eager = (overhead(QWEN_7B, gpus(1, 900), **flags, vllm_enforce_eager=x) for x in (False, True))
        return captured - eager

    server = SamplerLoad(SamplerSettings(use_vllm=True), QWEN_7B, gpus(1), 2, 1, 1, 1, 1, is_lora_server=True)
    assert graphs("lora") == graphs("full") == server.graphs() / vllm["graphs with LoRA"] > 0


def test_the_cuda_graphs_and_the_tables_come_out_of_vllms_share():
    flags = {"tuner_type": "lora", "vllm_gpu_memory_utilization": 0.3, "vllm_max_num_seqs": 256}
    captured, eager = (planned(QWEN_72B, gpus(4), **flags, vllm_enforce_eager=x).estimate for x in (False, True))
    assert eager.kv_cache - captured.kv_cache == 80 * hardware.GRAPH_BYTES_PER_LAYER
    sampling = eager.phases["sampling"]
    rest = 24 * GIB - sampling.kv_cache - sampling.sampler_weights - sampling.activations
    assert rest == pytest.approx(153 * MIB, rel=0.01)
