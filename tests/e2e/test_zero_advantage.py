"""Work that is skipped or overlapped changes no result."""

import inspect
from dataclasses import replace

import pytest
import torch

from tests.parallel.test_policy import ARGS, BATCH, as_row, assert_updates_as_transformers, start
from tests.support.command import REWARDS, layout, read_lines, train, train_words
from tests.support.ranks import run_ranks
from tests.support.replay import assert_replays, load, measure
from tests.support.tiny import write_tiny_model

# Megatron's own buckets would hold a tiny model whole.
SMALL_BUCKETS = """
from functools import partial
from hybrid_grpo.parallel import ddp
ddp.DistributedDataParallelConfig = partial(ddp.DistributedDataParallelConfig, bucket_size=30_000)
"""
LAYOUTS = {
    "reused": layout(1, num_iterations=2, generation_batch_size=24, max_steps=4, loss_type="dapo"),
    "tp2-sp-lora": layout(2, tp=2, sequence_parallel=True, tuner_type="lora", loss_type="cispo"),
    "dp2-offloaded": layout(2, offload_model=True, gradient_checkpointing=True),
    "pp2-dp2": layout(4, pp=2),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=True)


@pytest.mark.parametrize("name", LAYOUTS)
def test_groups_with_equal_rewards_are_skipped_at_beta_0_with_no_change_to_the_update(model, tmp_path, name):
    (plugin := tmp_path / "buckets.py").write_text(SMALL_BUCKETS)
    flags = {"beta": 0, "reward_funcs": "flat_for_even_rows", "external_plugins": [REWARDS, plugin]}
    run = train(model, tmp_path, micro_batch_tokens=80, **flags, **LAYOUTS[name])
    assert_replays(run)
    rows = read_lines(run / "completions.jsonl")
    assert any(row["advantage"] == 0 for row in rows)
    if LAYOUTS[name]["ranks"] > 1:
        return
    for line in read_lines(run / "logging.jsonl"):
        kept = [row for row in rows if line["step"] in row["steps"] and row["advantage"]]
        prompts = sum({row["group"]: len(row["prompt_ids"]) for row in kept}.values())
        assert line["train/tokens"] == max(prompts + sum(len(row["completion_ids"]) - 1 for row in kept), 1)


def test_a_zero_advantage_still_counts_in_the_normaliser_and_in_the_entropy(model, tmp_path):
    batch = []
    for each in BATCH:
        logprobs = measure(load(model), as_row(each), ARGS) + (0.5 if each.advantage else 0)
        batch.append(replace(each, completion=replace(each.completion, logprobs=tuple(logprobs.tolist()))))
    rows = list(map(as_row, batch))
    metrics = assert_updates_as_transformers(model, tmp_path, 1, batch, rows, beta=0, loss_type="dapo")
    assert metrics["train/tokens"] == 25 - 6
    assert metrics["rollout/logprob_gap"] == pytest.approx(0.5, abs=1e-4)


def watch_passes(world, words):
    _, policy = start(world, words)
    passes, flat = [], [replace(each, advantage=0.0) for each in BATCH]
    policy.model.register_forward_pre_hook(lambda _, args: passes.append((args[0].numel(), torch.is_grad_enabled())))
    policy.with_old_logprobs(BATCH)
    policy.train_step(BATCH, 0.0)
    return policy.reference, passes, policy.train_step(flat, 0.0).metrics


def test_at_beta_0_there_is_no_reference_and_each_pass_computes_only_what_it_needs(model, tmp_path):
    ((reference, passes, metrics),) = run_ranks(1, watch_passes, train_words(model, tmp_path, beta=0))
    assert reference is None
    # The old policy on request; an on-policy step; then a step with nothing left, which checks its shortest completion.
    assert passes == [(19, False), (19, True), (3, False), (1, True)]
    gap = measure(load(model), as_row(BATCH[0]), ARGS).abs().item()  # the sampler said 0
    assert (metrics["grad_norm"], metrics["rollout/logprob_gap"]) == (0, pytest.approx(gap, abs=1e-4))


def largest_new_gradient(world, words):
    _, policy = start(world, words)
    sizes = []
    table = policy.model.embedding.word_embeddings.weight
    table.register_hook(lambda grad: sizes.append(0 if grad._is_zerotensor() else grad.numel()))
    policy.train_step(BATCH, 0.1)
    return max(sizes)


def test_no_gradient_as_large_as_the_embedding_is_made_on_the_way_to_its_buffer(model, tmp_path):
    assert run_ranks(1, largest_new_gradient, train_words(model, tmp_path)) == [0]


def watch_reduction(world, words):
    from megatron.core.distributed import param_and_grad_buffer as buffers

    exec(SMALL_BUCKETS, {})
    _, policy = start(world, words)
    policy.train_step(BATCH, 0.1)
    events, send = [], buffers.dist_reduce_scatter_func
    buffers.dist_reduce_scatter_func = lambda *args, **options: events.append("send") or send(*args, **options)
    policy.model.decoder.layers[0].input_layernorm.weight.register_hook(lambda _: events.append("first layer"))
    policy.train_step(BATCH, 0.1)
    return events, len(policy.optimizer.ddp.bucket_groups)


def test_gradients_are_sent_once_and_while_the_last_backward_pass_still_runs(model, tmp_path):
    results = run_ranks(2, watch_reduction, train_words(model, tmp_path, micro_batch_tokens=1))
    assert [events.count("first layer") for events, _ in results] == [3, 1]
    for events, buckets in results:
        earlier = events.count("first layer") - 1
        assert events[: earlier + 3] == ["first layer"] * earlier + ["send"] * 3
        assert events.count("send") == buckets


def norms_around_a_late_collection(world, words):
    """A caught exception can keep a pass's frames alive until the garbage collector comes, at any time."""
    _, policy = start(world, words)
    before, frames = policy.train_step(BATCH, 0.0).metrics["grad_norm"], []
    policy.model.register_forward_pre_hook(
        lambda *_: frames.clear() if torch.is_grad_enabled() else frames.append(inspect.currentframe())
    )
    policy.with_old_logprobs(BATCH)
    return before, policy.train_step(BATCH, 0.0).metrics["grad_norm"]


def test_a_pipelines_forward_pass_leaves_nothing_that_could_send_gradients_too_early(model, tmp_path):
    words = train_words(model, tmp_path, beta=0, micro_batch_tokens=1, pipeline_model_parallel_size=2)
    for before, after in run_ranks(4, norms_around_a_late_collection, words):
        assert after == pytest.approx(before)
