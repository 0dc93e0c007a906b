"""Mixtures of experts: the layout never changes the result."""

import pytest

from tests.support.command import layout, train
from tests.support.replay import assert_replays
from tests.support.tiny import write_tiny_model


def ep(size, *sizes, **flags):
    return layout(*sizes, expert_model_parallel_size=size, **flags)


TIED, UNNORMALISED = {"tie_word_embeddings": True}, {"norm_topk_prob": False}
# name: (flags, changes to config.json). The model has three layers of six experts.
LAYOUTS = {
    "one-rank-shared-with-vllm": (ep(1, 1, vllm_tp=1, weight_decay=0.1), TIED),
    "ep2-vllm2": (ep(2, 2, vllm_tp=2, sync_bucket_mb=0.03), UNNORMALISED),
    "ep2-tp2-vllm1": (ep(2, 2, tp=2, vllm_tp=1, gradient_checkpointing=False), {}),
    "ep2-pp2-vllm2": (ep(2, 4, pp=2, vllm_tp=2), TIED),
    "tp2-copies-of-every-expert": (ep(1, 2, tp=2, max_steps=2), UNNORMALISED),
    "dp2-shared-with-transformers": (ep(1, 2, max_steps=2), {}),
    "lora-ep2-tp2-vllm2": (ep(2, 2, tp=2, vllm_tp=2, tuner_type="lora"), {}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_trains_as_plain_transformers_would(tmp_path, name):
    flags, changes = LAYOUTS[name]
    assert_replays(train(write_tiny_model(tmp_path / "model", "qwen3_moe", **changes), tmp_path, **flags))
