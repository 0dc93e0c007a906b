"""Runs that sample through a real server, replayed with plain transformers."""

import json
from math import prod

import pytest

from hybrid_grpo.distributed.world import gpu_count
from hybrid_grpo.models.lora import Lora
from hybrid_grpo.models.source import ModelSource
from tests.support.command import layout, read_lines, train, train_words
from tests.support.replay import assert_replays
from tests.support.server import Command, runs, serving, until
from tests.support.tiny import write_tiny_model

WIDE = {"tuner_type": "lora", "lora_rank": 16}
NARROW = {"tuner_type": "lora", "lora_rank": 3, "lora_alpha": 5, "target_modules": ["k_proj", "down_proj"]}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Not the weights that the servers start from."""
    return write_tiny_model(tmp_path_factory.mktemp("model"), seed=1)


def size(spec):
    return 4 * sum(prod(tensor.shape) for tensor in spec.tensors)


# Each run finds what the one before it left on its server.
@pytest.mark.parametrize(
    ("server_tp", "flags"),
    [
        (1, layout(2, tp=2, **WIDE)),
        (1, layout(2, tp=2, sync_bucket_mb=0.1)),
        (2, layout(1, **WIDE)),
        (2, layout(2, pp=2, sync_bucket_mb=0.1, **NARROW)),
        (2, layout(1)),
    ],
    ids=["lora-tp2-to-tp1", "full-tp2-to-tp1", "lora-tp1-to-tp2", "narrow-lora-pp2-to-tp2", "full-tp1-to-tp2"],
)
def test_a_run_replays_and_sends_a_frozen_base_once(servers, model, tmp_path, server_tp, flags):
    run = train(model, tmp_path, **flags | servers(server_tp).flags)
    assert_replays(run)
    assert all(row["policy_version"] == row["step"] - 1 for row in read_lines(run / "completions.jsonl"))
    spec = ModelSource.open(str(model)).spec
    expected = [size(spec)] * 3
    if "lora_rank" in flags:
        targets = tuple(flags.get("target_modules", ["all-linear"]))
        adapters = size(Lora.on(spec, flags["lora_rank"], 1, targets))
        expected = [size(spec) + adapters, adapters, adapters]
    assert [line["sync/bytes"] for line in read_lines(run / "logging.jsonl")] == expected


def test_a_server_loads_a_vision_language_model_and_takes_its_adapters(tmp_path):
    model = write_tiny_model(tmp_path / "model", "qwen3_5")
    with serving(model, tmp_path) as server:
        assert_replays(train(model, tmp_path, max_steps=2, **layout(1, **WIDE) | server.flags))


def test_a_trainer_starts_its_own_server_and_leaves_nothing_running(tmp_path):
    """For a mixture of experts with a tied head, neither of which the shared servers have."""
    model = write_tiny_model(tmp_path / "model", "qwen3_moe", tie_word_embeddings=True)
    words = train_words(model, tmp_path, vllm_device="cpu", max_steps=2, expert_model_parallel_size=2)
    trainer = Command.start(words, tmp_path / "trainer.log", NPROC_PER_NODE="2")
    try:
        trainer.wait_for("has taken the server")
        family = trainer.family()
        trainer.process.join()
    finally:
        trainer.end()
    assert (trainer.process.exitcode, "Traceback" in trainer.output) == (0, False), trainer.output
    assert len(family) >= 5  # the launcher, two ranks, the server and its engine
    until(lambda: not any(map(runs, family)), 10)
    assert_replays(tmp_path / "run")


@pytest.mark.gpu
@pytest.mark.parametrize("flags", [{"torch_dtype": "float32"}, {"torch_dtype": "bfloat16", "tuner_type": "lora"}])
def test_weights_reach_a_server_on_a_spare_gpu_over_nccl(tmp_path, flags):
    if gpu_count() < 2:
        pytest.skip("NCCL needs a GPU for the trainer and one for the server")
    model = write_tiny_model(tmp_path / "model", "qwen3")  # heads of a size that GPU attention takes
    run = train(model, tmp_path, vllm_device="auto", vllm_enforce_eager=True, vllm_kv_cache_gb=0.25, **flags)
    assert json.loads((run / "args.json").read_text())["vllm_device"] == "cuda:1"
    assert max(line["rollout/logprob_gap"] for line in read_lines(run / "logging.jsonl")) < 0.05
    if flags["torch_dtype"] == "float32":
        assert_replays(run)
