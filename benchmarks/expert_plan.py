"""Times what a rank does at start-up to plan Qwen3-30B-A3B's sync, from EP 8 and TP 2 to vLLM at TP 2.

python benchmarks/expert_plan.py [RANKS]
"""

import sys
import time
from dataclasses import replace

import torch
from transformers import Qwen3MoeConfig

from hybrid_grpo.distributed.world import World
from hybrid_grpo.models.config import describe
from hybrid_grpo.resharding.model_layouts import sampler_shard_specs, sharded_layout, trainer_shard_specs
from hybrid_grpo.resharding.plan import plan
from hybrid_grpo.resharding.transfer import Transfer

CONFIG = Qwen3MoeConfig.from_dict(
    {
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    }
)
BUCKET_BYTES = 2**28


def main(ranks: int = 8) -> None:
    start = time.process_time()
    spec = describe(CONFIG)
    trainer = sharded_layout(spec, trainer_shard_specs(spec, ranks, tp_size=2, pp_size=1, ep_size=8))
    copies = plan(trainer, sharded_layout(spec, sampler_shard_specs(spec, ranks, tp_size=2)))
    Transfer(copies, replace(World.alone(), size=ranks), torch.bfloat16, BUCKET_BYTES)
    seconds = time.process_time() - start
    print(f"{len(spec.tensors):,} tensors, {ranks} ranks, {len(copies):,} copies: {seconds:.1f} CPU-seconds")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
