"""The jobs that are rehearsed, from the models' published dimensions."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest.mock import patch

from transformers import AutoConfig, PreTrainedConfig

from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.config import describe
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.planning import hardware
from hybrid_grpo.planning.defaults import fill_defaults
from hybrid_grpo.planning.hardware import GIB, Cluster
from hybrid_grpo.planning.memory import Stage
from hybrid_grpo.planning.planner import Plan, best_effort
from hybrid_grpo.records import Completion, Prompt, Sample, Score

TINY_LAYERS = 2
KEYS = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "tie_word_embeddings",
)
MODELS = {
    "Qwen2.5-72B": ("qwen2", 80, 8192, 29568, 64, 8, 128, 152064, False),
    "Llama-3.1-70B": ("llama", 80, 8192, 28672, 64, 8, 128, 128256, False),
    "Llama-3.1-8B": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, False),
    "Qwen2.5-7B": ("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, False),
    "Qwen3-8B": ("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, False),
    "Qwen3-32B": ("qwen3", 64, 5120, 25600, 64, 8, 128, 151936, False),
    "Qwen3-32B-FP8": ("qwen3", 64, 5120, 25600, 64, 8, 128, 151936, False),
    "Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, True),
    "Qwen3-30B-A3B": ("qwen3_moe", 48, 2048, 6144, 32, 4, 128, 151936, False),
    "Qwen3-235B-A22B": ("qwen3_moe", 94, 4096, 12288, 64, 4, 128, 151936, False),
    "Qwen3.5-9B": ("qwen3_5_text", 32, 4096, 12288, 16, 4, 256, 248320, False),
    "Qwen3.5-27B": ("qwen3_5_text", 64, 5120, 17408, 24, 4, 256, 248320, False),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", 40, 2048, 512, 16, 2, 256, 248320, False),
    "Qwen3.5-122B-A10B": ("qwen3_5_moe_text", 48, 3072, 1024, 32, 2, 256, 248320, False),
    "Gemma-3-4B": ("gemma3_text", 34, 2560, 10240, 8, 4, 256, 262208, True),
    "Gemma-3-27B": ("gemma3_text", 62, 5376, 21504, 32, 16, 128, 262208, True),
    "small": ("qwen3", 2, 128, 256, 4, 2, 64, 512, False),
}
QWEN3_5_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8}
OTHER_KEYS: dict[str, dict[str, Any]] = {
    "Qwen3-32B-FP8": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
    "Qwen3-30B-A3B": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "Qwen3-235B-A22B": {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1536},
    "Qwen3.5-9B": {"linear_num_value_heads": 32},
    "Qwen3.5-27B": {"linear_num_value_heads": 48},
    "Qwen3.5-35B-A3B": QWEN3_5_EXPERTS
    | {"linear_num_value_heads": 32, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
    "Qwen3.5-122B-A10B": QWEN3_5_EXPERTS
    | {"linear_num_value_heads": 64, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
    "Gemma-3-4B": {"sliding_window": 1024},
    "Gemma-3-27B": {"sliding_window": 1024},
}


def published_config(model: str, layers: int | None = None) -> PreTrainedConfig:
    """Return the config of one of MODELS, optionally with only its first layers."""
    family, *sizes = MODELS[model]
    values = dict(zip(KEYS, sizes, strict=True)) | {"max_position_embeddings": 32768}
    if layers:
        values["num_hidden_layers"] = layers
    return AutoConfig.for_model(family, **values, **OTHER_KEYS.get(model, {}))


@dataclass(frozen=True)
class Case:
    model: str
    tuner: str
    tp: int
    pp: int
    dp: int
    prompt: int
    completion: int
    groups: int  # in a packed sequence
    recompute: bool
    flags: dict[str, Any] = field(default_factory=dict)
    layers: int | None = None  # per stage, in place of the model's
    cp: int = 1
    ep: int = 1
    group_size: int = 4  # the completions that share a group's `completion` tokens

    @property
    def ranks(self) -> int:
        return self.tp * self.cp * self.pp * self.dp

    @property
    def row_tokens(self) -> int:
        return self.groups * (self.prompt + self.completion)

    @property
    def name(self) -> str:
        layout = (
            f"TP{self.tp} PP{self.pp} DP{self.dp}" + f" CP{self.cp}" * (self.cp > 1) + f" EP{self.ep}" * (self.ep > 1)
        )
        model = self.model + (" in FP8" if "quant_method" in self.flags else "")
        return f"{model} {self.tuner} {layout} {self.row_tokens} tokens" + " recompute" * self.recompute

    def source(self) -> ModelSource:
        config = published_config(self.model, self.layers and self.layers * self.pp)
        return ModelSource(self.model, Path(), config, describe(config)).quantized(self.flags.get("quant_method"))

    def plan(self) -> Plan:
        flags = {
            "model": self.model,
            "reward_funcs": ["format"],
            "tuner_type": self.tuner,
            "lora_rank": 16,
            "use_vllm": False,
            "tensor_model_parallel_size": self.tp,
            "pipeline_model_parallel_size": self.pp,
            "context_parallel_size": self.cp,
            "expert_model_parallel_size": self.ep,
            "gradient_checkpointing": self.recompute,
            "micro_batch_tokens": self.row_tokens,
            "max_completion_length": self.completion,
            "num_generations": self.group_size,
            "global_batch_size": self.pp * self.dp * self.groups * self.group_size,
            "offload_model": False,
            "offload_optimizer": False,
        }
        spec, cluster = self.source().spec, Cluster(self.ranks, self.tp, 80 * GIB)
        settings = fill_defaults(Settings.from_flat(flags | self.flags), spec, cluster)
        return best_effort(settings, spec, cluster, self.prompt)

    def planned_gib(self) -> dict[str, float]:
        """Return the planned GiB of the first stage. No sampler starts, and an update includes the reference pass."""
        plan = self.plan()
        with patch.object(hardware, "BUSIEST_EXPERT_RANK", 1):  # a rehearsal's routing is even
            phases = Stage(plan.work, plan.estimate.arrangement, 0).phases()
        gib = {name: (parts.total - parts.overheads - parts.sampler_weights) / GIB for name, parts in phases.items()}
        return {"start-up": gib["start-up"], "training": max(gib["training"], gib.get("reference", 0))}

    def batch(self) -> list[Sample]:
        """Return samples that fill one packed sequence for each replica and stage."""
        length = self.completion // self.group_size + 1  # the last token is no input
        completion = Completion(tuple(range(length)), (-1.0,) * length, "stop", "", 0)
        return [
            Sample(group, prompt, completion, Score({}, 0.0), advantage=(-1.0) ** index, steps=(1,))
            for group in range(self.pp * self.dp * self.groups)
            for prompt in [Prompt("", group, (), {}, "", tuple(range(group, group + self.prompt)))]
            for index in range(self.group_size)
        ]


ATTENTION_CASES = (
    Case("Qwen2.5-72B", "lora", 4, 1, 1, 2048, 2048, 1, recompute=True),
    Case("Qwen2.5-72B", "lora", 4, 1, 1, 4096, 12288, 1, recompute=True, flags={"beta": 0}),
    Case("Llama-3.1-70B", "lora", 8, 1, 1, 512, 3584, 1, recompute=False, flags={"beta": 0}),
    Case("Qwen2.5-72B", "full", 8, 1, 16, 2048, 6144, 1, recompute=True, flags={"offload_model": True}),
    Case("Qwen2.5-72B", "full", 8, 2, 2, 2048, 14336, 1, recompute=True, flags={"beta": 0}),
    Case("Qwen2.5-7B", "lora", 1, 1, 8, 1024, 3072, 1, recompute=False),
    Case("Qwen3-8B", "full", 2, 1, 4, 1024, 3072, 1, recompute=False, flags={"sequence_parallel": False}),
    Case("Qwen3-0.6B", "full", 1, 1, 1, 2048, 6144, 2, recompute=False),
    Case("Qwen2.5-72B", "lora", 4, 1, 1, 4096, 28672, 1, recompute=True, flags={"beta": 0}, cp=2),
    Case("Qwen3-0.6B", "full", 1, 1, 1, 4096, 28672, 1, recompute=False, cp=4),
    Case("Qwen3-30B-A3B", "full", 1, 1, 32, 2048, 6144, 1, recompute=True, flags={"beta": 0}, ep=8),
    Case("Qwen3-30B-A3B", "full", 2, 1, 16, 2048, 6144, 1, recompute=False, flags={"beta": 0}, ep=16),
    Case("Qwen3-30B-A3B", "lora", 1, 1, 8, 1024, 3072, 1, recompute=False, ep=8),
)
# Models with gated delta nets or windows. Their formulas were corrected against these cases,
HYBRID_CASES = (
    Case("Qwen3.5-9B", "lora", 2, 1, 1, 512, 15872, 1, recompute=True, flags={"beta": 0}, group_size=128),
    Case("Gemma-3-4B", "lora", 2, 1, 1, 2048, 6144, 1, recompute=True, flags={"beta": 0}, group_size=128),
    Case("Qwen3.5-35B-A3B", "full", 2, 1, 4, 512, 15872, 1, recompute=True, flags={"beta": 0}, ep=8),
    Case("Qwen3.5-9B", "lora", 1, 1, 1, 512, 3584, 1, recompute=False, flags={"beta": 0}),
)
# and not against these.
HELD_OUT_CASES = (
    Case("Qwen3.5-27B", "full", 8, 1, 1, 2048, 14336, 1, recompute=True, flags={"beta": 0}),
    Case("Qwen3.5-27B", "lora", 2, 2, 1, 1024, 3072, 1, recompute=False, group_size=16),
    Case("Qwen3.5-122B-A10B", "lora", 8, 1, 1, 2048, 14336, 1, recompute=False, flags={"beta": 0}, ep=8, group_size=8),
    Case("Gemma-3-27B", "full", 4, 1, 8, 1024, 7168, 1, recompute=True, flags={"beta": 0}, group_size=64),
    Case("Gemma-3-27B", "lora", 2, 1, 1, 4096, 28672, 1, recompute=True, flags={"beta": 0}, cp=2),
    Case("Gemma-3-27B", "lora", 8, 1, 1, 768, 3072, 1, recompute=True, flags={"beta": 0}, group_size=32),
)
# The recipes in launch/ that need the fewest GPUs, as they are planned. A micro-batch is one group at full length.
RECIPE_CASES = {
    "qwen2.5-72b-fp8-lora-2gpu": Case(
        "Qwen2.5-72B", "lora", 2, 1, 1, 2048, 16384, 1, recompute=True, flags={"quant_method": "fp8"}, group_size=8
    ),
    "qwen3-32b-fp8-lora-1gpu": Case("Qwen3-32B-FP8", "lora", 1, 1, 1, 2048, 16384, 1, recompute=True, group_size=8),
    "qwen3-235b-a22b-lora-8gpu": Case(
        "Qwen3-235B-A22B", "lora", 8, 1, 1, 2048, 16384, 1, recompute=True, ep=8, group_size=8
    ),
}
CASES = (*ATTENTION_CASES, *HYBRID_CASES, *HELD_OUT_CASES, *RECIPE_CASES.values())
