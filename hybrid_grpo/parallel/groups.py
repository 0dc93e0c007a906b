"""The trainer's process groups: a TP x CP x DP x PP grid. The ranks of a pipeline stage also split its experts."""

from dataclasses import dataclass

from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed

from hybrid_grpo.config.engines import ParallelDims, ParallelSettings
from hybrid_grpo.distributed.world import COLLECTIVE_TIMEOUT, World
from hybrid_grpo.parallel import cpu_shim


@dataclass(frozen=True)
class ParallelState:
    world: World
    groups: ProcessGroupCollection  # `tp`, `cp`, `ep`, `dp` and `pp` each have a rank() and a size()
    sequence_parallel: bool
    transformer_impl: str
    tp_comm_overlap: bool

    @classmethod
    def start(cls, world: World, settings: ParallelSettings, seed: int) -> "ParallelState":
        """Initialize Megatron's process groups and random state. All ranks call this together."""
        if world.device.type == "cpu":
            cpu_shim.install()
        sizes = ParallelDims.given(settings)
        parallel_state.initialize_model_parallel(
            sizes.tp,
            sizes.pp,
            context_parallel_size=sizes.cp,
            expert_model_parallel_size=sizes.ep,
            expert_tensor_parallel_size=1,  # an expert is small, so it is not split
            distributed_timeout_minutes=int(COLLECTIVE_TIMEOUT.total_seconds() // 60),
        )
        model_parallel_cuda_manual_seed(seed)
        groups = ProcessGroupCollection.use_mpu_process_groups()
        return cls(world, groups, bool(settings.sequence_parallel), settings.transformer_impl, settings.tp_comm_overlap)

    @property
    def is_first_stage(self) -> bool:
        return self.groups.pp.rank() == 0

    @property
    def is_last_stage(self) -> bool:
        return self.groups.pp.rank() == self.groups.pp.size() - 1
