import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from hybrid_grpo.checkpoint.write import TensorFiles, copy_metadata
from hybrid_grpo.cli.train import COMMAND
from hybrid_grpo.job import prepare
from tests.support.command import train_words
from tests.support.ranks import run_ranks
from tests.support.replay import backpropagate, load, measure, update_errors
from tests.support.samples import sample
from tests.support.tiny import write_tiny_model

ARGS = {"temperature": 0.7, "beta": 0.3}
# Targets 159 and 160 lie on either side of the edge between two vocabulary shards.
BATCH = [
    sample(0, [5, 6, 7], [160], 1.5),
    sample(0, [5, 6, 7], [159, 160], -0.5),
    sample(1, [8, 258], range(155, 162), 0.0),
    sample(1, [8, 258], range(245, 259), -1.0),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model"))


def start(world, words):
    from hybrid_grpo.parallel.train_engine import TrainEngine

    job = prepare(COMMAND.parse(words[1:]).settings, world.size, world.size)
    return job, TrainEngine(world, job.settings, job.initial_weights, keep_weights_on_gpu=False).policy


def update_once(world, words, batch):
    job, policy = start(world, words)
    outcome = policy.train_step(batch, learning_rate=0.1).metrics
    if world.is_main:
        copy_metadata(job.source.folder, job.folder.path)
    TensorFiles.of_model(job.folder.path, policy.model.weights).write(world, 2**20)
    return outcome


def as_row(sample):
    return {
        "prompt_ids": sample.prompt.ids,
        "completion_ids": sample.ids,
        "advantage": sample.advantage,
        "loss_mask": sample.loss_mask,
        "rollout_logprobs": sample.completion.logprobs,
    }


def assert_updates_as_transformers(model, tmp_path, ranks, batch, rows, update=update_once, **flags):
    metrics = run_ranks(ranks, update, train_words(model, tmp_path, max_grad_norm=0, **flags), batch)
    before, expected = load(model), load(model)
    loss, _ = backpropagate(expected, before, rows, ARGS | flags)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in expected.parameters()])
    torch.optim.AdamW(expected.parameters(), lr=0.1, eps=1, weight_decay=0).step()
    assert metrics == [metrics[0]] * ranks
    assert metrics[0]["loss"] == pytest.approx(loss, abs=1e-5)
    assert metrics[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert max(update_errors(before, expected, load(tmp_path / "run")).values()) < 1e-3
    return metrics[0]


@pytest.mark.parametrize(
    ("ranks", "tp_size", "limit", "tokens"),
    [(1, 1, 1, 30), (1, 1, 21, 25), (1, 1, 99, 25), (2, 1, 1, 30), (2, 2, 15, 27), (3, 1, 99, 27), (5, 1, 99, 30)],
    ids=["4x1", "2x2", "1x4", "dp2", "tp2", "dp3", "dp5-some-idle"],
)
def test_lengths_1_2_7_14_give_one_gradient_however_they_are_split(model, tmp_path, ranks, tp_size, limit, tokens):
    flags = {"tensor_model_parallel_size": tp_size, "micro_batch_tokens": limit}
    metrics = assert_updates_as_transformers(model, tmp_path, ranks, BATCH, list(map(as_row, BATCH)), **flags)
    assert metrics["kl"] == 0  # the policy and the reference do the same arithmetic
    assert metrics["train/tokens"] == tokens + (ranks == 3)  # an idle replica runs one token


@pytest.mark.parametrize(
    ("mode", "level", "on_policy"),
    [
        ("token_mask", "sequence", True),
        ("sequence_mask", "token", True),
        ("sequence_product_truncate", "sequence_token", False),
    ],
)
def test_a_sampler_that_differs_is_corrected_for_and_masked_tokens_count_nowhere(
    model, tmp_path, mode, level, on_policy
):
    """Under the mask the log-ratio is 100. One completion is all masked."""
    torch.manual_seed(0)
    batch, rows = [], []
    for each, mask in zip(BATCH, ([0], [1, 1], [0, 1, 1, 0, 1, 1, 0], [1] * 5 + [0] * 4 + [1] * 5), strict=True):
        mask, now = torch.tensor(mask).bool(), measure(load(model), as_row(each), ARGS)
        old = now if on_policy else now + 0.3 * torch.randn_like(now)
        sampler = torch.where(mask, old + 0.5 * torch.randn_like(now), now - 100)
        each = sample(
            each.group, each.prompt.ids, each.ids, each.advantage + 0.3, mask=mask.tolist(), logprobs=sampler.tolist()
        )
        batch.append(each if on_policy else replace(each, old_logprobs=tuple(old[mask].tolist())))
        rows.append(as_row(each) | {"old": old})
    flags = {"rollout_importance_sampling_mode": mode, "rollout_importance_sampling_threshold": 1.1}
    flags |= {"importance_sampling_level": level, "loss_type": "dapo", "tensor_model_parallel_size": 2}
    metrics = assert_updates_as_transformers(model, tmp_path, 2, batch, rows, **flags)
    assert metrics["rollout_correction/is_weight_mean"] != pytest.approx(1, abs=0.01), "the correction did nothing"


def test_a_step_with_every_token_masked_has_a_loss_and_a_gradient_of_zero(model, tmp_path):
    words = train_words(model, tmp_path, loss_type="dapo", rollout_importance_sampling_mode="sequence_mask")
    metrics, _ = run_ranks(2, update_once, words, [replace(each, filtered=True) for each in BATCH])
    assert (metrics["loss"], metrics["grad_norm"], metrics["kl"]) == (0, 0, 0)


def count_passes(world, words):
    _, policy = start(world, words)
    passes = []
    with policy.reference() as reference:
        reference.register_forward_hook(lambda *_: passes.append("reference"))
    policy.model.register_forward_hook(lambda *_: passes.append("policy"))
    samples = [replace(each, steps=(1, 2)) for each in BATCH]
    first = policy.train_step(samples, 0.1).samples
    return passes, first, policy.train_step(first, 0.1).samples


def test_a_reused_batch_takes_its_old_and_reference_logprobs_once_and_with_no_extra_pass(model, tmp_path):
    ((passes, first, second),) = run_ranks(1, count_passes, train_words(model, tmp_path, micro_batch_tokens=99))
    assert passes == ["reference", "policy", "policy"]
    assert list(second) == list(first)
    for each in first:
        expected = pytest.approx(measure(load(model), as_row(each), ARGS).tolist(), abs=1e-4)
        assert list(each.old_logprobs) == expected and list(each.ref_logprobs) == expected


def test_a_gradient_that_is_not_finite_is_never_applied(tmp_path):
    model = write_tiny_model(tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][245] = torch.nan  # only the second rank's completion has this token
    save_file(tensors, model / "model.safetensors")
    outcomes = run_ranks(2, update_once, train_words(model, tmp_path), BATCH)
    assert all(math.isnan(outcome["grad_norm"]) for outcome in outcomes)
    torch.testing.assert_close(load_file(tmp_path / "run/model.safetensors"), tensors, atol=0, rtol=0, equal_nan=True)
