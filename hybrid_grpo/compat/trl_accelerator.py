"""`trainer.accelerator`: the part of accelerate's interface that scripts use around `train()`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from hybrid_grpo.distributed.launch import run_here
from hybrid_grpo.distributed.node import rank_variables, started_by_launcher
from hybrid_grpo.distributed.world import World, gpu_count
from hybrid_grpo.errors import notify

ACCELERATE_PLUGINS = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM")


class Accelerator:
    """This process among the script's ranks. It works before, during and after the training."""

    def __init__(self) -> None:
        variables = rank_variables() if started_by_launcher() else {}
        self.process_index = int(variables.get("RANK", 0))
        self.local_process_index = int(variables.get("LOCAL_RANK", 0))
        self.num_processes = int(variables.get("WORLD_SIZE", 1))
        self.is_main_process, self.is_local_main_process = self.process_index == 0, self.local_process_index == 0
        gpus = gpu_count()
        self.device = torch.device("cuda", self.local_process_index % gpus) if gpus else torch.device("cpu")

    def print(self, *values: Any, **options: Any) -> None:
        """Print once on each node."""
        if self.is_local_main_process:
            print(*values, **options)

    def wait_for_everyone(self) -> None:
        """Wait until all ranks call this. Outside the training there are no process groups, so they connect again."""
        if dist.is_initialized():
            dist.barrier()
        elif self.num_processes > 1:
            run_here(World.barrier)

    @contextmanager
    def main_process_first(self) -> Iterator[None]:
        """Run the block on the first rank, and then on the others."""
        if not self.is_main_process:
            self.wait_for_everyone()
        yield
        if self.is_main_process:
            self.wait_for_everyone()

    def unwrap_model(self, model: Any, *options: Any, **more_options: Any) -> Any:
        """Return `model`: the trainer wraps no model of the script's."""
        return model

    def end_training(self) -> None:
        """Close the process groups that the script has started since `train()`, which closes its own."""
        if dist.is_initialized():
            dist.destroy_process_group()


def notify_about_accelerate() -> None:
    used = [name for name in ACCELERATE_PLUGINS if os.environ.get(name, "").lower() == "true"]
    if os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no":
        used.append("mixed_precision")
    for name in used:
        notify(f"accelerate's {name} has no effect: it only starts the ranks, and GRPOConfig decides.")
