"""Published models' dimensions, and plans for them."""

import json

from hybrid_grpo.config.settings import Settings
from hybrid_grpo.models.decoder import decoder_tensors
from hybrid_grpo.models.spec import Architecture, Dimensions, Experts
from hybrid_grpo.planning.defaults import fill_defaults
from hybrid_grpo.planning.hardware import GIB, Cluster
from hybrid_grpo.planning.planner import plan_run


def _model(dims, **options):
    return Architecture(dims, tuple(decoder_tensors(dims, **options)))


QWEN_72B = _model(Dimensions(80, 8192, 29568, 64, 8, 128, vocab=152064, tied=False), qkv_bias=True)
LLAMA_70B = _model(Dimensions(80, 8192, 28672, 64, 8, 128, vocab=128256, tied=False))
QWEN_7B = _model(Dimensions(28, 3584, 18944, 28, 4, 128, vocab=152064, tied=False), qkv_bias=True)
QWEN_30B_A3B = _model(
    Dimensions(48, 2048, 6144, 32, 4, 128, vocab=151936, tied=False, experts=Experts(128, 8, 768)), qk_norm=True
)
QWEN_30B_A3B_PARAMETERS = 30_532_122_624
QWEN_72B_PARAMETERS, QWEN_7B_PARAMETERS = 72_706_203_648, 7_615_616_512


def write_config(folder, model, family="qwen2", head="CausalLM"):
    dims = model.dims
    config = {
        "model_type": family,
        "architectures": [f"{family.title().replace('_', '')}For{head}"],
        "num_hidden_layers": dims.layers,
        "hidden_size": dims.hidden,
        "intermediate_size": dims.intermediate,
        "num_attention_heads": dims.heads,
        "num_key_value_heads": dims.kv_heads,
        "vocab_size": dims.vocab,
        "tie_word_embeddings": dims.tied,
        "max_position_embeddings": 131072,
    }
    if experts := dims.experts:
        config |= {"num_experts": experts.count, "num_experts_per_tok": experts.per_token, "head_dim": dims.head_dim}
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
    chosen = fill_defaults(settings(**flags), model.dims, cluster)
    return plan_run(chosen, model, cluster, prompt, positions=positions, has_run=has_run)
