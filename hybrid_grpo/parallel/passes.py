"""Runs packed rows through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor, nn

from hybrid_grpo.parallel.layers import RowParams
from hybrid_grpo.parallel.packing import PackedRow
from hybrid_grpo.runtime import progress
from hybrid_grpo.runtime.memory import Phase, explaining_memory
from hybrid_grpo.runtime.seeds import derive_seed

# (the row's index, its final hidden states, the output weight) -> (a loss to back-propagate, a result to keep)
type Finish[T] = Callable[[int, Tensor, Tensor], tuple[Tensor, T]]


@explaining_memory(Phase.PASS)
def run_pass[T](
    model: nn.Module, rows: Sequence[PackedRow], finish: Finish[T], *, backward: bool, step: int = 0
) -> list[T]:
    """One micro-batch per row. Only the last stage gets results. Dropout needs `backward`, and follows from `step`."""

    def forward(indices: Iterator[int], model: nn.Module) -> tuple[Tensor, Callable[[Tensor], tuple[Any, ...]]]:
        progress.advance()
        index = next(indices)
        row, kept = rows[index], []

        def head(*, hidden_states: Tensor, output_layer: Any, output_weight: Tensor | None, **_: Any) -> Tensor:
            loss, result = finish(index, hidden_states, output_layer.weight if output_weight is None else output_weight)
            kept.append(result)
            return loss

        params = RowParams(row, derive_seed(step, index) if backward else None)
        output = model(row.tokens[None], row.positions[None], None, packed_seq_params=params, output_processor=head)
        # The token count is part of Megatron's protocol; nothing is divided by it.
        return output, lambda loss: (loss, torch.tensor(0, dtype=torch.int), kept[0])

    # Set here whatever it was: a reward plugin may have turned gradients off for the whole process.
    with torch.set_grad_enabled(backward):
        return get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(range(len(rows))),
            model=model,
            num_microbatches=len(rows),
            seq_length=max(len(row.tokens) for row in rows),  # stages tell each other the real lengths
            micro_batch_size=1,
            forward_only=not backward,
        )
