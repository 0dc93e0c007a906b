"""The builders handle all that a block says, or raise. Our modules implement a Megatron switch, or raise."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from megatron.core.transformer.transformer_config import TransformerConfig

from hybrid_grpo.models import blocks
from hybrid_grpo.models.families import qwen3_moe
from hybrid_grpo.models.mixers import Attention
from hybrid_grpo.models.source import ModelSource
from hybrid_grpo.parallel.model import builders
from hybrid_grpo.parallel.model.build import PackedGPT
from hybrid_grpo.parallel.model.builders import BuildContext, build_block, merge_arguments
from hybrid_grpo.parallel.model.layers import SWIGLU, GatedMLP, PackedCoreAttention, RMSNorm, StackedSelfAttention
from hybrid_grpo.parallel.model.moe import ExpertLayer, Router, StackedExperts
from tests.parallel import test_policy
from tests.parallel.test_float32_sums import start_grid
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny_config, write_tiny_model

CONTEXT = BuildContext("local", tp=1, ep=1)
CONSTRUCTORS = {
    "norm": lambda config: RMSNorm(config, 32, 1e-6),
    "mlp": GatedMLP,
    "attention": StackedSelfAttention,
    "core attention": lambda config: PackedCoreAttention(config, None),
    "expert layer": lambda config: ExpertLayer(config, None),
    "router": Router,
    "experts": lambda config: StackedExperts(2, config),
}


@dataclass(frozen=True)
class CappedAttention(Attention):
    softcap: int = 16


def test_every_type_of_block_has_a_builder():
    assert set(builders.BUILDERS) == set(blocks.Block.__subclasses__())


def test_a_block_with_no_builder_is_an_error():
    with pytest.raises(NotImplementedError, match="CappedAttention has no builder"):
        build_block(CappedAttention(4, 2, 8), CONTEXT)


def test_a_field_that_the_builder_does_not_handle_is_an_error(monkeypatch):
    monkeypatch.setitem(builders.BUILDERS, CappedAttention, builders.BUILDERS[Attention])
    with pytest.raises(NotImplementedError, match="doesn't handle its field softcap"):
        build_block(CappedAttention(4, 2, 8), CONTEXT)


def test_blocks_that_need_different_values_in_megatrons_config_are_an_error():
    attention = Attention(4, 2, 8)
    configs = [build_block(block, CONTEXT).config for block in (attention, replace(attention, head_dim=16))]
    with pytest.raises(NotImplementedError, match="both kv_channels = 8 and 16"):
        merge_arguments(configs)


@pytest.mark.parametrize(
    ("module", "switch", "value"),
    [
        ("norm", "normalization", "LayerNorm"),
        ("mlp", "activation_func", F.gelu),
        ("mlp", "gated_linear_unit", False),
        ("mlp", "activation_func_clamp_value", 7.0),
        ("mlp", "glu_linear_offset", 1.0),
        ("attention", "qk_l2_norm", True),
        ("attention", "no_rope_freq", [0, 1]),
        ("core attention", "window_size", (16, 0)),
        ("core attention", "softmax_scale", 0.5),
        ("core attention", "softmax_type", "learnable"),
        ("core attention", "attn_logit_softcapping", 30.0),
        ("core attention", "attention_dropout", 0.1),
        ("expert layer", "moe_shared_expert_overlap", True),
        ("router", "moe_router_score_function", "sigmoid"),
        ("router", "moe_router_topk_scaling_factor", 2.5),
        ("experts", "activation_func", F.gelu),
    ],
)
def test_a_switch_that_a_module_would_ignore_is_an_error(module, switch, value):
    sizes = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 2}
    config = TransformerConfig(**sizes, **SWIGLU, normalization="RMSNorm", attention_dropout=0.0)
    setattr(config, switch, value)
    with pytest.raises(NotImplementedError, match=f"doesn't implement {switch} = "):
        CONSTRUCTORS[module](config)


def build_with_float32_norms(world, folder):
    tensors = blocks.Norm.tensors
    blocks.Norm.tensors = lambda *args: [replace(tensor, dtype=torch.float32) for tensor in tensors(*args)]
    with pytest.raises(NotImplementedError, match=r"must be torch\.float32, but its builder made torch\.bfloat16"):
        PackedGPT(ModelSource.open(str(folder)), start_grid(world), torch.bfloat16, recompute=False)


def test_a_tensors_dtype_that_the_builder_does_not_handle_is_an_error(tmp_path):
    tiny_config().save_pretrained(tmp_path)
    run_ranks(1, build_with_float32_norms, tmp_path)


def update_with_dense_layers_allowed(world, words, batch):
    """Users can't train such a config yet, so each rank lifts that refusal."""
    del qwen3_moe.REQUIRED["mlp_only_layers"]
    return test_policy.update_once(world, words, batch)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (2, {"tensor_model_parallel_size": 2, "expert_model_parallel_size": 2}),
        (3, {"pipeline_model_parallel_size": 3}),
    ],
    ids=["tp2-ep2", "pp3"],
)
def test_a_dense_layer_before_experts_updates_as_transformers(tmp_path, ranks, flags):
    model = write_tiny_model(tmp_path / "model", "qwen3_moe", mlp_only_layers=[0])
    rows = list(map(test_policy.as_row, test_policy.BATCH))
    test_policy.assert_updates_as_transformers(
        model, tmp_path, ranks, test_policy.BATCH, rows, update=update_with_dense_layers_allowed, **flags
    )
