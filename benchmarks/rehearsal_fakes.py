"""Fake tensors on a CPU, made to allocate what a GPU's kernels would, and a count of their live bytes."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import ceil
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from megatron.core.optimizer.optimizer import ChainedOptimizer
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime import KernelInterface

from benchmarks.rehearsal_cases import Case
from hybrid_grpo.models.mixers import GatedDeltaNet
from hybrid_grpo.parallel import offload
from hybrid_grpo.parallel.model import delta_net
from hybrid_grpo.parallel.model.flash import VariableLengthFlash
from hybrid_grpo.parallel.model.moe import ExpertLayer, Router
from hybrid_grpo_kernels import tuning
from hybrid_grpo_kernels.tuning import PORTABLE


class LiveBytes(TorchDispatchMode):
    """Counts each storage from the operator that makes it until it dies."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self._live = self._peak = 0

    def take_peak(self) -> int:
        """Return the peak since the last call."""
        peak, self._peak = self._peak, self._live
        return peak

    def count(self, storage: torch.UntypedStorage) -> None:
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._forget, key)
        self._live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self._peak = max(self._peak, self._live)

    def _forget(self, key: int) -> None:
        self._live -= self._sizes.pop(key)

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.aten._local_scalar_dense.default:  # a fake tensor has no value to read
            return True if args[0].dtype == torch.bool else 1.0 if args[0].is_floating_point() else 1
        if operator.namespace == "c10d" and "coalesced" in operator.name():  # these have no fake kernel
            return torch._C._distributed_c10d.FakeWork().boxed()
        result = operator(*args, **(kwargs or {}))
        if operator is not torch.ops.aten._efficientzerotensor.default:
            for tensor in tree_leaves(result):
                if isinstance(tensor, Tensor) and not tensor._is_zerotensor() and not tensor.is_meta:
                    self.count(tensor.untyped_storage())
        if operator is torch.ops.aten._flash_attention_backward.default:
            self._peak = max(self._peak, self._live + _flash_scratch_bytes(*args[1:3]))
        return result


def _flash_scratch_bytes(query: Tensor, key: Tensor) -> int:
    """Return what flash attention's backward allocates inside: float32 query gradients, and dK and dV by query head."""
    expanded = 2 * len(key) * query.shape[1:].numel() * query.itemsize if query.shape[1] != key.shape[1] else 0
    return 4 * query.numel() + expanded


class _FusedNorm(torch.autograd.Function):
    """Keeps its input and one float32 per row. A CPU's keeps two float32 copies of the input."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        inputs = inputs.contiguous()
        ctx.save_for_backward(inputs, weight, inputs.new_empty(inputs.shape[:-1], dtype=torch.float32))
        return torch.empty_like(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:2]))


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    """A GPU multiplies bfloat16 into float32 without widening its operands."""
    return left.new_empty((len(left), right.shape[1]), dtype=torch.float32)


def _fla_without_kernels(case: Case) -> list[Any]:
    """Return the patches with which fla-core's own Python code allocates its tensors, and launches nothing."""
    from fla.ops.gated_delta_rule import chunk

    launcher = KernelInterface.__getitem__

    def launcher_unless_fla(kernel: Any, grid: Any) -> Any:
        is_fla = sys._getframe(1).f_globals["__name__"].startswith("fla.")
        return (lambda *args, **kwargs: None) if is_fla else launcher(kernel, grid)

    def chunk_indices(cu_seqlens: Tensor, chunk_size: int, **_: Any) -> Tensor:
        """Return a row for each chunk. The lengths come from the case, since fake tensors hold none."""
        sequences = len(cu_seqlens) - 1
        length = case.prompt if sequences == case.groups else case.completion // case.group_size
        return cu_seqlens.new_empty(sequences * ceil(length / chunk_size), 2)

    return [
        patch.object(delta_net, "uses_fla", lambda tensor: True),
        patch.object(KernelInterface, "__getitem__", launcher_unless_fla),
        patch.object(chunk, "prepare_chunk_indices", chunk_indices),
    ]


@contextmanager
def fake_gpu(case: Case) -> Iterator[LiveBytes]:
    meter, resize = LiveBytes(), torch.UntypedStorage.resize_

    def counted_resize(storage: torch.UntypedStorage, size: int) -> None:
        resize(storage, size)
        meter.count(storage)

    def nothing(*args: Any, **kwargs: Any) -> None:
        return None

    def evenly_routed(*counts: Tensor) -> list[list[int]]:
        """Return the rows that an expert layer sends to each EP rank, and those that it receives."""
        return [[tokens * getattr(spec.experts, "per_token", 0) // case.ep] * case.ep] * 2

    spec, tokens = case.source().spec, case.row_tokens // (case.tp * case.cp)
    stand_ins = [
        patch.object(F, "rms_norm", lambda inputs, shape, weight, eps: _FusedNorm.apply(inputs, weight)),
        patch("hybrid_grpo.parallel.model.attention.choose_kernel", lambda query: VariableLengthFlash()),
        # Fake parameters can't be swapped, and are in place already.
        patch.object(Router, "to", nothing),
        patch.object(ExpertLayer, "to", nothing),
        # The head's and the experts' Triton kernels write only into buffers that their callers have made.
        patch("hybrid_grpo_kernels.merge.resolve_backend", lambda backend, device: "triton"),
        patch("hybrid_grpo_kernels.experts.resolve_backend", lambda backend, device: "triton"),
        patch("hybrid_grpo_kernels.interpreter.interpret", nothing),
        patch("hybrid_grpo_kernels.softmax_triton.choose_tiling", lambda device, dtype: PORTABLE),
        patch("hybrid_grpo_kernels.fused_loss.matmul", _matmul),
        patch("hybrid_grpo_kernels.fused_loss.add_matmul", nothing),
        patch("hybrid_grpo.parallel.model.layers.add_matmul", nothing),
        patch("hybrid_grpo.parallel.model.linear.add_matmul", nothing),
        patch.object(tuning, "CPU_CHUNK_BYTES", tuning.GPU_CHUNK_BYTES),
        # An offload resizes storages, and its copy on the CPU is not the GPU's.
        patch.object(torch.UntypedStorage, "resize_", counted_resize),
        patch.object(torch.UntypedStorage, "copy_", nothing),
        patch.object(
            offload, "_allocate_pinned", lambda size, device: torch.empty(size, dtype=torch.uint8, device="meta")
        ),
        # What would be read from a tensor.
        patch.object(ChainedOptimizer, "get_grad_norm", lambda optimizer: 1.0),
        patch("hybrid_grpo.parallel.model.moe._split_sizes", evenly_routed),
        patch.object(FakeTensor, "data_ptr", lambda tensor: 0),
        patch.object(FakeTensor, "tolist", lambda tensor: [0] * len(tensor)),
    ]
    if any(isinstance(block, GatedDeltaNet) for block in spec.blocks):
        stand_ins += _fla_without_kernels(case)
    with ExitStack() as stack:
        for context in (*stand_ins, FakeTensorMode(allow_non_fake_inputs=True), meter):
            stack.enter_context(context)
        yield meter
