"""LoRA on Megatron's tensor-parallel linears. Only A's narrow outputs cross ranks, and the base is never written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from torch import Tensor, nn

from hybrid_grpo.models.blocks import Split
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.model.build import PackedGPT
from hybrid_grpo.parallel.model.layers import is_linear, splits_inputs, weight_input
from hybrid_grpo.records import derive_seed
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import sharded_layout


class Adapters:
    """Adds LoRA adapters to a model, initialised as in PEFT.

    Trainable adapters freeze the model and become its parameters, so build them before DDP. The reference's adapters
    are only hooks, which DDP and the optimizer don't see.
    """

    def __init__(self, model: PackedGPT, lora: Lora, grid: ParallelState, seed: int, trainable: bool = True) -> None:
        if trainable:
            model.requires_grad_(False)
        self.model, self._linears = model, list[_LinearAdapters]()
        self.weights = _init_factors(model, lora, grid.world.rank, seed)
        for layer in model.decoder.layers:
            for linear in filter(is_linear, layer.modules()):
                projections = model.projections_in(linear.weight)
                if any(module in lora.modules for module, _ in projections):
                    adapters = _LinearAdapters(linear, projections, self.weights, lora, grid, seed)
                    if trainable:
                        linear.adapters = adapters
                        layer.register_forward_pre_hook(adapters.record_dropout_seed, with_kwargs=True)
                    self._linears.append(adapters)

    @contextmanager
    def replaced_by(self, others: "Adapters | None") -> Iterator[PackedGPT]:
        """Yield the model with `others` in place of these adapters, or with no adapters."""
        self.switch(on=False)
        if others:
            others.switch(on=True)
        try:
            yield self.model
        finally:
            if others:
                others.switch(on=False)
            self.switch(on=True)

    def switch(self, on: bool) -> None:
        for linear in self._linears:
            linear.is_on = on


def _init_factors(model: PackedGPT, lora: Lora, rank: int, seed: int) -> Weights:
    """Return this rank's factors. B is 0. A is generated in full and then sliced, so no layout changes it."""
    layout, like = sharded_layout(lora, model.shard_specs), next(model.parameters())
    factors = {name: nn.Parameter(like.new_zeros(shape)) for name, shape in layout.local_shapes[rank].items()}
    for tensor in lora.tensors:
        if (factor := factors.get(tensor.name)) is None:
            continue
        if tensor.split == Split.NONE:  # under sequence parallelism, each TP rank's gradient is of its own tokens
            factor.sequence_parallel = model.config.sequence_parallel  # type: ignore[attr-defined]
        else:
            tensor_parallel.set_tensor_model_parallel_attributes(factor, True, int(tensor.split == Split.COLUMNS), 1)
    for name in {lora.factor_name(module, "A") for module in lora.modules} & factors.keys():
        generator = torch.Generator().manual_seed(derive_seed(seed, name))
        full = nn.init.kaiming_uniform_(torch.empty(layout.shapes[name]), a=5**0.5, generator=generator)
        factors[name].data.copy_(full[layout.shard_of(name, rank).box.index])
    return Weights(layout, rank, factors)


class _LinearAdapters(nn.Module):
    """The adapters of the projections that one linear stacks, such as q, k and v, in two products for all of them."""

    def __init__(
        self,
        linear: nn.Module,
        projections: Sequence[tuple[str, int]],
        factors: Weights,
        lora: Lora,
        grid: ParallelState,
        seed: int,
    ) -> None:
        super().__init__()
        adapted = [module for module, _ in projections if module in lora.modules]
        self.a, self.b = (nn.ParameterList(factors.tensors[lora.factor_name(m, f)] for m in adapted) for f in "AB")
        self.is_on = True
        self._blocks = [(module in adapted, rows) for module, rows in projections]
        self._lora, self._grid = lora, grid
        self._splits_inputs = splits_inputs(linear)
        # TP ranks that hold the same input must drop the same values, or their copies of A would drift apart.
        part = grid.groups.tp.rank() if self._splits_inputs or grid.sequence_parallel else 0
        self._seed, self._batch_seed = derive_seed(seed, adapted[0], grid.groups.dp_cp.rank(), part), None
        linear.register_forward_hook(self._add_update)

    def record_dropout_seed(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Note the micro-batch's seed. Recomputation passes the same seed, and so drops the same values."""
        self._batch_seed = kwargs["packed_seq_params"].dropout_seed

    def _add_update(self, linear: nn.Module, args: tuple[Tensor], result: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        if not self.is_on:
            return result
        inputs, (outputs, bias), scale = weight_input(linear, *args), result, self._lora.scale
        if self._lora.dropout and self._batch_seed is not None:
            generator = torch.Generator(inputs.device).manual_seed(derive_seed(self._seed, self._batch_seed))
            kept = torch.empty_like(inputs, dtype=torch.bool).bernoulli_(1 - self._lora.dropout, generator=generator)
            inputs, scale = inputs * kept, scale / (1 - self._lora.dropout)
        inner = self._exchange(F.linear(inputs, torch.cat(list(self.a))))
        factors = iter(self.b)
        b = torch.block_diag(
            *(next(factors) if adapted else inner.new_zeros(rows, 0) for adapted, rows in self._blocks)
        )
        return torch.addmm(outputs.squeeze(1), inner.squeeze(1), b.T, alpha=scale).unsqueeze(1), bias

    def _exchange(self, inner: Tensor) -> Tensor:
        """Apply to A's narrow output the TP collective that Megatron applies to the linear's input or output."""
        exchange = {
            (False, False): tensor_parallel.copy_to_tensor_model_parallel_region,
            (False, True): tensor_parallel.gather_from_sequence_parallel_region,
            (True, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
            (True, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
        }[self._splits_inputs, self._grid.sequence_parallel]
        return exchange(inner, group=self._grid.groups.tp)
