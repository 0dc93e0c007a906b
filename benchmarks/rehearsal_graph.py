"""A CUDA graph holds raw addresses, as vLLM's do. It must still read the policy after an update and an offload."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from benchmarks.rehearsal_cases import Case
from benchmarks.rehearsal_rank import lone_world, random_origins
from hybrid_grpo.engines import ColocatedEngines

# The transformers sampler binds the weights as vLLM's loader does, and needs no vLLM.
CASE = Case("small", "full", 1, 1, 1, 16, 32, 1, recompute=True, flags={"offload_model": True})
LEARNING_RATE = 1e-2  # enough to move a bfloat16 weight


def replay_over_shared_weights(on_gpu: bool) -> dict[str, Any]:
    """Check the graph, in a process of its own. A CPU has no graphs, so there the addresses are compared."""
    settings = CASE.plan().settings.changed(torch_dtype="bfloat16" if on_gpu else "float32")
    with lone_world(1, on_gpu) as world:
        checks = _checks(ColocatedEngines(world, settings, random_origins(CASE.source())), on_gpu)
    return {"captured": on_gpu, **checks, "passed": all(checks.values())}


def _checks(colocation: ColocatedEngines, on_gpu: bool) -> dict[str, bool]:
    with colocation.sampling() as sampler:
        bound = [tensor.detach() for tensor in sampler.weights.tensors.values()]
        addresses = _addresses(bound)
        replay = _captured(lambda: _digest(bound)) if on_gpu else lambda: _digest(bound)
        before = replay().clone()
    colocation.policy.train_step(CASE.batch(), LEARNING_RATE)
    with colocation.sampling():  # releases the gradients; the reference was loaded and offloaded again
        trained = colocation.policy.model.weights.tensors.values()
        return {
            "same_addresses": _addresses(trained) == addresses,
            "follows_the_policy": torch.equal(replay(), _digest(trained)),
            "changed": not torch.equal(replay(), before),
        }


def _addresses(tensors: Iterable[Tensor]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}


def _digest(tensors: Iterable[Tensor]) -> Tensor:
    """Return a sum of the bits, which is the same however the weights are split into tensors."""
    return torch.stack([tensor.detach().view(torch.int16).sum() for tensor in tensors]).sum()


def _captured(compute: Callable[[], Tensor]) -> Callable[[], Tensor]:
    compute()  # loads the kernels, which a capture can't
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = compute()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay
