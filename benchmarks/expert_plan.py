"""Times what a rank does at start-up to plan Qwen3-30B-A3B's sync, from EP 8 and TP 2 to vLLM at TP 2.

python benchmarks/expert_plan.py [RANKS]
"""

import sys
import time
from dataclasses import replace

import torch

from hybrid_grpo.distributed.world import World
from hybrid_grpo.models.families import qwen3_moe
from hybrid_grpo.models.spec import Architecture, Dimensions, Experts
from hybrid_grpo.resharding.model_layouts import sampler_shard_specs, sharded_layout, trainer_shard_specs
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.transfer import Transfer

DIMS = Dimensions(48, 2048, 6144, 32, 4, 128, vocab=151936, tied=False, experts=Experts(128, 8, 768))
BUCKET_BYTES = 2**28


def main(ranks: int = 8) -> None:
    start = time.process_time()
    architecture = Architecture(DIMS, tuple(qwen3_moe.tensors(DIMS)))
    trainer = sharded_layout(architecture, trainer_shard_specs(DIMS, ranks, tp_size=2, pp_size=1, ep_size=8))
    copies = plan(trainer, sharded_layout(architecture, sampler_shard_specs(DIMS, ranks, tp_size=2)))
    Transfer(copies, replace(World.alone(), size=ranks), torch.bfloat16, BUCKET_BYTES)
    seconds = time.process_time() - start
    print(f"{len(architecture.tensors):,} tensors, {ranks} ranks, {len(copies):,} copies: {seconds:.1f} CPU-seconds")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
