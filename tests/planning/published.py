"""Published models' dimensions, and plans for them."""

import json

from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.mlps import Experts
from hybrid_grpo.planning.defaults import fill_defaults
from hybrid_grpo.planning.hardware import GIB, Cluster
from hybrid_grpo.planning.planner import plan_run
from tests.support.sharding import make_spec

QWEN_72B = make_spec(80, 8192, 29568, 64, 8, 128, vocab=152064, tied=False, qkv_bias=True)
LLAMA_70B = make_spec(80, 8192, 28672, 64, 8, 128, vocab=128256, tied=False)
QWEN_7B = make_spec(28, 3584, 18944, 28, 4, 128, vocab=152064, tied=False, qkv_bias=True)
QWEN_30B_A3B = make_spec(
    48, 2048, 6144, 32, 4, 128, vocab=151936, tied=False, experts=Experts(128, 8, 768), qk_norm=True
)
QWEN_235B_A22B = make_spec(
    94, 4096, 12288, 64, 4, 128, vocab=151936, tied=False, experts=Experts(128, 8, 1536), qk_norm=True
)
QWEN_30B_A3B_PARAMETERS = 30_532_122_624
QWEN_72B_PARAMETERS, QWEN_7B_PARAMETERS = 72_706_203_648, 7_615_616_512


def write_config(folder, model, family="qwen2", head="CausalLM"):
    attention, mlp = model.layers[0].mixer, model.layers[0].mlp
    config = {
        "model_type": family,
        "architectures": [f"{family.title().replace('_', '')}For{head}"],
        "num_hidden_layers": len(model.layers),
        "hidden_size": model.hidden,
        "intermediate_size": mlp.intermediate,
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "vocab_size": model.vocab,
        "tie_word_embeddings": model.tied,
        "max_position_embeddings": 131072,
    }
    if experts := model.experts:
        config |= {
            "num_experts": experts.count,
            "num_experts_per_tok": experts.per_token,
            "head_dim": attention.head_dim,
        }
        config["moe_intermediate_size"] = experts.intermediate
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def settings(**flags):
    usual = {"model": "org/name", "reward_funcs": ["format"], "tuner_type": "full", "max_completion_length": 2048}
    return Settings.from_flat(usual | flags)


def gpus(count, gib=80, host_gib=None, per_node=8):
    return Cluster(count, min(count, per_node), int(gib * GIB), host_gib and host_gib * GIB)


def cpus(count):
    return Cluster(count, count)


def planned(model, cluster, /, prompt=2048, positions=131072, has_run=False, **flags):
    chosen = fill_defaults(settings(**flags), model, cluster)
    return plan_run(chosen, model, cluster, prompt, positions=positions, has_run=has_run)
