"""The simulated GPU catches what a real one would not forgive."""

import pytest
import torch
import torch.distributed as dist

from tests.simulated_gpu.runs import NO_VLLM, run
from tests.support.simulated_gpu.launch import on_simulated_gpus

pytestmark = pytest.mark.simulated_gpu


def after(owner, method, action):
    """Call action(self) after each call of a method."""
    original = getattr(owner, method)

    def planted(self, *args, **kwargs):
        result = original(self, *args, **kwargs)
        action(self)
        return result

    setattr(owner, method, planted)


def leave_rope_on_the_cpu():
    from hybrid_grpo.parallel.model.layers import PackedCoreAttention

    after(PackedCoreAttention, "__init__", lambda layer: setattr(layer, "_frequencies", layer._frequencies.cpu()))


def reduce_a_cpu_tensor():
    from hybrid_grpo.parallel.train_engine import TrainEngine

    after(TrainEngine, "__init__", lambda train_engine: dist.all_reduce(torch.ones(1)))


def move_the_weights():
    """As Megatron's offload would. The trainer's and vLLM's tensors move together, so only the graphs can tell."""
    from hybrid_grpo.engines import ColocatedEngines

    def move(engines):
        storage = next(iter(engines.policy.model.weights.tensors.values())).untyped_storage()
        storage.resize_(storage.nbytes() + 64)

    after(ColocatedEngines, "__init__", move)


@pytest.mark.parametrize(
    ("plant", "flags", "message"),
    [
        (leave_rope_on_the_cpu, NO_VLLM, "mixed devices"),
        (reduce_a_cpu_tensor, NO_VLLM | {"ranks": 2}, "CPU tensor in NCCL"),
        (move_the_weights, {"vllm_enforce_eager": False}, "a CUDA graph reads memory that has moved"),
    ],
    ids=["wrong-device", "cpu-tensor-in-a-collective", "weight-moved-after-capture"],
)
def test_a_planted_fault_ends_the_run(tmp_path, plant, flags, message):
    outcome, _ = run(tmp_path, plant=plant, **flags)
    assert outcome.status == 1 and f"SimulatedGpuError: {message}" in outcome.output, outcome.output


def outcome_of(code):
    """Return the error that the code raises, or the number of its host syncs."""
    from hybrid_grpo_kernels.swiglu import swiglu_kernel
    from tests.support.simulated_gpu.state import SimulatedGpuError, state

    gpu, other_gpu, cpu = (torch.ones(4, device=device) for device in ("cuda:0", "cuda:1", "cpu"))
    state.syncs.clear()
    try:
        exec(code, {"torch": torch, "gpu": gpu, "other_gpu": other_gpu, "cpu": cpu, "kernel": swiglu_kernel})
    except SimulatedGpuError as error:
        return str(error)
    return state.syncs.total()


REFUSED = {
    "gpu + cpu": "mixed devices",
    "gpu + other_gpu": "mixed devices",
    "cpu[gpu.long()]": "mixed devices",
    "cpu.add_(gpu[0])": "mixed devices",
    "gpu.numpy()": "numpy() of a GPU tensor",
    "gpu.untyped_storage().resize_(0); gpu + 1": "released GPU memory",
    "kernel[(1, 1)](gpu, None, cpu, 2, BLOCK=2)": "not on its GPU",
    "with torch.cuda.graph(torch.cuda.CUDAGraph()): gpu.sum().item()": "host sync during CUDA graph capture",
}
SYNCS = {
    "gpu * cpu[0] + 1; gpu[cpu.long()]; cpu.to('cuda', non_blocking=True)": 0,
    "gpu.sum().item()": 1,
    "gpu.tolist()": 1,
    "gpu[gpu > 0]": 1,
    "cpu.copy_(gpu); cpu.cuda(); torch.cuda.synchronize()": 3,
}


@pytest.mark.parametrize("code", REFUSED)
def test_what_cuda_refuses_is_refused(code):
    assert REFUSED[code] in str(on_simulated_gpus(outcome_of, code))


@pytest.mark.parametrize("code", SYNCS)
def test_host_syncs_are_counted(code):
    assert on_simulated_gpus(outcome_of, code) == SYNCS[code]
