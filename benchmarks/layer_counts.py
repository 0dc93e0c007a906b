"""Counts the operators and collectives of one layer at TP 4 on the simulated GPU, with LoRA and in full tuning.

python -m benchmarks.layer_counts [--by-name]
"""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hybrid_grpo.config.engines import ParallelSettings
from hybrid_grpo.distributed.world import World
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.models.tiny import write_tiny_model
from tests.support.samples import sample
from tests.support.simulated_gpu.launch import run_on_ranks

TP, RANK, TUNERS = 4, 8, ("full", "lora")
PASSES = FORWARD, BOTH = "forward", "forward and backward"
NO_WORK = ("empty", "_unsafe_view")  # parts of the names of operators that launch nothing, besides views
# Sequence parallelism, and --tp_comm_overlap.
LAYOUTS = {"TP 4, SP": (True, False), "TP 4": (False, False), "TP 4, SP, `--tp_comm_overlap`": (True, True)}


@dataclass(frozen=True)
class Counts:
    """What the host starts, by name."""

    launches: Counter[str]  # operators that compute or copy, Triton's kernels and attention's
    collectives: Counter[str]
    others: Counter[str]  # views and allocations

    @property
    def operators(self) -> int:
        return self.launches.total() + self.collectives.total() + self.others.total()


class Meter(TorchDispatchMode):
    """Counts torch's operators. The simulation counts the kernels that don't pass through torch."""

    def __init__(self) -> None:
        from tests.support.simulated_gpu.state import state

        super().__init__()
        self._seen, self._kernels, self._before = Counts(Counter(), Counter(), Counter()), state.kernels, +state.kernels

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if operator.namespace == "c10d":
            self._seen.collectives[name] += 1
        elif operator.is_view or any(part in name for part in NO_WORK):
            self._seen.others[name] += 1
        else:
            self._seen.launches[name] += 1
        return operator(*args, **kwargs or {})

    def so_far(self) -> Counts:
        own = {name: count for name, count in (self._kernels - self._before).items() if not name.startswith("aten::")}
        return Counts(self._seen.launches + Counter(own), +self._seen.collectives, +self._seen.others)


def count_on_rank(world: World, folder: Path) -> dict[tuple[str, str, str], Counts]:
    """Run one prompt with two completions through a layer, twice, and count the second time.

    The first also makes RoPE's table, once for all layers, and stacks the factors, once for all micro-batches.
    """
    from hybrid_grpo.parallel.ddp import OverlappedDDP
    from hybrid_grpo.parallel.groups import ParallelState
    from hybrid_grpo.parallel.model.build import PackedGPT
    from hybrid_grpo.parallel.model.layers import MicroBatchParams
    from hybrid_grpo.parallel.model.linear import keep_stacked_factors
    from hybrid_grpo.parallel.model.lora import Adapters
    from hybrid_grpo.parallel.packing import pack

    source, counts = ModelSource.open(str(folder)), {}
    groups = ParallelState.start(world, ParallelSettings(tensor_model_parallel_size=TP), seed=0)
    packed = pack([sample(0, [1, 2, 3, 4], ids, 1.0) for ids in ([5, 6, 7], [8, 9, 10])], TP, world.device)
    # On a GPU, this allocates nothing and launches nothing. The simulation has `torch.zeros` in its place.
    torch._efficientzerotensor = torch.empty  # type: ignore[assignment]
    for layout, (sequence_parallel, overlap) in LAYOUTS.items():
        grid = replace(groups, sequence_parallel=sequence_parallel, tp_comm_overlap=overlap)
        shape = len(packed.tokens) // (TP if sequence_parallel else 1), 1, source.spec.hidden
        for tuner in TUNERS:
            model = PackedGPT(source, grid, torch.bfloat16, recompute=False)
            if tuner == "lora":
                Adapters(model, Lora.on(source.spec, RANK, RANK), grid, seed=0)
            ddp, params = OverlappedDDP(model, grid), MicroBatchParams(packed, dropout_seed=0)
            with ddp.no_sync(), keep_stacked_factors():
                for _ in range(2):
                    hidden, upstream = torch.ones(2, *shape, dtype=torch.bfloat16, device=world.device)
                    with Meter() as meter:
                        output, _ = model.decoder.layers[0](hidden.requires_grad_(), packed_seq_params=params)
                        counts[layout, tuner, FORWARD] = meter.so_far()
                        output.backward(upstream)
                        counts[layout, tuner, BOTH] = meter.so_far()
    return counts


def count_layers() -> dict[tuple[str, str, str], Counts]:
    """Return a middle rank's counts for a Qwen2 layer, by layout, tuner and pass."""
    with TemporaryDirectory() as folder:
        return run_on_ranks(TP, count_on_rank, write_tiny_model(Path(folder), num_hidden_layers=1))[1]


def main() -> None:
    counts = count_layers()
    print("| Layout | Pass | Operators: full, LoRA | Of these, launches | Collectives |")
    print("| --- " * 5 + "|")
    for layout in LAYOUTS:
        for passes in PASSES:
            pair = [counts[layout, tuner, passes] for tuner in TUNERS]
            totals = ((each.operators, each.launches.total(), each.collectives.total()) for each in pair)
            cells = (f"{full}, {lora} ({lora / full:.2f}x)" for full, lora in zip(*totals, strict=True))
            print(f"| {layout} | {passes} | {' | '.join(cells)} |")
    if "--by-name" in sys.argv:
        for case, each in counts.items():
            print(case, *(dict(part) for part in vars(each).values()), sep="\n  ")


if __name__ == "__main__":
    import benchmarks.layer_counts  # the ranks can't unpickle a function of `__main__`

    benchmarks.layer_counts.main()
