"""Mixtures of experts: the layout never changes the result."""

import pytest
import torch

from hybrid_grpo.compat.trl_models import with_trained_weights
from hybrid_grpo.errors import UserError
from hybrid_grpo.models.config import describe, read_config
from hybrid_grpo.models.lora import Lora
from tests.support.command import layout, read_lines, train
from tests.support.replay import assert_replays, load
from tests.support.tiny import tiny_config, write_tiny_model


def ep(size, *sizes, **flags):
    return layout(*sizes, expert_model_parallel_size=size, **flags)


TIED, UNNORMALISED = {"tie_word_embeddings": True}, {"norm_topk_prob": False}
# name: (flags, changes to config.json). The model has three layers of six experts.
LAYOUTS = {
    "one-rank-shared-with-vllm": (ep(1, 1, vllm_tp=1, weight_decay=0.1), TIED),
    "ep2-vllm2": (ep(2, 2, vllm_tp=2, sync_bucket_mb=0.03), UNNORMALISED),
    "ep2-tp2-vllm1": (ep(2, 2, tp=2, vllm_tp=1, gradient_checkpointing=False), {}),
    "ep2-pp2-vllm2": (ep(2, 4, pp=2, vllm_tp=2), TIED),
    "tp2-copies-of-every-expert-vllm2-slices": (
        ep(1, 2, tp=2, vllm_tp=2, max_steps=2),
        UNNORMALISED | {"num_experts": 5},
    ),
    "dp2-shared-with-transformers": (ep(1, 2, max_steps=2), {}),
    "ep2-tp2-dp2-shared-with-vllm-replayed": (ep(2, 4, tp=2, vllm_tp=2, router_replay=True, max_steps=2), {}),
    "lora-ep2-tp2-vllm2-replayed": (
        ep(2, 2, tp=2, vllm_tp=2, tuner_type="lora", router_replay=True, sleep_level=2),
        {"num_key_value_heads": 1},  # more ranks than KV heads
    ),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.quick] if name == "ep2-vllm2" else []) for name in LAYOUTS]
)
def test_each_layout_trains_as_plain_transformers_would(tmp_path, name):
    flags, changes = LAYOUTS[name]
    run = train(write_tiny_model(tmp_path / "model", "qwen3_moe", **changes), tmp_path, **flags)
    assert_replays(run)
    sent = [line["sync/bytes"] for line in read_lines(run / "logging.jsonl")]
    assert {count == 0 for count in sent} == {"shared" in name}
    if "lora" in name:  # only adapters: a frozen base that wasn't shared would be in the first sync
        assert len(set(sent)) == 1 and sent[0] < (tmp_path / "model/model.safetensors").stat().st_size / 2


def test_a_run_at_ep2_resumes_on_one_rank(tmp_path):
    """Adam's moments decide the third step. At EP2 they wait on the host, where each optimizer has its own."""
    model = write_tiny_model(tmp_path / "model", "qwen3_moe")
    run = train(model, tmp_path, **ep(2, 2, max_steps=2, offload_optimizer=True, offload_model=True))
    train(model, tmp_path, **ep(1, 1, resume_from_checkpoint=run / "checkpoint-2", offload_optimizer=False))
    assert_replays(run)


def test_a_loaded_model_takes_the_trained_experts_into_its_stacks(tmp_path):
    model, trained = (write_tiny_model(tmp_path / str(seed), "qwen3_moe", seed) for seed in (0, 1))
    torch.testing.assert_close(with_trained_weights(load(model), trained).state_dict(), load(trained).state_dict())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mlp_only_layers": [1]}, r"mlp_only_layers = \[1\], which is not supported"),
        ({"decoder_sparse_step": 2}, "decoder_sparse_step = 2, which is not supported"),
        ({"num_experts": 0}, "to 2 of 0 experts"),
        ({"moe_intermediate_size": 12}, "no multiples of 8"),
    ],
)
def test_what_would_be_computed_wrongly_is_refused(tmp_path, changes, message):
    tiny_config("qwen3_moe", **changes).save_pretrained(tmp_path)
    with pytest.raises(UserError, match=message):
        read_config(tmp_path)


def test_adapters_go_on_the_attention_alone():
    spec = describe(tiny_config("qwen3_moe"))
    assert Lora.on(spec, 4, 8).projections == ["k_proj", "o_proj", "q_proj", "v_proj"]
    for target in ("up_proj", "gate", "experts"):
        with pytest.raises(UserError, match=f"{target} is in the experts or their router.*--tuner_type full"):
            Lora.on(spec, 4, 8, ("q_proj", target))


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [layout(1), layout(1, vllm_tp=1, router_replay=True)], ids=["transformers", "vllm"])
def test_a_cuda_run_trains_as_plain_transformers_would(tmp_path, flags):
    if flags["use_vllm"]:
        pytest.importorskip("vllm")
    assert_replays(train(write_tiny_model(tmp_path / "model", "qwen3_moe"), tmp_path, **flags))
