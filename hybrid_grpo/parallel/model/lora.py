"""LoRA on Megatron's tensor-parallel linears. `linear.py` computes it, and the base is never written."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn

from hybrid_grpo.models.blocks import Split
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.parallel.groups import ParallelState
from hybrid_grpo.parallel.model.build import PackedGPT
from hybrid_grpo.parallel.model.linear import FrozenLinear, Update, freeze_linears
from hybrid_grpo.records import derive_seed
from hybrid_grpo.resharding.layout import Weights
from hybrid_grpo.resharding.model_layouts import sharded_layout


class Adapters:
    """Adds LoRA adapters to a model, initialised as in PEFT.

    Trainable adapters freeze the model and become its parameters, so build them before DDP. The reference's adapters
    are no part of the model, so DDP and the optimizer don't see them.
    """

    def __init__(self, model: PackedGPT, lora: Lora, grid: ParallelState, seed: int, trainable: bool = True) -> None:
        if trainable:
            model.requires_grad_(False)
        self.model, self._linears = model, list[_LinearAdapters]()
        self.weights = _init_factors(model, lora, grid.world.rank, seed)
        for layer in model.decoder.layers:
            for frozen in freeze_linears(layer, grid):
                projections = model.projections_in(frozen.linear.get_parameter("weight"))
                if any(module in lora.modules for module, _ in projections):
                    adapters = _LinearAdapters(frozen, projections, self.weights, lora, grid, seed)
                    if trainable:
                        frozen.linear.adapters = adapters
                        layer.register_forward_pre_hook(adapters.record_dropout_seed, with_kwargs=True)
                    self._linears.append(adapters)
        self.switch(on=trainable)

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
        """Turn these adapters on, or off. A linear runs one set of adapters at a time."""
        for adapters in self._linears:
            if on or adapters.frozen.make_update == adapters.make_update:
                adapters.frozen.make_update = adapters.make_update if on else None


def _init_factors(model: PackedGPT, lora: Lora, rank: int, seed: int) -> Weights:
    """Return this rank's factors. B is 0. A is generated in full and then sliced, so no layout changes it."""
    layout, like = sharded_layout(lora, model.shard_specs), next(model.parameters())
    dtype = model.config.params_dtype
    factors = {
        name: nn.Parameter(like.new_zeros(shape, dtype=dtype)) for name, shape in layout.local_shapes[rank].items()
    }
    for tensor in lora.tensors:
        if (factor := factors.get(tensor.name)) is None:
            continue
        if tensor.split == Split.NONE:  # each TP rank computes a part of its gradient
            factor.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]
        else:
            tensor_parallel.set_tensor_model_parallel_attributes(factor, True, int(tensor.split == Split.COLUMNS), 1)
    for name in {lora.factor_name(module, "A") for module in lora.modules} & factors.keys():
        generator = torch.Generator().manual_seed(derive_seed(seed, name))
        full = nn.init.kaiming_uniform_(torch.empty(layout.shapes[name]), a=5**0.5, generator=generator)
        factors[name].data.copy_(full[layout.shard_of(name, rank).box.index])
    return Weights(layout, rank, factors)


class _LinearAdapters(nn.Module):
    """The adapters of the projections that one linear stacks, such as q, k and v, and their dropout."""

    def __init__(
        self,
        frozen: FrozenLinear,
        projections: Sequence[tuple[str, int]],
        factors: Weights,
        lora: Lora,
        grid: ParallelState,
        seed: int,
    ) -> None:
        super().__init__()
        adapted = [module for module, _ in projections if module in lora.modules]
        a, b = ([factors.tensors[lora.factor_name(module, factor)] for module in adapted] for factor in "AB")
        self.a, self.b, self.frozen = nn.ParameterList(a), nn.ParameterList(b), frozen
        self._update = Update(a, b, [(module in adapted, rows) for module, rows in projections], lora.scale)
        self._dropout = lora.dropout
        # TP ranks that hold the same input must drop the same values.
        part = grid.groups.tp.rank() if frozen.splits_inputs or grid.sequence_parallel else 0
        self._seed = derive_seed(seed, adapted[0], grid.groups.dp_cp.rank(), part)
        self._batch_seed: int | None = None

    def record_dropout_seed(self, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Note the micro-batch's seed. Recomputation passes the same seed, and so drops the same values."""
        self._batch_seed = kwargs["packed_seq_params"].dropout_seed

    def make_update(self) -> Update:
        """Return the update for the current micro-batch."""
        if not self._dropout or self._batch_seed is None:
            return self._update
        draw_mask = partial(self._draw_mask, derive_seed(self._seed, self._batch_seed))
        return replace(self._update, scale=self._update.scale / (1 - self._dropout), draw_mask=draw_mask)

    def _draw_mask(self, seed: int, inputs: Tensor) -> Tensor:
        generator = torch.Generator(inputs.device).manual_seed(seed)
        return torch.empty_like(inputs, dtype=torch.bool).bernoulli_(1 - self._dropout, generator=generator)
