import pytest
import torch
from safetensors.torch import load_file, save_file

from hybrid_grpo.checkpoint.saver import Saver
from hybrid_grpo.config.flags import parse_flags
from hybrid_grpo.job import prepare
from tests.support.command import train_words
from tests.support.ranks import run_ranks
from tests.support.replay import backpropagate, load, update_errors
from tests.support.samples import sample
from tests.support.tiny import write_tiny_model

# Targets 159 and 160 lie on either side of the edge between two vocabulary shards.
BATCH = [
    sample(0, [5, 6, 7], [160], 1.5),
    sample(0, [5, 6, 7], [159, 160], -0.5),
    sample(1, [8, 258], range(155, 162), 0.0),
    sample(1, [8, 258], range(245, 259), -1.0),
]


def update_once(world, words):
    from hybrid_grpo.colocation import start_policy

    job = prepare(parse_flags("test", words[1:]), world.size, world.size)
    policy = start_policy(world, job.settings, job.source, job.files)
    try:
        outcome = policy.update(BATCH, learning_rate=0.1)
    except FloatingPointError as error:
        outcome = str(error)
    Saver(world, job.folder.path, job.source.folder, 1, 1, 2**20).save(1, policy.model.weights)
    return outcome


@pytest.mark.parametrize(
    ("ranks", "tp_size", "micro_batch"),
    [(1, 1, 1), (1, 1, 2), (1, 1, 4), (2, 1, 1), (2, 2, 3), (3, 1, 2), (5, 1, 1)],
    ids=["4x1", "2x2", "1x4", "dp2", "tp2", "dp3", "dp5-one-idle"],
)
def test_lengths_1_2_7_14_give_one_gradient_however_they_are_split(tmp_path, ranks, tp_size, micro_batch):
    model = write_tiny_model(tmp_path / "model")
    flags = {"tensor_model_parallel_size": tp_size, "per_device_train_batch_size": micro_batch, "max_grad_norm": 0}
    metrics = run_ranks(ranks, update_once, train_words(model, tmp_path, **flags))

    start, expected = load(model), load(model)
    rows = [{"prompt_ids": s.prompt.ids, "completion_ids": s.completion.ids, "advantage": s.advantage} for s in BATCH]
    loss, _ = backpropagate(expected, start, rows, {"temperature": 0.7, "beta": 0.3})
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in expected.parameters()])
    torch.optim.AdamW(expected.parameters(), lr=0.1, eps=1, weight_decay=0).step()
    assert metrics == [metrics[0]] * ranks
    assert metrics[0]["loss"] == pytest.approx(loss, abs=1e-6)
    assert metrics[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert metrics[0]["kl"] == 0  # the policy and the reference do the same arithmetic
    assert max(update_errors(start, expected, load(tmp_path / "run/checkpoint-1")).values()) < 1e-3


def test_a_gradient_that_is_not_finite_is_never_applied(tmp_path):
    model = write_tiny_model(tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    tensors["model.embed_tokens.weight"][8] = torch.nan  # only the second rank's prompt has this token
    save_file(tensors, model / "model.safetensors")
    outcomes = run_ranks(2, update_once, train_words(model, tmp_path))
    assert all("the update was not applied" in outcome for outcome in outcomes)
    saved = load_file(tmp_path / "run/checkpoint-1/model.safetensors")
    torch.testing.assert_close(saved, tensors, atol=0, rtol=0, equal_nan=True)
